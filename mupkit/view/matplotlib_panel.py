"""Draw one panel with matplotlib. Every check saves a picture, so a layer is one artist."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import axis as matplotlib_axis
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from mupkit.view.charts import GREY, GRID, INK, RED, Axis, Panel
from mupkit.view.fonts import add_fallback_fonts, legible
from mupkit.view.marks import Layer, layers, outline

_POINTS_PER_PIXEL = 0.75
_MARKERS = {"dot": "o", "star": "*", "cross": "x"}
_TAG_SPACING = 0.06  # of the panel's height


def _draw_layer(axes: Axes, layer: Layer) -> None:
    paths = [np.column_stack([mark.x, mark.y]) for mark in layer.marks]
    colours, size = [mark.colour for mark in layer.marks], layer.size * _POINTS_PER_PIXEL
    style: dict[str, Any] = {"alpha": layer.opacity, "zorder": 2}
    if layer.shape == "area":
        axes.add_collection(PolyCollection(paths, fc=colours, lw=0, **style), autolim=False)
    elif layer.shape in ("line", "dashes"):
        style["linestyles"] = "dashed" if layer.shape == "dashes" else "solid"
        axes.add_collection(LineCollection(paths, colors=colours, lw=size, **style), autolim=False)
    else:
        if layer.shape == "star":
            style |= {"edgecolors": INK, "linewidths": 0.6}
        x, y = np.concatenate(paths).T
        axes.scatter(x, y, s=size**2, c=colours, marker=_MARKERS[layer.shape], **style)


def _ticks(axis: Axis, low: float, high: float) -> Mapping[float, str]:
    """Return a few plain labels. matplotlib's own, for a logarithm, are slow to set up."""
    if fixed := axis.fixed_ticks(low, high):
        return fixed
    return {at: axis.text(at) for at in MaxNLocator(5).tick_values(low, high) if low <= at <= high}


def _label(target: matplotlib_axis.Axis, axis: Axis, ticks: Mapping[float, str]) -> None:
    target.set_ticks([*ticks], [legible(text) for text in ticks.values()], size=8, color=GREY)
    for text in (target.set_label_text(legible(axis.label), size=9), *target.get_ticklabels()):
        add_fallback_fonts(text)


def _draw_tags(axes: Axes, panel: Panel) -> None:
    """Put each tag beside the end of its trace, clear of the others."""
    ends = []
    for trace in panel.traces:
        if trace.tag:
            line = outline(trace, panel)
            if drawn := [xy for xy in zip(line.x, line.y, strict=True) if not math.isnan(sum(xy))]:
                height = (axes.transScale + axes.transLimits).transform(drawn[-1])[1]
                ends.append((height, trace.tag, drawn[-1], RED if trace.shows_fault else GREY))
    place = 1.05
    for rank, (height, tag, end, colour) in enumerate(sorted(ends, reverse=True), 1):
        place = max(min(height, place - _TAG_SPACING), _TAG_SPACING * (len(ends) - rank))
        leader = {"arrowstyle": "-", "color": colour, "lw": 0.6, "linestyle": ":"}
        style: dict[str, Any] = {"color": colour, "weight": "bold", "va": "center", "size": 9}
        axes.annotate(
            tag, end, (1.05, place), textcoords="axes fraction", arrowprops=leader, **style
        )


def legend_handles(entries: Mapping[str, str]) -> tuple[Sequence[Line2D], Sequence[str]]:
    return [Line2D([], [], color=c, lw=2) for c in entries.values()], [*map(legible, entries)]


def draw_panel(axes: Axes, panel: Panel, *, label_y: bool = True) -> None:
    axes.set_autoscale_on(False)
    axes.set_xscale("log" if panel.x.is_log else "linear")
    axes.set_yscale("log" if panel.y.is_log else "linear")
    axes.set(xlim=panel.x_limits, ylim=panel.y_limits)
    for target in (axes.xaxis, axes.yaxis):
        target.set_minor_locator(NullLocator())
        target.set_major_locator(NullLocator())
    axes.spines[["top", "right"]].set_color(GRID)
    axes.spines[["bottom", "left"]].set_color(GREY)
    y_ticks = _ticks(panel.y, *panel.y_limits)
    _label(axes.xaxis, panel.x, _ticks(panel.x, *panel.x_limits))
    if label_y:
        _label(axes.yaxis, panel.y, y_ticks)
    grid = [[(x, y) for x in panel.x_limits] for y in y_ticks]
    axes.add_collection(LineCollection(grid, colors=GRID, lw=0.8, zorder=0), autolim=False)
    for layer in layers(panel):
        _draw_layer(axes, layer)
    _draw_tags(axes, panel)
    add_fallback_fonts(axes.set_title(legible(panel.title), size=9, y=1))
