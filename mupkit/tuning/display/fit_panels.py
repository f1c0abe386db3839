"""The panels of a fit: each setting's valleys, the trend of its optimum, and the loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from numpy.typing import ArrayLike

from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.forecast import LOSS, Forecast
from mupkit.tuning.fitting.runs import as_text, size_text
from mupkit.tuning.fitting.scales import Floats, Scale
from mupkit.tuning.fitting.valleys import Valley
from mupkit.view.charts import INK, Axis, Panel, Series, Trace

_MOST_SIZES = 16
_LINE_POINTS = 60
_MOST_DOTS = 200
_LEAST_OCTAVES = 3
_TREND, _MEASURED = Series("trend", "#0072b2"), Series("measured", INK)
FORECAST_COLOUR = "#d55e00"
_FORECAST = Series("forecast", FORECAST_COLOUR)


def facets(group: str, subject: str) -> dict[str, str]:
    """Return the choices under which a page shows a panel."""
    return {"Show": group, "Setting": subject}


def _shown(scale: Scale, places: ArrayLike) -> Floats:
    """Return where places lie on the axis that `_setting_axis` describes."""
    numbers = np.asarray(places, float)
    return (
        numbers * scale.unit
        if scale.kind in ("linear", "choice")
        else 2 ** np.clip(numbers, -300, 300)
    )


def _setting_axis(name: str, scale: Scale, prefix: str = "") -> Axis:
    if scale.kind == "choice":
        return Axis(label=name, ticks=dict(enumerate(map(as_text, scale.listed))))
    label = "learning rate" if name == "lr" else scale.label(name)
    return Axis(label=prefix + label, is_log=scale.kind != "linear")


def loss_axis(losses: ArrayLike, floors: ArrayLike) -> Axis:
    """Return an axis that shows the floors, without the highest losses, which flatten them."""
    finite = np.asarray(losses, float)[np.isfinite(losses)]
    if not (len(finite) and np.ptp(finite)):
        return Axis(label="loss")
    low, top_floor = min(finite.min(), np.min(floors)), np.max(floors)
    high = max(np.quantile(finite, 0.8), top_floor + (top_floor - low) / 4)
    high = min(finite.max(), high + (high - low) / 4) if high > low else finite.max()
    return Axis(label="loss", limits=(low - 0.06 * (high - low), high + 0.06 * (high - low)))


def valley_traces(valley: Valley, name: str, scale: Scale, series: Series) -> list[Trace]:
    """Return the least loss at each of a setting's values, and the valley that was fitted."""
    points, optimum = valley.points, valley.optima[name]
    column = valley.places_of(name)
    by_loss = points.losses.argsort()
    rows = by_loss[np.unique(column[by_loss], return_index=True)[1]]
    rows = rows[points.losses[rows].argsort()[:_MOST_DOTS]]
    rows = rows[column[rows].argsort()]
    losses, ends = points.losses[rows], _shown(scale, [end.place for end in optimum.ends])
    spread = np.sqrt(points.squares[rows] / np.maximum(points.freedom[rows], 1))
    is_number = scale.kind != "choice" and optimum.is_varied
    x = _shown(scale, column[rows])
    band = (losses - spread, losses + spread) if spread.any() else None
    dots = Trace(
        series=series, style="dots", x=x, y=losses, band=band, broken=x[~np.isfinite(losses)]
    )
    best = Trace(
        series=series,
        style="star",
        x=_shown(scale, [optimum.place]),
        y=[valley.loss],
        x_band=(ends[:1], ends[1:]) if is_number else None,
        note=f"best at {as_text(scale.value(optimum.place))}",
    )
    places = np.linspace(optimum.ends[0].last, optimum.ends[1].last, _LINE_POINTS)
    fitted = valley.profile(name, places)
    if fitted is None:
        return [dots, best]
    return [Trace(series=series, style="line", x=_shown(scale, places), y=fitted), dots, best]


def valleys_panel(
    title: str, group: str, name: str, scale: Scale, valleys: Sequence[tuple[str, Valley]]
) -> Panel:
    """Return one setting's valleys, each under its label. Of very many, some are left out."""
    chosen = np.unique(np.linspace(0, len(valleys) - 1, min(len(valleys), _MOST_SIZES)).round())
    traces = []
    for index in chosen.astype(int):
        label, valley = valleys[index]
        colour = to_hex(colormaps["viridis"](0.85 * (1 - index / max(1, len(valleys) - 1))))
        traces += valley_traces(valley, name, scale, Series(label, colour))
    dots = [loss for trace in traces if trace.style == "dots" for loss in np.ravel(trace.y)]
    y = loss_axis(dots, [valley.loss for _, valley in valleys])
    x = _setting_axis(name, scale)
    return Panel(title=title, facets=facets(group, name), x=x, y=y, traces=traces)


def _along_size(
    analysis: Analysis,
    axis: int,
    measured: dict[Any, tuple[float, float, float]],
    law: Callable[[Floats], tuple[float, float, float]],
    forecast: Forecast | None,
    show: Callable[[ArrayLike], Floats],
) -> list[Trace]:
    """Return what each size measured and a law through that, along one size.

    The other sizes are the forecast's, or the largest run's. Each measurement is moved to those by
    the law, so that it keeps its distance from the line.
    """
    coordinates = analysis.axes.coordinates([*measured])
    target = coordinates[-1]
    if forecast:
        target = analysis.axes.coordinates([(*forecast.size.values(),)])[0]

    def at(x: float) -> Floats:
        return np.where(np.arange(len(target)) == axis, x, target)

    moved = np.array(
        [
            np.add(found, law(at(own[axis]))[0] - law(own)[0])
            for own, found in zip(coordinates, measured.values(), strict=True)
        ]
    ).T
    xs = [*coordinates[:, axis], target[axis]]
    span = np.linspace(min(xs), max(xs), _LINE_POINTS)
    line, sizes = show(np.transpose([law(at(x)) for x in span])), 2 ** coordinates[:, axis]
    dots = show(moved)
    traces = [
        Trace(series=_TREND, style="line", x=2**span, y=line[0], band=(line[1], line[2])),
        Trace(series=_MEASURED, style="dots", x=sizes, y=dots[0], band=(dots[1], dots[2])),
    ]
    if forecast:
        middle, low, high = show(law(target))[:, None]
        x = 2 ** target[[axis]]
        traces.append(Trace(series=_FORECAST, style="dots", x=x, y=middle, band=(low, high)))
    return traces


def _size_panel(
    title: str, group: str, subject: str, size: str, y: Axis, traces: list[Trace]
) -> Panel:
    x = Axis(label=size, is_log=True)
    return Panel(title=title, facets=facets(group, subject), x=x, y=y, traces=traces)


def _trend_panels(
    analysis: Analysis, name: str, forecast: Forecast | None, group: str
) -> list[Panel]:
    judged, scale = analysis.judgements[name], analysis.runs.scales[name]
    if not (judged.trend and judged.onward):
        return []
    optima = {valley.size: valley.optima[name] for valley in judged.valleys}
    measured = {size: (o.place, o.ends[0].place, o.ends[1].place) for size, o in optima.items()}
    panels = []
    for axis, size in enumerate(analysis.axes.free):
        shown = forecast if judged.forecasting else None
        traces = _along_size(
            analysis, axis, measured, judged.onward.at, shown, lambda places: _shown(scale, places)
        )
        title = judged.trend.describe(axis, size)
        y = _setting_axis(name, scale, "best ")
        y = replace(y, least_span=_LEAST_OCTAVES if y.is_log else 0)
        panels.append(_size_panel(f"{name}: {title}", group, name, size, y, traces))
    return panels


def loss_panels(analysis: Analysis, forecast: Forecast | None, group: str) -> list[Panel]:
    if forecast is None:
        return []
    measured = {size: (valley.loss,) * 3 for size, valley in analysis.valleys.items()}
    title = f"loss: {forecast.loss:.5g} at {size_text(forecast.size)}"
    panels = []
    for axis, size in enumerate(analysis.axes.free):
        *traces, _ = _along_size(
            analysis, axis, measured, analysis.loss_law.at, forecast, np.asarray
        )
        low, high = forecast.intervals[LOSS]
        x, y = [forecast.size[size]], [forecast.loss]
        traces.append(Trace(series=_FORECAST, style="dots", x=x, y=y, band=([low], [high])))
        panels.append(_size_panel(title, group, LOSS, size, Axis(label="best loss"), traces))
    return panels


def setting_panels(
    analysis: Analysis, forecast: Forecast | None, group: str, prefix: str = ""
) -> list[Panel]:
    """Return each setting's valleys, followed by its trend."""
    runs, panels = analysis.runs, []
    valleys = [(runs.describe(size), valley) for size, valley in analysis.valleys.items()]
    for name in analysis.varied or [*runs.settings][:1]:
        title = f"{prefix}{name}: {analysis.verdicts.get(name, 'not varied')}"
        if not valleys:
            title = f"{prefix}every run diverged"
        panels.append(valleys_panel(title, group, name, runs.scales[name], valleys))
        if name in analysis.varied:
            trends = _trend_panels(analysis, name, forecast, group)
            panels += [replace(panel, title=prefix + panel.title) for panel in trends]
    return panels
