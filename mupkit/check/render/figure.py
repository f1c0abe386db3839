"""The picture of a check: its curves, a key to those that findings name, and the shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from mupkit.check.records import Axis
from mupkit.check.render.along_axis import axes_in
from mupkit.check.render.curves import Curves, read_curves
from mupkit.check.render.curves_chart import curves_chart
from mupkit.check.render.heading import heading_of
from mupkit.check.render.shares_panel import shares_panel
from mupkit.check.report_data import ReportData
from mupkit.view import picture
from mupkit.view.charts import GREY, INK, RED
from mupkit.view.tables import common_name, counted, group_repeats, shortened

_MOST_STEPS, _MOST_NAMED = 6, 6


@dataclass(frozen=True)
class _KeyEntry:
    """Like outputs that a finding names, under one number."""

    outputs: list[int]
    """Those that the number points to: the ones that show the fault, if any do."""
    count: int
    text: str
    shows_fault: bool


def _symptom(model: Curves, outputs: list[int]) -> str | None:
    """Say what the curves of like outputs show of a fault, if anything."""
    if (steps := np.flatnonzero(model.shows_fault[outputs].any(0))).size:
        slopes = model.slopes[outputs, steps[-1]][model.shows_fault[outputs, steps[-1]]]
        return f"slope {np.median(slopes):+.2f} at t = {model.steps[steps[-1]]}"
    if (steps := np.flatnonzero(model.broken[outputs].any((0, 2)))).size:
        return f"NaN or infinity (x) at t = {model.steps[steps[0]]}"
    return None


def _name_blamed(model: Curves) -> list[_KeyEntry]:
    """Name the blamed outputs, by finding, and within one those that show the fault first."""
    groups = [[output] for output in model.blamed]
    if len(groups) > _MOST_NAMED:
        groups = group_repeats(model.blamed, lambda i: model.names[i], lambda i: model.kinds[i])
    named = []
    for group in groups:
        name = counted(common_name([model.names[output] for output in group]), len(group))
        symptom = _symptom(model, group)
        text = f"{shortened(name, 80)}: {symptom or 'at fault, but its curve does not show it'}"
        steep = [output for output in group if model.shows_fault[output].any()]
        named.append(_KeyEntry(steep or group, len(group), text, bool(symptom)))
    return sorted(named, key=lambda entry: (model.blamed[entry.outputs[0]], not entry.shows_fault))


def _tags(model: Curves, named: Sequence[_KeyEntry]) -> dict[int, str]:
    """Return each entry's number, by the output in the middle of its curves at the last step."""
    heights = np.nan_to_num(np.fmax.reduce(model.mean[:, -1], -1))
    return {
        sorted(entry.outputs, key=heights.__getitem__)[len(entry.outputs) // 2]: str(number)
        for number, entry in enumerate(named[:_MOST_NAMED], 1)
    }


def _key(named: Sequence[_KeyEntry]) -> list[tuple[str, str]]:
    """Return the lines that name the curves at fault, each with its colour."""
    if not named:
        return []
    heading = "Named by the findings. A curve is red only where its slope shows the fault."
    if not any(entry.shows_fault for entry in named):
        heading = "No curve shows the fault. The findings rest on other measurements of these:"
    lines = [(heading, INK)]
    for number, entry in enumerate(named[:_MOST_NAMED], 1):
        lines.append((f"{number}   {entry.text}", RED if entry.shows_fault else GREY))
    if more := sum(entry.count for entry in named[_MOST_NAMED:]):
        lines.append((f"and {more} more, which the HTML report lists", GREY))
    return lines


def _section(report: ReportData, axis: Axis) -> picture.Section:
    models = read_curves(report, axis, _MOST_STEPS)
    named = _name_blamed(models[0])
    chart = curves_chart(models, axis, {}, _tags(models[0], named))
    return picture.Section(chart, True, shares_panel(report, axis), _key(named))


def draw(report: ReportData) -> Figure:
    reasons = report.doubts[:1]
    if report.findings:
        first = report.findings[0]
        reasons = [f"{first.cause}: {first.symptom}", f"Fix: {first.mend}"]
    sections = [_section(report, axis) for axis in axes_in(report)]
    return picture.draw(heading_of(report), reasons, sections)
