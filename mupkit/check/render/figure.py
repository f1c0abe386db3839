"""The picture of a check: rows of curves, and a panel of exponents.

Every check saves one, so it is kept cheap. Panels are placed by arithmetic and have few ticks,
since a layout engine measures each text several times, and a panel's curves are one artist.
"""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from mupkit.check.diagnose.shares import Share
from mupkit.check.records import Axis
from mupkit.check.render.along_axis import axes_in, over_blocks, shares_along
from mupkit.check.render.curves import COLOURS, Curves, read_curves, step_title
from mupkit.check.report_data import ReportData
from mupkit.view.pictures import DPI, add_fallback_fonts, legible, plain_text
from mupkit.view.tables import common_name, counted, group_repeats

FAULT_COLOUR = "#d7191c"
_MOST_COLUMNS, _MOST_BANDS, _MOST_NAMED, _LONGEST_NAME = 6, 150, 6, 48
_FEW_TENSORS, _MOST_TENSORS = 24, 36
# In inches.
_LEFT, _PANEL, _GAP, _SHARES, _LINE, _CHARACTER = 0.85, 2.3, 0.12, 2.5, 0.2, 0.056
_ABOVE, _BELOW = 0.35, 0.85


@dataclass(frozen=True)
class _KeyEntry:
    """Like outputs that a finding names, under one number."""

    outputs: list[int]
    """Those that the number points to: the ones that show the fault, if any do."""
    count: int
    text: str
    shows_fault: bool


@dataclass(frozen=True)
class _FigurePart:
    """What is drawn for one axis."""

    axis: Axis
    models: list[Curves]
    named: list[_KeyEntry]
    blamed_tensors: set[str]
    shares: list[tuple[str, list[Share]]]
    """The rows of the panel of exponents, with their labels."""

    @property
    def plots_height(self) -> float:
        return max(3.4, 2.5 * len(self.models), 0.135 * len(self.shares))

    @property
    def height(self) -> float:
        lines = min(len(self.named), _MOST_NAMED + 1)
        if self.named:
            lines += 1  # their heading
        return _ABOVE + self.plots_height + _BELOW + _LINE * lines


def _shortened(name: str, length: int) -> str:
    """Cut a name to a length, keeping its end, which tells most."""
    text = legible(name)
    return text if len(text) <= length else f"...{text[3 - length :]}"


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
        text = f"{_shortened(name, 80)}: {symptom or 'at fault, but its curve does not show it'}"
        steep = [output for output in group if model.shows_fault[output].any()]
        named.append(_KeyEntry(steep or group, len(group), text, bool(symptom)))
    return sorted(named, key=lambda entry: (model.blamed[entry.outputs[0]], not entry.shows_fault))


def _part(report: ReportData, axis: Axis) -> _FigurePart:
    models = read_curves(report, axis, _MOST_COLUMNS)
    rename = over_blocks(report, axis)
    blamed = {rename(tensor) for finding in report.findings for tensor in finding.tensors}
    rows = [[share] for share in shares_along(report, axis)]
    if len(rows) > _FEW_TENSORS:
        rows = group_repeats(
            shares_along(report, axis),
            lambda share: share.tensor,
            lambda share: (round(share.low, 2), round(share.high, 2), share.tensor in blamed),
        )
    worst = sorted(rows, key=lambda r: (r[0].tensor not in blamed, -max(s.excess for s in r)))
    shown = {row[0].tensor for row in worst[:_MOST_TENSORS]}
    shares = [
        (_shortened(common_name([share.tensor for share in row]), _LONGEST_NAME), row)
        for row in rows
        if row[0].tensor in shown
    ]
    return _FigurePart(axis, models, _name_blamed(models[0]), blamed, shares)


def _write(figure: Figure, x: float, y: float, text: str, **style: Any) -> None:
    """Write at a place in inches from the lower left."""
    add_fallback_fonts(figure.text(x, y, text, transform=figure.dpi_scale_trans, **style))


def _add_axes(figure: Figure, x: float, y: float, width: float, height: float) -> Axes:
    across, up = figure.get_size_inches()
    axes = figure.add_axes((x / across, y / up, width / across, height / up))
    axes.set_autoscale_on(False)
    # Labels that have a place are not moved clear of the ticks, which would measure them all.
    axes.xaxis.set_label_coords(0.5, -0.27 / height)
    axes.yaxis.set_label_coords(-0.45 / width, 0.5)
    return axes


def _decades(models: Sequence[Curves]) -> tuple[float, float]:
    """Return the limits of log10 y: at least a decade, so that a flat curve looks flat."""
    values = np.concatenate([model.mean[model.mean > 0] for model in models])
    low, high = np.log10([values.min(), values.max()]) if values.size else (0.0, 0.0)
    margin = max(0.05 * (high - low), (1.1 - (high - low)) / 2)
    return max(low - margin, -300.0), min(high + margin, 300.0)


def _y_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 7))
    ticks = [m * 10.0**p for p in powers for m in ((1, 2, 5) if high - low < 2 else (1,))]
    return [tick for tick in ticks if low <= math.log10(tick) <= high]


def _thinning(count: int) -> float:
    """Return the factor on a line's width that keeps so many curves apart."""
    return min(1.0, (40 / max(count, 1)) ** 0.4)


def _draw_curves(axes: Axes, model: Curves, step: int) -> None:
    sizes, count = np.array(model.sizes), len(model.names)
    mean, low, high = (values[:, step] for values in (model.mean, model.low, model.high))
    lines = np.stack(np.broadcast_arrays(sizes, np.where(mean > 0, mean, np.nan)), -1)
    colours = np.array([COLOURS.get(kind, COLOURS["other"]) for kind in model.kinds])

    def add_lines(outputs: Sequence[int], width: float, **style: Any) -> None:
        style.setdefault("colors", colours[outputs])
        style["linewidths"] = width * _thinning(len(outputs))
        axes.add_collection(LineCollection(list(lines[outputs]), **style), autolim=False)

    if count <= _MOST_BANDS:
        outlines = np.stack(
            np.broadcast_arrays([*sizes, *sizes[::-1]], np.c_[low, high[:, ::-1]]), -1
        )
        bands = [outline[outline[:, 1] > 0] for outline in outlines]
        alpha = 0.18 * _thinning(count) ** 2
        axes.add_collection(PolyCollection(bands, fc=colours, lw=0, alpha=alpha), autolim=False)
    add_lines(model.drawing_order(), 1.4)
    if marked := np.flatnonzero(model.shows_fault[:, step]).tolist():
        add_lines(marked, 5, colors=FAULT_COLOUR, alpha=0.45)
        add_lines(marked, 1)
    drawn = np.pad(mean > 0, [(0, 0), (1, 1)])
    if (lone := drawn[:, 1:-1] & ~drawn[:, :-2] & ~drawn[:, 2:]).any():  # they make no line
        axes.scatter(lines[lone][:, 0], lines[lone][:, 1], s=9, c=colours[lone.nonzero()[0]])
    if (broken := sizes[model.broken[:, step].any(0)]).size:
        top = axes.get_xaxis_transform()
        axes.plot(broken, [0.97] * broken.size, "x", color=FAULT_COLOUR, transform=top)


def _draw_row(
    figure: Figure, part: _FigurePart, model: Curves, y: float, height: float
) -> list[Axes]:
    low, high = _decades(part.models)
    sizes = sorted({size for shown in part.models for size in shown.sizes})
    ticks, row = _y_ticks(low, high), []
    margin = (sizes[-1] / sizes[0]) ** 0.06 if len(sizes) > 1 else 2
    for step, t in enumerate(model.steps):
        axes = _add_axes(figure, _LEFT + step * (_PANEL + _GAP), y, _PANEL, height)
        axes.set(xscale="log", yscale="log")
        axes.set(xlim=(sizes[0] / margin, sizes[-1] * margin), ylim=(10**low, 10**high))
        for scale in (axes.xaxis, axes.yaxis):
            scale.set_minor_locator(NullLocator())
            scale.set_major_locator(NullLocator())
        if model is part.models[0]:
            axes.set_xticks(sizes, map(str, sizes), fontsize=8)
            axes.set_xlabel(part.axis)
        if step == 0:
            axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks], fontsize=8)
            axes.set_ylabel(f"{model.title}\nmean |activation|")
        is_top = model is part.models[-1] or step >= len(part.models[-1].steps)
        axes.set_title(step_title(t) if is_top else "", fontsize=10, y=1)
        grid = [[(sizes[0] / margin, tick), (sizes[-1] * margin, tick)] for tick in ticks]
        axes.add_collection(LineCollection(grid, colors="#ececec", zorder=0), autolim=False)
        _draw_curves(axes, model, step)
        row.append(axes)
    return row


def _number_curves(axes: Axes, model: Curves, named: Sequence[_KeyEntry]) -> None:
    """Put each number beside the end of its curves in the last panel, clear of the others."""
    low, high = np.log(axes.get_ylim())
    ends = []
    for number, entry in enumerate(named[:_MOST_NAMED], 1):
        values = model.mean[entry.outputs, -1]
        if (drawn := np.flatnonzero((values > 0).any(0))).size:
            last = values[:, drawn[-1]]
            end = model.sizes[drawn[-1]], float(np.sort(last[last > 0])[(last > 0).sum() // 2])
            ends.append(((math.log(end[1]) - low) / (high - low), number, end, entry.shows_fault))
    place = 1.05
    for rank, (height, number, end, shows_fault) in enumerate(sorted(ends, reverse=True), 1):
        place = max(min(height, place - 0.06), 0.06 * (len(ends) - rank))
        colour = FAULT_COLOUR if shows_fault else "#444444"
        leader = {"arrowstyle": "-", "color": colour, "lw": 0.6, "linestyle": ":"}
        style: dict[str, Any] = {"color": colour, "weight": "bold", "va": "center", "size": 9}
        axes.annotate(
            str(number), end, (1.05, place), textcoords="axes fraction", arrowprops=leader, **style
        )


def _draw_key(figure: Figure, part: _FigurePart, y: float) -> None:
    """Draw the colours, and below them the names of the curves at fault."""
    present, x = {kind for model in part.models for kind in model.kinds}, _LEFT
    for kind, colour in COLOURS.items():
        if kind in present:
            inches = figure.dpi_scale_trans
            figure.add_artist(Line2D([x, x + 0.25], [y, y], color=colour, transform=inches))
            _write(figure, x + 0.32, y, kind, size=9, va="center")
            x += 0.6 + 0.07 * len(kind)
    if not part.named:
        return
    heading = "Named by the findings. A curve is red only where its slope shows the fault."
    if not any(entry.shows_fault for entry in part.named):
        heading = "No curve shows the fault. The findings rest on other measurements of these:"
    lines = [(heading, "black")]
    for number, entry in enumerate(part.named[:_MOST_NAMED], 1):
        lines.append((f"{number}   {entry.text}", FAULT_COLOUR if entry.shows_fault else "#444444"))
    if more := sum(entry.count for entry in part.named[_MOST_NAMED:]):
        lines.append((f"and {more} more, which the HTML report lists", "#444444"))
    for index, (text, colour) in enumerate(lines):
        _write(figure, _LEFT, y - 0.26 - _LINE * index, text, size=9, color=colour, va="center")


def _draw_shares(axes: Axes, part: _FigurePart) -> None:
    bands, bars, colours = [], [], []
    for y, (_, shares) in enumerate(part.shares):
        low, high = shares[0].low, shares[0].high
        bands.append([(low, y - 0.4), (high, y - 0.4), (high, y + 0.4), (low, y + 0.4)])
        for share in shares:
            bars.append([(share.exponent - share.error, y), (share.exponent + share.error, y)])
            is_off = share.excess > (0 if share.tensor in part.blamed_tensors else share.error)
            colours.append(FAULT_COLOUR if is_off else "black")
    worst = " (the worst)" if len(part.shares) == _MOST_TENSORS else ""
    axes.set_title(f"Share of the loss change{worst}", fontsize=10, y=1)
    axes.set_xlabel(f"exponent against {part.axis}\n(green: accepted)")
    axes.set_yticks([])
    axes.tick_params(labelsize=8)
    if not bars:
        axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        return
    ends = [x for shape in bands + bars for x, _ in shape]
    axes.set(xlim=(min(ends) - 0.1, max(ends) + 0.1), ylim=(len(bands) - 0.4, -0.6))
    axes.locator_params("x", nbins=5)
    axes.add_collection(PolyCollection(bands, facecolors="#d5ecd9", linewidths=0), autolim=False)
    axes.add_collection(LineCollection(bars, colors=colours, linewidths=1), autolim=False)
    centres = np.mean(bars, 1)
    axes.scatter(centres[:, 0], centres[:, 1], s=9, c=colours, zorder=3)
    axes.axvline(0, color="grey", lw=0.5)
    beside = axes.get_yaxis_transform()
    for y, (label, shares) in enumerate(part.shares):
        colour = FAULT_COLOUR if shares[0].tensor in part.blamed_tensors else "black"
        style: dict[str, Any] = {"size": 7, "ha": "right", "va": "center", "color": colour}
        add_fallback_fonts(axes.text(-0.02, y, label, transform=beside, **style))


def _draw_part(figure: Figure, part: _FigurePart, top: float) -> None:
    bottom, count = top - _ABOVE - part.plots_height, len(part.models)
    height = (part.plots_height - _GAP * (count - 1)) / count
    rows = [
        _draw_row(figure, part, model, bottom + index * (height + _GAP), height)
        for index, model in enumerate(part.models)
    ]
    _number_curves(rows[0][-1], part.models[0], part.named)
    _draw_key(figure, part, bottom - 0.65)
    left = figure.get_figwidth() - _SHARES - 0.2
    _draw_shares(_add_axes(figure, left, bottom, _SHARES, part.plots_height), part)


def _reasons(report: ReportData, width: float) -> list[str]:
    """Return the lines under the verdict: the first finding and its fix, or the first doubt."""
    texts = report.doubts[:1]
    if report.findings:
        first = report.findings[0]
        texts = [f"{first.cause}: {first.symptom}", f"Fix: {first.mend}"]
    length = int(12.5 * (width - _LEFT))
    wrap = textwrap.TextWrapper(length, max_lines=2, placeholder=" ...").wrap
    return [line for text in texts for line in wrap(legible(text))]


def draw(report: ReportData) -> Figure:
    parts = [_part(report, axis) for axis in axes_in(report)]
    columns = max(len(model.steps) for part in parts for model in part.models)
    longest = max((len(label) for part in parts for label, _ in part.shares), default=0)
    width = max(9.0, _LEFT + columns * (_PANEL + _GAP) + 0.6 + _CHARACTER * longest + _SHARES)
    reasons = _reasons(report, width)
    heading = 0.4 + _LINE * len(reasons)
    top = sum(part.height for part in parts)
    with plain_text():
        figure = Figure(figsize=(width, top + heading), dpi=DPI)
        figure.set_layout_engine("none")
        verdict = f"Coordinate check: {report.verdict}"
        _write(figure, _LEFT, top + heading - 0.28, verdict, size=12, weight="bold")
        for index, line in enumerate(reversed(reasons)):
            _write(figure, _LEFT, top + 0.08 + _LINE * index, line, size=10)
        for part in parts:
            _draw_part(figure, part, top)
            top -= part.height
    return figure
