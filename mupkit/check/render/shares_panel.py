"""The picture's panel of each tensor's share of the loss change, against its accepted band."""

from mupkit.check.diagnose.shares import Share
from mupkit.check.records import Axis as Size
from mupkit.check.render.along_axis import over_blocks, shares_along
from mupkit.check.report_data import ReportData
from mupkit.view.charts import INK, Axis, Panel, Series, Trace
from mupkit.view.tables import common_name, group_repeats, shortened

_FEW_TENSORS, _MOST_TENSORS, _LONGEST_NAME = 24, 36, 48
_ACCEPTED, _MEASURED = Series("accepted", "#17902f"), Series("measured", INK)


def _rows(shares: list[Share], blamed: set[str]) -> list[list[Share]]:
    """Return the like shares of each row. Of very many rows, the worst are kept."""
    rows = [[share] for share in shares]
    if len(rows) > _FEW_TENSORS:
        rows = group_repeats(
            shares,
            lambda share: share.tensor,
            lambda share: (round(share.low, 2), round(share.high, 2), share.tensor in blamed),
        )
    worst = sorted(rows, key=lambda r: (r[0].tensor not in blamed, -max(s.excess for s in r)))
    shown = {row[0].tensor for row in worst[:_MOST_TENSORS]}
    return [row for row in rows if row[0].tensor in shown]


def shares_panel(report: ReportData, size: Size) -> Panel | None:
    rename = over_blocks(report, size)
    blamed = {rename(tensor) for finding in report.findings for tensor in finding.tensors}
    rows = _rows(shares_along(report, size), blamed)
    if not rows:
        return None
    traces, labels = [], {}
    for index, row in enumerate(rows):
        y = -float(index)
        labels[y] = shortened(common_name([share.tensor for share in row]), _LONGEST_NAME)
        ends, band = [row[0].low, row[0].high], ([y - 0.4] * 2, [y + 0.4] * 2)
        traces.append(Trace(series=_ACCEPTED, style="area", x=ends, y=[y, y], band=band))
        for share in row:
            traces.append(
                Trace(
                    series=_MEASURED,
                    style="dots",
                    x=[share.exponent],
                    y=[y],
                    x_band=([share.exponent - share.error], [share.exponent + share.error]),
                    shows_fault=share.excess > (0 if share.tensor in blamed else share.error),
                )
            )
    worst = " (the worst)" if len(rows) == _MOST_TENSORS else ""
    return Panel(
        title=f"Share of the loss change{worst}",
        x=Axis(label=f"exponent against {size} (green: accepted)"),
        y=Axis(label="", limits=(0.4 - len(rows), 0.6), ticks=labels),
        traces=traces,
    )
