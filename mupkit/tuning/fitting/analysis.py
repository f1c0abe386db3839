"""All that a table of runs shows: valleys, verdicts, and what carrying a setting costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from mupkit.tuning.fitting.loss_law import LossLaw
from mupkit.tuning.fitting.runs import Runs, Sizes
from mupkit.tuning.fitting.size_axes import SizeAxes
from mupkit.tuning.fitting.valleys import Valley, find_valleys
from mupkit.tuning.fitting.verdicts import Judgement, Verdict, judge, lead_over, worst
from mupkit.tuning.trials import Value
from mupkit.util.stored import Data


class Estimate(Data):
    """One setting's optimum, as the user's values."""

    value: Value
    tried: Value
    """The best of the values that were trained."""
    low: Value = None
    """With `high`, the interval; None for a setting that is no number."""
    high: Value = None
    on_edge: bool = False


class Cost(NamedTuple):
    """What a size loses by training with other settings than its own best."""

    loss: float
    """Infinite if it diverges there, and NaN if the runs cannot say."""
    is_bound: bool = False
    """Whether those settings or its best are off its grid, so that it loses at least this much."""


def cost_of(valley: Valley, places: Mapping[str, float]) -> Cost:
    """Return what a valley loses at these places, with the other settings at their best."""
    fitted, held, is_bound = {}, 0.0, False
    for name, place in places.items():
        optimum = valley.optima[name]
        low, high = optimum.ends
        if (low.wall is not None and place <= low.wall) or (
            high.wall is not None and place >= high.wall
        ):
            return Cost(math.inf)
        if optimum.path is None:
            held += lead_over(valley, name, place)
        else:
            fitted[name] = float(np.clip(place, low.last, high.last))
            is_bound |= fitted[name] != place or optimum.on_edge
    surface = valley.landscape.surface
    if surface is None or not fitted:
        return Cost(held)
    if len(fitted) == 1:
        ((name, place),) = fitted.items()
        losses = valley.profile(name, np.array([place]))
    else:
        point = [fitted.get(name, optimum.place) for name, optimum in valley.optima.items()]
        losses = surface.losses(np.array([point])[:, valley.landscape.is_fitted])
    assert losses is not None
    return Cost(held + max(0.0, float(losses[0]) - valley.loss), is_bound)


@dataclass(frozen=True)
class Analysis:
    runs: Runs
    valleys: dict[Sizes, Valley]
    """Of the sizes at which some point trained, from the smallest up."""

    @cached_property
    def axes(self) -> SizeAxes:
        return SizeAxes([*self.runs.sizes], [*(self.valleys or self.runs.by_size)])

    @cached_property
    def varied(self) -> list[str]:
        """The settings that have more than one value."""
        columns = zip(self.runs.settings, self.runs.places.T, strict=True)
        return [name for name, places in columns if len(np.unique(places)) > 1]

    @property
    def lost_sizes(self) -> list[Sizes]:
        """Those at which nothing trained."""
        return [size for size in self.runs.by_size if size not in self.valleys]

    @property
    def is_unrepeated(self) -> bool:
        """Whether no point has two runs with different losses."""
        return all(valley.points.counts.max() < 2 for valley in self.valleys.values())

    @cached_property
    def judgements(self) -> dict[str, Judgement]:
        valleys, scales = [*self.valleys.values()], self.runs.scales
        return {name: judge(name, scales[name], valleys, self.axes) for name in self.varied}

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """By setting. No setting transfers to a size at which nothing trains."""
        also: list[Verdict] = ["inconclusive"] if self.lost_sizes else []
        return {name: worst([found.verdict, *also]) for name, found in self.judgements.items()}

    @property
    def verdict(self) -> Verdict:
        return worst(self.verdicts.values())

    @cached_property
    def loss_law(self) -> LossLaw:
        return LossLaw(self.axes.coordinates([*self.valleys]), [*self.valleys.values()])

    def estimates(self, size: Sizes) -> dict[str, Estimate]:
        """Return each setting's optimum at one size."""
        estimates = {}
        for name, optimum in self.valleys[size].optima.items():
            scale = self.runs.scales[name]
            value, tried = (self.runs.value(name, p) for p in (optimum.place, optimum.tried))
            low, high = None, None
            if scale.listed:
                value = tried
            if scale.kind != "choice" and name not in self.varied:
                low, high = value, value
            elif scale.kind != "choice" and optimum.is_varied:
                low, high = scale.interval(*(end.place for end in optimum.ends))
                low, high = min(low, value), max(high, value)
            estimates[name] = Estimate(
                value=value,
                tried=tried,
                low=low,
                high=high,
                on_edge=scale.kind != "choice" and optimum.on_edge,
            )
        return estimates

    def optima(self) -> pd.DataFrame:
        """Return a row for each size and setting."""
        rows = []
        for size, valley in self.valleys.items():
            where = dict(zip(self.runs.sizes, size, strict=True))
            for name, estimate in self.estimates(size).items():
                rows.append(where | {"setting": name, **dict(estimate), "loss": valley.loss})
        return pd.DataFrame(
            rows, columns=[*self.runs.sizes, "setting", *Estimate.model_fields, "loss"]
        )

    def trends(self) -> pd.DataFrame:
        """Return a row for each setting that has a trend, and each free size."""
        rows = [
            (name, size, trend.exponents[axis], *trend.interval(axis), judged.by_size[axis])
            for name, judged in self.judgements.items()
            if (trend := judged.trend)
            for axis, size in enumerate(self.axes.free)
        ]
        return pd.DataFrame(rows, columns=["setting", "size", "exponent", "low", "high", "verdict"])

    def carrying(self, names: list[str]) -> tuple[Valley, Valley, Cost] | None:
        """Return the smallest and the largest size that varied these, and the cost between them."""
        valleys = [v for v in self.valleys.values() if all(v.optima[n].is_varied for n in names)]
        if len(valleys) < 2:
            return None
        small, large = valleys[0], valleys[-1]
        return small, large, cost_of(large, {name: small.optima[name].place for name in names})


def analyse(runs: Runs) -> Analysis:
    return Analysis(runs, find_valleys(runs))
