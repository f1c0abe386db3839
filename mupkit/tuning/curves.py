"""Follow one setting from the winner, at several sizes, until each optimum is bracketed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mupkit.tuning.fits import Estimate, Fit, fit_grid, loss_table
from mupkit.tuning.trials import Settings, Size, Trial, TrialResult, rounded

Measure = Callable[[Sequence[Trial]], list[TrialResult]]
"""Returns the trials' results in order, after training those that have none."""
_CLEAR_RISE = 6.0
"""In standard errors. A flat curve's best point is the luckiest, and few seeds gauge the noise."""
_REACH = 16.0
"""No point is further than this factor from the start."""


@dataclass(frozen=True)
class Curve:
    """The loss against one setting, at one size."""

    name: str
    size: Size
    results: list[TrialResult]
    fit: Fit

    @property
    def optimum(self) -> Estimate:
        return self.fit.estimates[self.name]

    @property
    def values(self) -> list[Any]:
        tried: set[Any] = {result.settings[self.name] for result in self.results}
        return sorted(tried)

    @property
    def open_ends(self) -> tuple[bool, bool]:
        """Whether the optimum may lie below the least value, and above the greatest."""
        means = loss_table(self.results, {self.name: self.values}).mean(-1)
        level = self.fit.loss + _CLEAR_RISE * self.fit.noise
        return bool(means[0] <= level), bool(means[-1] <= level)

    @property
    def is_bracketed(self) -> bool:
        return math.isfinite(self.fit.loss) and not any(self.open_ends)


def follow(
    name: str, factor: float, starts: dict[Size, Settings], seeds: range, measure: Measure
) -> list[Curve]:
    """Return a curve for each size, with points `factor` apart from its start.

    All sizes go in step, so that ranks can share the trials.
    """
    powers = {size: [-1, 0, 1] for size in starts}

    def values_at(size: Size) -> list[float]:
        start: Any = starts[size][name]
        return [rounded(start * factor**power) if power else start for power in powers[size]]

    for _ in range(round(math.log(_REACH, factor))):
        results = measure(
            [
                Trial(**dict(size), seed=seed, settings=settings | {name: value})
                for size, settings in starts.items()
                for value in values_at(size)
                for seed in seeds
            ]
        )
        curves = []
        for size in starts:
            values, at_size = values_at(size), [r for r in results if r.size == size]
            curve = Curve(name, size, at_size, fit_grid(at_size, {name: values}))
            curves.append(curve)
            below, above = curve.open_ends
            if below:
                powers[size].insert(0, powers[size][0] - 1)
            if above:
                powers[size].append(powers[size][-1] + 1)
        if all(curve.is_bracketed for curve in curves):
            break
    return curves
