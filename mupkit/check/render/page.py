"""A report as one HTML page, and as a notebook's cell."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mupkit.check.diagnose.coverage import EXAMINED, NOT_EXAMINED
from mupkit.check.findings import Finding
from mupkit.check.records import Axis
from mupkit.check.render import exponent_table
from mupkit.check.render.along_axis import axes_in
from mupkit.check.render.curves import read_curves, tensors_by_output, undrawn
from mupkit.check.render.curves_chart import curves_chart
from mupkit.check.render.exponent_table import Reading, Row
from mupkit.check.render.heading import heading_of, repeat_command
from mupkit.check.render.projection_table import projection_table
from mupkit.check.render.schedule_chart import schedule_chart
from mupkit.check.report_data import ReportData, caveats
from mupkit.view import html
from mupkit.view.charts import Chart
from mupkit.view.tables import Table, common_name, counted, group_repeats

MOST_STEPS = 8
_WORD = re.compile(r"([^\s,;]*[^\s,;.:])")
_IN_COMMAND = ("command", "templates")


@dataclass(frozen=True)
class _PagePart:
    """What the page shows for one axis."""

    axis: Axis
    curves: Chart | None
    shows_fault: bool
    has_crosses: bool
    undrawn: str
    tensors: list[Row]
    scales: list[Row]
    schedule: Chart | None
    schedule_table: Table | None


def _part(report: ReportData, axis: Axis) -> _PagePart:
    models = read_curves(report, axis, MOST_STEPS)
    schedule, table = schedule_chart(report, axis)
    curves = None
    if models:
        curves = curves_chart(models, axis, tensors_by_output(report, axis, models[0]), {})
    return _PagePart(
        axis=axis,
        curves=curves,
        shows_fault=any(m.shows_fault.any() or m.broken.any() for m in models[:1]),
        has_crosses=any(model.broken.any() for model in models),
        undrawn=undrawn(models[0]) if models else "",
        tensors=exponent_table.grouped(exponent_table.tensor_rows(report, axis)),
        scales=exponent_table.grouped(exponent_table.scale_rows(report, axis)),
        schedule=schedule,
        schedule_table=table,
    )


def _subjects(notes: Sequence[str], opening: str) -> list[str]:
    """Return the items of one of the two notes that end a report."""
    lists = (n.removeprefix(opening).removesuffix(".") for n in notes if n.startswith(opening))
    return [subject for text in lists for subject in text.split("; ")]


def _settings(report: ReportData) -> Table:
    def text(value: Any) -> str:
        return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    shown = {key: value for key, value in report.settings.items() if key not in _IN_COMMAND}
    rows = [(key, text(value)) for key, value in shown.items() if value is not None]
    return Table("", ("setting", "value"), rows)


def _skipped(report: ReportData) -> Table:
    rows = []
    for group in group_repeats(report.skipped, str, report.skipped.get):
        what = report.skipped[group[0]]
        reason = (
            "The module returned nothing there." if what == "None" else f"Not measurable: {what}."
        )
        rows.append((counted(common_name(group), len(group)), reason))
    return Table("Outputs that were not measured", ("output", "reason"), rows)


def _with_links(part: _PagePart, text: str, finding: Finding) -> list[tuple[str, str | None]]:
    """Split a finding's text, and give each of its names the section that shows it."""
    drawn = {n for s in part.curves.series for n in (s.name, *s.aliases)} if part.curves else set()
    named = [*finding.tensors, *finding.modules]
    pieces: list[tuple[str, str | None]] = []
    for piece in _WORD.split(text):
        pattern = re.compile(".+".join(map(re.escape, piece.split("*"))))
        if matches := [name for name in named if piece and pattern.fullmatch(name)]:
            section = "tensors" if drawn.isdisjoint(matches) else "curves"
            pieces.append((piece, f"{section}-{part.axis}"))
        else:
            pieces.append((piece, None))
    return pieces


def as_page(report: ReportData) -> bytes:
    parts = [_part(report, axis) for axis in axes_in(report)]
    return html.page(
        "check.html",
        heading_of(report),
        has_charts=any(part.curves or part.schedule for part in parts),
        version=report.mupkit_version or "",
        report=report,
        parts=parts,
        repeat=repeat_command(report),
        with_links=partial(_with_links, parts[0]) if parts else lambda text, _: [(text, None)],
        columns=exponent_table.COLUMNS,
        most_steps=MOST_STEPS,
        examined=_subjects(report.notes, EXAMINED),
        not_examined=_subjects(report.notes, NOT_EXAMINED),
        notes=[note for note in report.notes if not note.startswith((EXAMINED, NOT_EXAMINED))],
        caveats=caveats(report),
        projections=projection_table(report),
        skipped=_skipped(report),
        settings=_settings(report),
    )


def _cell_text(readings: Sequence[Reading]) -> str:
    texts = (f"{r.measured} ({r.expected})" if r.expected else r.measured for r in readings)
    return ", ".join(texts) or "-"


def _as_table(caption: str, columns: Sequence[str], rows: Sequence[Row]) -> Table:
    cells = [
        (counted(row.name, len(row.members)), *map(_cell_text, row.cells), ", ".join(row.causes))
        for row in exponent_table.grouped(rows)
    ]
    return Table(caption, (*columns, "finding"), cells)


def as_cell(report: ReportData) -> str:
    findings = [(finding.cause, finding.symptom, finding.mend) for finding in report.findings]
    tables = [Table("", ("cause", "symptom", "fix"), findings)]
    for axis in axes_in(report):
        caption = f"Exponents against {axis}: measured (expected)"
        tensors = exponent_table.tensor_rows(report, axis)
        tables.append(_as_table(caption, ("tensor", *exponent_table.COLUMNS), tensors))
        tables.append(
            _as_table("", ("constant", "exponent"), exponent_table.scale_rows(report, axis))
        )
    tables.append(projection_table(report))
    doubts = [] if report.findings else [*report.doubts, *caveats(report)]
    return html.cell(f"Verdict: {report.verdict}", doubts, tables, report.notes)
