"""What a sweep hands to a bigger run: the settings, and the size at which they were found."""

from typing import Any

import numpy as np

from mupkit.errors import MupkitError
from mupkit.tuning.batch_rules import Exponent, Ratio
from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.fitting.analysis import Analysis, Estimate
from mupkit.tuning.fitting.causes import is_like_sp
from mupkit.tuning.fitting.conclusion import Conclusion
from mupkit.tuning.fitting.forecast import Forecast
from mupkit.tuning.fitting.runs import Sizes, size_text
from mupkit.tuning.fitting.scales import Scale
from mupkit.tuning.fitting.trends import Trend
from mupkit.tuning.fitting.verdicts import Verdict
from mupkit.util.plain_data import Measured
from mupkit.util.stored import Data, Versioned


class SizeTrend(Data):
    """How one setting's optimum goes with the model's size."""

    base: dict[str, float]
    """The size at which it was tuned, in the order of the trend's coordinates."""
    base_place: float
    """The grid's optimum there."""
    scale: Scale
    trend: Trend
    is_like_sp: bool

    def carry(
        self, value: Any, width: int, depth: int | None
    ) -> tuple[str, Any, tuple[Any, Any]] | None:
        """Move a tuned value as the grid's optimum moves. A search may have tuned it elsewhere.

        Return the size in words, the value and its interval. None if the size is the base's.
        """
        size = dict(self.base)
        for name in size:
            if vocabulary.is_width(name):
                size[name] = width
            elif vocabulary.is_depth(name) and depth:
                size[name] = depth
        if size == self.base:
            return None
        shift = self.scale.places([value])[0] - self.base_place
        place, low, high = np.add(self.trend.at(np.log2([*size.values()])), shift)
        return size_text(size), self.scale.value(place), self.scale.interval(low, high)


class StoredForecast(Data):
    size: dict[str, float]
    best: dict[str, Any]
    loss: float
    intervals: dict[str, tuple[Measured, Measured]]
    """An end that the runs leave open is null."""


class Tuned(Versioned):
    FORMAT = "tuned"
    VERSION = 2

    settings: dict[str, Any]
    """The values at the base size. The command names them as `parametrize` and optimizers do."""
    intervals: dict[str, tuple[float, float]] = {}
    """The interval of each number that was tuned."""
    base_width: int | None
    """None for a table of runs whose sizes have no width."""
    base_depth: int | None = None
    """The proxy's depth, if it is known."""
    batch_size: int | None = None
    seq_length: int | None = None
    steps: int | None = None
    exponents: dict[str, dict[Ratio, Exponent]] = {}
    """By setting, for the ratios that the sweep varied."""
    proxy: dict[str, Any] = {}
    """The command's trials, under a config's keys. Empty for a sweep of the user's function."""
    warnings: list[str] = []
    verdict: Verdict | None = None
    """None in version 1."""
    verdicts: dict[str, Verdict] = {}
    trends: dict[str, SizeTrend] = {}
    forecast: StoredForecast | None = None
    """That of `mupkit fit`."""

    @property
    def width(self) -> int:
        """The base width. Raise if there is none."""
        if self.base_width is None:
            raise MupkitError(
                "These settings were fitted against no width, so muP has no base to scale from. "
                "Fit them with a size named width, or use the forecast of `mupkit fit --at`."
            )
        return self.base_width

    def with_fit(self, analysis: Analysis, conclusion: Conclusion, base: Sizes) -> "Tuned":
        """Add the verdicts, and the trends that lead from the settings' size to larger ones."""
        trends, free = dict(self.trends), analysis.axes.free
        size = dict(zip(analysis.runs.sizes, base, strict=True))
        for name, judged in analysis.judgements.items():
            if judged.forecasting and base in analysis.valleys:
                exponents = zip(free, judged.forecasting.exponents, strict=True)
                trends[name] = SizeTrend(
                    base={axis: size[axis] for axis in free},
                    base_place=analysis.valleys[base].optima[name].place,
                    scale=analysis.runs.scales[name],
                    trend=judged.forecasting,
                    is_like_sp=any(is_like_sp(name, *pair) for pair in exponents),
                )
        verdicts = {"verdict": conclusion.verdict, "verdicts": conclusion.verdicts}
        return self.model_copy(update=verdicts | {"trends": trends})


def intervals_of(estimates: dict[str, Estimate]) -> dict[str, Any]:
    return {name: (best.low, best.high) for name, best in estimates.items() if best.low is not None}


def tuned_from_fit(analysis: Analysis, conclusion: Conclusion, forecast: Forecast | None) -> Tuned:
    """Return the settings of the smallest size at which a table's settings were varied."""
    tuned_at = [
        size
        for size, valley in analysis.valleys.items()
        if all(valley.optima[name].is_varied for name in analysis.varied)
    ]
    size = next(iter(tuned_at or analysis.valleys))
    estimates, named = analysis.estimates(size), [*zip(analysis.runs.sizes, size, strict=True)]
    stored = None
    if forecast:
        stored = StoredForecast.model_validate(forecast, from_attributes=True)
    return Tuned(
        settings={name: estimate.value for name, estimate in estimates.items()},
        intervals=intervals_of(estimates),
        base_width=next((round(n) for name, n in named if vocabulary.is_width(name)), None),
        base_depth=next((round(n) for name, n in named if vocabulary.is_depth(name)), None),
        warnings=conclusion.warnings,
        forecast=stored,
    ).with_fit(analysis, conclusion, size)
