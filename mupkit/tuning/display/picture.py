"""Panels as a matplotlib figure."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import axis as matplotlib_axis
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from mupkit.tuning.display.colours import colour_of
from mupkit.tuning.display.panels import Axis, Panel, Trace
from mupkit.view import pictures
from mupkit.view.pictures import add_fallback_fonts, legible

_COLUMNS = 3
_WIDTH, _HEIGHT = 5.2, 4.2  # of a panel with its margins, in inches
_LEGEND_ENTRIES = 6


def _label_ticks(target: matplotlib_axis.Axis, axis: Axis) -> None:
    """Write ticks as plain text. matplotlib's own labels for a logarithm are slow to set up."""
    add_fallback_fonts(target.set_label_text(legible(axis.label)))
    if axis.names:
        target.set_ticks(range(len(axis.names)), [legible(name) for name in axis.names])
        for label in target.get_ticklabels():
            add_fallback_fonts(label)
    elif axis.is_log:
        low, high = target.get_view_interval()
        decades = math.log10(high / low)
        multiples = range(1, 10) if decades < 0.6 else (1, 2, 5) if decades < 2.2 else (1,)
        target.set_major_locator(LogLocator(subs=multiples))
        target.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5g}"))
        target.set_minor_locator(NullLocator())


def _draw_trace(axes: Axes, trace: Trace) -> None:
    x, y, colour = np.asarray(trace.x), np.asarray(trace.y, float), colour_of(trace)
    finite, label = np.isfinite(y), legible(trace.kind or trace.label)
    if trace.style == "line":
        axes.plot(x, y, color=colour, lw=1.2, label=label)
        if trace.band:
            axes.fill_between(x, *trace.band, color=colour, alpha=0.15, lw=0)
    else:
        axes.plot(x[finite], y[finite], "o", ms=4, color=colour, label=label)
        if trace.band:
            axes.vlines(
                x[finite], *(np.asarray(end)[finite] for end in trace.band), color=colour, lw=0.8
            )
    if not finite.all():
        top = axes.get_xaxis_transform()
        axes.plot(x[~finite], np.full((~finite).sum(), 0.98), "x", c=colour, ms=5, transform=top)
    if trace.best:
        axes.plot(*trace.best, "*", color=colour, ms=13, mec="k", zorder=5)
    if trace.best and trace.best_interval:
        axes.plot(trace.best_interval, [trace.best[1]] * 2, "|-", color=colour, lw=0.8)


def _draw_legend(axes: Axes) -> None:
    """Name each label once. Of many sizes, a few show what the colours mean."""
    handles, labels = axes.get_legend_handles_labels()
    entries = [*dict(zip(labels, handles, strict=True)).items()]
    if entries:
        shown = np.linspace(0, len(entries) - 1, min(len(entries), _LEGEND_ENTRIES)).round()
        labels, handles = zip(*(entries[int(index)] for index in shown), strict=True)
        legend = axes.legend(handles, labels, fontsize="small", framealpha=0.6, edgecolor="none")
        for text in legend.get_texts():
            add_fallback_fonts(text)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    axes.set_xscale("log" if panel.x.is_log else "linear")
    axes.set_yscale("log" if panel.y.is_log else "linear")
    axes.set(xlim=panel.x_limits, ylim=panel.y_limits)
    for trace in panel.traces:
        _draw_trace(axes, trace)
    add_fallback_fonts(axes.set_title(legible(panel.title), y=1))
    _label_ticks(axes.xaxis, panel.x)
    _label_ticks(axes.yaxis, panel.y)
    _draw_legend(axes)


def draw(panels: Sequence[Panel]) -> Figure:
    columns, rows = min(_COLUMNS, len(panels)), math.ceil(len(panels) / _COLUMNS)
    with pictures.plain_text():
        figure = Figure(figsize=(_WIDTH * columns, _HEIGHT * rows), dpi=pictures.DPI)
        figure.set_layout_engine("none")
        for index, panel in enumerate(panels):
            row, column = divmod(index, columns)
            # Fixed margins, since a layout engine would take as long as the drawing.
            left, bottom = (column + 0.17) / columns, (rows - 1 - row + 0.13) / rows
            _draw_panel(figure.add_axes((left, bottom, 0.79 / columns, 0.78 / rows)), panel)
    return figure


def as_png(panels: Sequence[Panel]) -> bytes:
    return pictures.as_png(draw(panels))
