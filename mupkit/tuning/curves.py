"""Follow one setting from the winner, at several sizes, until each optimum is bracketed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mupkit.tuning.fitting.analysis import Analysis, Estimate
from mupkit.tuning.fitting.valleys import Valley
from mupkit.tuning.grid_runs import fit_trials
from mupkit.tuning.trials import Settings, Size, Trial, TrialResult, rounded

_REACH = 16.0
"""No point is further than this factor from the start."""


class Measure(Protocol):
    def __call__(
        self, trials: Sequence[Trial], rivals: Sequence[TrialResult] = ()
    ) -> list[TrialResult]:
        """Return the trials' results in order, after training those that have none.

        A trial that fails is left out. A search's trial is pruned against the `rivals`.
        """


@dataclass(frozen=True)
class Curve:
    """The loss against one setting, at one size."""

    name: str
    size: Size
    results: list[TrialResult]
    fit: Analysis

    @property
    def valley(self) -> Valley | None:
        """None if every point diverged."""
        return next(iter(self.fit.valleys.values()), None)

    @property
    def optimum(self) -> Estimate | None:
        return self.fit.estimates(self.valley.size)[self.name] if self.valley else None

    @property
    def open_ends(self) -> tuple[bool, bool]:
        """Whether the optimum may lie below the least value, and above the greatest."""
        if self.valley is None:
            return True, True
        low, high = self.valley.clear_sides(self.name)
        return not low, not high

    @property
    def is_bracketed(self) -> bool:
        return not any(self.open_ends)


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
            curve = Curve(name, size, at_size, fit_trials(at_size, "width", {name: values}))
            curves.append(curve)
            below, above = curve.open_ends
            if below:
                powers[size].insert(0, powers[size][0] - 1)
            if above:
                powers[size].append(powers[size][-1] + 1)
        if all(curve.is_bracketed for curve in curves):
            break
    return curves
