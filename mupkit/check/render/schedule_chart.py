"""The chart and the table of a check's learning-rate schedule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from mupkit.check.diagnose.fit_summary import Summary
from mupkit.check.records import Axis as Size
from mupkit.check.render.along_axis import summary_along
from mupkit.check.render.exponent_table import lr_excesses
from mupkit.check.report_data import ReportData
from mupkit.util import names
from mupkit.view.charts import RED, Axis, Chart, Panel, Series, Trace
from mupkit.view.tables import Table

_MOST_GROUPS = 24
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
Rates = tuple[tuple[int, tuple[float, ...]], ...]
"""Each size, with the learning rate at each step."""


@dataclass(frozen=True)
class _Group:
    """Tensors that have the same learning rates, and the same fault or none."""

    series: Series
    rates: dict[int, tuple[float, ...]]
    excess: float | None
    """The exponent by which the rate at its peak is off, if a finding names it."""

    def wanted(self, size: int) -> list[float] | None:
        """Return the rates that would be right at a size, given those of the least."""
        least = min(self.rates)
        if self.excess is None or size == least:
            return None
        base, own = self.rates[least], self.rates[size]
        peak = int(np.argmax(base))
        if len(base) != len(own) or not base[peak] > 0:
            return None
        factor = own[peak] / base[peak] * (size / least) ** -self.excess
        return [rate * factor for rate in base]


def _groups(summary: Summary, excesses: Mapping[str, float]) -> list[_Group]:
    """Return the groups, with those at fault first."""
    columns = {
        (size, index): tuple(lrs)
        for size, steps in summary.schedule.items()
        for index, lrs in enumerate(zip(*steps.values(), strict=True))
    }
    indices = {name: fits.groups for name, fits in summary.tensors.items()}
    if not indices:  # only one size ran, so no tensor was followed
        indices = {f"group {i}": dict.fromkeys(summary.schedule, i) for _, i in columns}
    alike: dict[tuple[Rates, float | None], list[str]] = {}
    for name, groups in indices.items():
        if rates := tuple((at[0], columns[at]) for at in groups.items() if at in columns):
            excess = round(excesses[name], 1) if name in excesses else None
            alike.setdefault((rates, excess), []).append(name)
    found, colours = [], cycle(_COLOURS)
    for (rates, excess), tensors in alike.items():
        is_all = len(tensors) == len(summary.tensors) > 1
        label = "all tensors" if is_all else names.summarize(tensors, indices, 3)
        at_fault = excess is not None
        series = Series(label, RED if at_fault else next(colours), "", at_fault, tuple(tensors))
        found.append(_Group(series, dict(rates), excess))
    return sorted(found, key=lambda group: not group.series.at_fault)[:_MOST_GROUPS]


def _traces(groups: list[_Group], size: int, steps: list[int]) -> list[Trace]:
    traces = []
    for group in reversed(groups):
        if size in group.rates:
            if wanted := group.wanted(size):
                note = "dashed: what muP asks for"
                traces.append(
                    Trace(series=group.series, style="dashes", x=steps, y=wanted, note=note)
                )
            traces.append(Trace(series=group.series, style="line", x=steps, y=group.rates[size]))
    return traces


def _table(groups: list[_Group], size_name: Size) -> Table:
    rows = []
    for group in groups:
        for size in dict.fromkeys([min(group.rates), max(group.rates)]):
            rates, wanted = group.rates[size], group.wanted(size)
            cells = [f"{rate:.3g}" for rate in (rates[0], max(rates), rates[-1])]
            if wanted:
                asked = [f"{rate:.3g}" for rate in (wanted[0], max(wanted), wanted[-1])]
                cells = [
                    cell if cell == right else f"{cell}, should be {right}"
                    for cell, right in zip(cells, asked, strict=True)
                ]
            rows.append((group.series.name, str(size), *cells))
    caption = f"The first {_MOST_GROUPS} schedules" if len(groups) == _MOST_GROUPS else ""
    return Table(caption, ("tensors", size_name, "first", "peak", "last"), rows)


def schedule_chart(report: ReportData, size_name: Size) -> tuple[Chart | None, Table | None]:
    """Return a chart with a panel for each size, and its table, if a schedule was recorded."""
    summary = summary_along(report, size_name)
    if not (summary and (groups := _groups(summary, lr_excesses(report, size_name)))):
        return None, None
    traces = {size: _traces(groups, size, [*steps]) for size, steps in summary.schedule.items()}
    drawn = [trace.y for at_size in traces.values() for trace in at_size]
    y = Axis(label="learning rate", is_log=True, least_span=3)
    low, high = y.around(drawn)
    # A decay to zero would otherwise take up most of a logarithmic axis.
    peaks = [peak for rates in drawn if 0 < (peak := max(rates)) < math.inf]
    y = replace(y, limits=(max(low, min(peaks, default=low) / 300), high))
    x = Axis(label="step")
    panels = [
        Panel(title=f"{size_name} {size}", x=x, y=y, traces=at_size)
        for size, at_size in traces.items()
    ]
    return Chart([panels]), _table(groups, size_name)
