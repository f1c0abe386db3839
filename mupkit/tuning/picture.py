"""A sweep's figure: the loss against each setting, for each stage."""

import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from mupkit.tuning.fits import is_numeric
from mupkit.tuning.panels import Panel, Profile, read_panels
from mupkit.tuning.stages import Findings
from mupkit.view import pictures
from mupkit.view.pictures import add_fallback_fonts, legible

_COLUMNS = 3
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_WIDTH, _HEIGHT = 5.2, 4.2  # of a panel with its margins, in inches


def _colours(count: int) -> Any:
    return colormaps["viridis"](np.linspace(0.85, 0, count))


def _as_power(value: float) -> str:
    """Write a power of two in plain text. matplotlib's own label is slow to set up."""
    octave = math.log2(value)
    return f"2{str(int(octave)).translate(_SUPERSCRIPTS)}" if octave.is_integer() else f"{value:g}"


def _x_axis(axes: Axes, panel: Panel) -> None:
    add_fallback_fonts(axes.set_xlabel(legible(panel.label)))
    numbers: Any = panel.values
    if not is_numeric(panel.values):
        axes.set_xticks(range(len(numbers)), [legible(str(value)) for value in numbers])
        for label in axes.get_xticklabels():
            add_fallback_fonts(label)
    elif panel.is_log:
        axes.set_xscale("log", base=2)
        axes.set_xlim(min(numbers) / 1.3, max(numbers) * 1.3)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _as_power(x)))
        axes.xaxis.set_minor_locator(NullLocator())


def _draw_profile(axes: Axes, profile: Profile, colour: Any) -> None:
    """Draw the mean loss, the seeds' range, and the optimum's interval."""
    places, losses = profile.places, profile.losses
    axes.plot(places, losses.mean(1), "o-", ms=3, color=colour, label=profile.label)
    axes.fill_between(places, losses.min(1), losses.max(1), color=colour, alpha=0.15, lw=0)
    if profile.interval:
        axes.plot(profile.interval, [profile.best[1]] * 2, "|-", color=colour, lw=0.8)
    axes.plot(*profile.best, "*", color=colour, ms=14, mec="k", zorder=5)


def _draw_search(axes: Axes, panel: Panel) -> None:
    places, losses = [x for x, _ in panel.trials], [trial.loss for _, trial in panel.trials]
    axes.plot(places, losses, "o", ms=4, c=_colours(2)[1])
    unfinished = [x for x, trial in panel.trials if math.isinf(trial.score)]
    top = axes.get_xaxis_transform()
    axes.plot(unfinished, [0.98] * len(unfinished), "x", c="grey", ms=4, transform=top)
    if panel.carried is not None:
        axes.axvline(panel.carried, c="k", lw=0.8)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    title = legible(panel.title)
    if panel.trials:
        _draw_search(axes, panel)
        title += " (x: pruned or diverged; line: carried)"
    else:
        for colour, profile in zip(_colours(len(panel.profiles)), panel.profiles, strict=True):
            _draw_profile(axes, profile, colour)
        axes.legend(frameon=False)
    add_fallback_fonts(axes.set_title(title, y=1))
    _x_axis(axes, panel)
    if panel.loss_limits:
        axes.set_ylim(panel.loss_limits)


def draw(found: Findings) -> Figure:
    panels = read_panels(found)
    columns, rows = min(_COLUMNS, len(panels)), math.ceil(len(panels) / _COLUMNS)
    with pictures.plain_text():
        figure = Figure(figsize=(_WIDTH * columns, _HEIGHT * rows), dpi=pictures.DPI)
        figure.set_layout_engine("none")
        for index, panel in enumerate(panels):
            row, column = divmod(index, columns)
            # Fixed margins, since a layout engine would take as long as the drawing.
            left, bottom = (column + 0.16) / columns, (rows - 1 - row + 0.13) / rows
            axes = figure.add_axes((left, bottom, 0.8 / columns, 0.78 / rows))
            _draw_panel(axes, panel)
            if column == 0:
                axes.set_ylabel("validation loss")
    return figure


def as_png(found: Findings) -> bytes:
    return pictures.as_png(draw(found))
