"""A report's projections to a wider model, as a table."""

from mupkit.check.diagnose.projections import Projection, Quantity
from mupkit.check.report_data import ReportData
from mupkit.view.tables import Table

_MEANINGS: dict[Quantity, str] = {
    "eps": "step that eps leaves",
    "decay": "lr times decay",
    "logits": "mean attention logit",
    "bf16": "weights that a step moves in bf16",
    "clipping": "clipping factor",
}


def _first_width(row: Projection) -> str:
    if row.bites_from is None:
        return "never"
    return str(row.bites_from) if row.applies else f"{row.bites_from}, if bf16 rounded the steps"


def projection_table(report: ReportData) -> Table:
    """Return a row for each quantity. It has none for a report without projections."""
    if not report.projections:
        return Table("", (), [])
    target = report.settings.get("target_width")
    header = ["quantity", "worst in", f"width {report.projections[0].widest_width}"]
    if target:
        header.append(f"width {target}")
    rows = []
    for row in report.projections:
        values = [f"{value:.3g}" for value in (row.widest, row.target) if value is not None]
        rows.append([_MEANINGS[row.quantity], row.name, *values, _first_width(row)])
    return Table("Projected to wider models", [*header, "bites from width"], rows)
