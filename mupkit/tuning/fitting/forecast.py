"""The best settings and the loss at a size that was not run, and a test of that on one that was."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mupkit.tuning.fitting.analysis import Analysis, cost_of
from mupkit.tuning.fitting.runs import Sizes, as_text
from mupkit.tuning.fitting.size_axes import SizeAxes

Interval = tuple[float, float]
LOSS = "loss"
_LOOSE = 3.0
"""In octaves. An interval wider than this holds settings that are far from the best."""
_DEFAULT_REACH = 2.0
"""In octaves beyond the largest size: where a page shows the forecast unless it is told."""


@dataclass(frozen=True, kw_only=True)
class Backtest:
    """The forecast for the largest size, from the smaller ones alone. All is by name."""

    size: dict[str, float]
    forecast: dict[str, Any]
    intervals: dict[str, Interval]
    found: dict[str, Any]
    """What that size's own runs show."""
    missed: list[str]
    """Those whose interval does not meet the one of that size's own runs."""
    cost: float
    """The loss that the forecast settings would have given away there."""


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What `Fit.predict` returns.

    Args:
        size: The size that it is for, by name.
        best: The best settings there, by name.
        loss: The loss that they reach.
        intervals: The 90% interval of each number in `best`, and of "loss", as (low, high).
        extrapolation: By size, the factor by which it lies outside the runs; 1 inside them.
        backtest: The same forecast for the largest size that was run, from the others alone:
            its `size`, `forecast`, `intervals`, what was `found`, the names that it `missed`, and
            its `cost` in loss. None if too few sizes are left.
        warnings: The reasons not to trust it.

    Raises:
        MupkitError: From `Fit.predict`, for a size that the runs can say nothing of.

    Example:
        >>> import math, pandas as pd, mupkit
        >>> runs = pd.DataFrame(
        ...     {"width": w, "lr": 2.0**k, "loss": 2 + 8 / w + (k + math.log2(w)) ** 2 / 50}
        ...     for w in (32, 64, 128)
        ...     for k in range(-10, -2)
        ... )
        >>> forecast = mupkit.fit(runs, sizes="width", settings="lr").predict(width=512)
        >>> round(1 / forecast.best["lr"]), forecast.extrapolation, forecast.backtest.missed
        (512, {'width': 4.0}, [])
    """

    size: dict[str, float]
    best: dict[str, Any]
    loss: float
    intervals: dict[str, Interval]
    extrapolation: dict[str, float]
    backtest: Backtest | None = None
    warnings: list[str] = field(default_factory=list)


def _predict(analysis: Analysis, size: Sizes) -> Forecast:
    runs, axes = analysis.runs, analysis.axes
    (coordinates,) = axes.coordinates([size])
    best, intervals, warnings = {}, {}, []
    for name, scale in runs.scales.items():
        judged = analysis.judgements.get(name)
        if judged and judged.forecasting:
            place, low, high = judged.forecasting.at(coordinates)
            best[name], intervals[name] = scale.value(place), scale.interval(low, high)
            if high - low > _LOOSE:
                ends = " to ".join(map(as_text, intervals[name]))
                warnings.append(f"{name} is forecast only loosely, as anything from {ends}.")
            continue
        valleys = judged.valleys if judged and judged.valleys else [*analysis.valleys.values()]
        distances = np.square(axes.coordinates([v.size for v in valleys]) - coordinates).sum(1)
        nearest = valleys[distances.argmin()]
        estimate = analysis.estimates(nearest.size)[name]
        best[name] = estimate.value
        is_settled = judged is None or (judged.is_choice and judged.verdict == "transfers")
        own: Any = estimate.low, estimate.high
        if estimate.low is not None:
            intervals[name] = own if is_settled else scale.interval(-math.inf, math.inf)
        if not is_settled:
            warnings.append(
                f"{name} is not forecast, since the runs show no trend of its optimum. The value "
                f"is that of {runs.describe(nearest.size)}."
            )
    loss, low, high = analysis.loss_law.at(coordinates)
    return Forecast(
        size=dict(zip(runs.sizes, size, strict=True)),
        best=best,
        loss=loss,
        intervals=intervals | {LOSS: (low, high)},
        extrapolation=axes.reach(size),
        warnings=warnings,
    )


def _without_largest(analysis: Analysis) -> Analysis | None:
    """Leave out all runs whose first size is the largest run's or more, or else that size alone."""
    sizes, free = [*analysis.valleys], analysis.axes.free
    first = analysis.axes.coordinates(sizes)[:, 0]
    for is_kept in (first < first[-1], np.arange(len(sizes)) < len(sizes) - 1):
        kept = [size for size, keep in zip(sizes, is_kept, strict=True) if keep]
        if kept and SizeAxes(analysis.axes.names, kept).free == free:
            return Analysis(analysis.runs, {size: analysis.valleys[size] for size in kept})
    return None


def _backtest(analysis: Analysis) -> Backtest | None:
    smaller = _without_largest(analysis)
    if smaller is None:
        return None
    largest = [*analysis.valleys.values()][-1]
    forecast, estimates = _predict(smaller, largest.size), analysis.estimates(largest.size)
    names = [name for name in analysis.varied if largest.optima[name].is_varied]
    own: dict[str, Any] = {name: (estimates[name].low, estimates[name].high) for name in names}
    own[LOSS] = largest.loss - largest.noise, largest.loss + largest.noise
    missed = [
        name
        for name, (low, high) in forecast.intervals.items()
        if name in own and (high < own[name][0] or low > own[name][1])
    ]
    scales = analysis.runs.scales
    places = {name: float(scales[name].places([forecast.best[name]])[0]) for name in names}
    return Backtest(
        size=forecast.size,
        forecast={name: forecast.best[name] for name in names} | {LOSS: forecast.loss},
        intervals=forecast.intervals,
        found={name: estimates[name].value for name in names} | {LOSS: largest.loss},
        missed=missed,
        cost=cost_of(largest, places).loss,
    )


def forecast_at(analysis: Analysis, size: Sizes) -> Forecast:
    forecast, backtest = _predict(analysis, size), _backtest(analysis)
    warnings = [*forecast.warnings]
    spans = 2 ** np.ptp(analysis.axes.coordinates([*analysis.valleys]), axis=0)
    for (name, factor), span in zip(forecast.extrapolation.items(), spans, strict=True):
        if max(factor, 1 / factor) > max(span, 2**_DEFAULT_REACH) * 1.01:
            warnings.append(
                f"the forecast goes a factor of {as_text(max(factor, 1 / factor))} beyond the runs "
                f"in {name}, which span only a factor of {as_text(float(span))}."
            )
    intervals = dict(forecast.intervals)
    if backtest and LOSS in backtest.missed:
        miss = abs(backtest.forecast[LOSS] - backtest.found[LOSS])
        low, high = intervals[LOSS]
        intervals[LOSS] = min(low, forecast.loss - miss), max(high, forecast.loss + miss)
    if backtest and backtest.missed:
        warnings.append(
            f"the backtest missed the largest size's {' and '.join(backtest.missed)}, so the "
            "forecast's intervals may be too narrow."
        )
    return replace(forecast, intervals=intervals, backtest=backtest, warnings=warnings)


def default_forecast(analysis: Analysis) -> Forecast | None:
    """Return the forecast at 4 times the largest size, if the runs allow one."""
    axes = analysis.axes
    if not (analysis.valleys and axes.free):
        return None
    largest = axes.coordinates([*analysis.valleys])[-1]
    return forecast_at(analysis, axes.size_at(largest + _DEFAULT_REACH))
