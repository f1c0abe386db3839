"""The points that a sweep has tried in its ranges, and those that lie next to the best one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from mupkit.tuning.trials import Settings, Size, TrialResult

Point = tuple[float, ...]
"""A rung of each range's ladder."""
_FLANK = 2.0
"""How many rungs from the best point a valley's sides are worth more trials."""


def moved(point: Point, axis: int, rung: float) -> Point:
    return (*point[:axis], rung, *point[axis + 1 :])


@dataclass(eq=False)
class Track:
    """The points of one size, under one parametrization and one choice of the listed settings."""

    size: Size
    parametrization: str
    listed: Settings
    results: dict[Point, list[TrialResult]] = field(default_factory=dict)
    """A point whose trials all failed has none."""
    seeds: dict[Point, int] = field(default_factory=dict)
    """How many were asked for."""

    @property
    def best(self) -> Point | None:
        """The point with the least loss. If all diverged, the one with the least values."""
        tried = [point for point, results in self.results.items() if results]
        scores = {p: float(np.median([r.score for r in self.results[p]])) for p in tried}
        return min(sorted(scores), key=scores.__getitem__, default=None)

    def gaps(self, axis: int, side: int) -> list[float]:
        """Return how far to one side the points in line with the best lie, the nearest first."""
        best = self.best
        assert best is not None
        in_line = (point for point in self.results if moved(point, axis, best[axis]) == best)
        return sorted(gap for point in in_line if (gap := side * (point[axis] - best[axis])) > 0)

    def closer(self, spacing: float) -> Iterator[Point]:
        """Yield what the best point lacks of a neighbour within `spacing`, on each side."""
        best = self.best
        if best is None:
            return
        has_trained = any(math.isfinite(result.score) for result in self.results[best])
        for axis, side in product(range(len(best)), (-1, 1)):
            ahead, behind = self.gaps(axis, side), self.gaps(axis, -side)
            if not ahead:
                stride = max(1.0, behind[0] if behind else 1.0) if has_trained else _FLANK
                yield moved(best, axis, best[axis] + side * stride)
            elif has_trained and ahead[0] > spacing:
                halfway = math.ceil(ahead[0] / 2 / spacing) * spacing
                yield moved(best, axis, best[axis] + side * halfway)

    def wider(self, axis: int, side: int) -> Iterator[Point]:
        """Yield the point beyond the last on one side."""
        if best := self.best:
            furthest = max(self.gaps(axis, side), default=0)
            yield moved(best, axis, best[axis] + side * (furthest + 1))

    def floor(self) -> list[Point]:
        """Return the points that place the optimum: the best, and those near it that trained."""
        best = self.best
        return [
            point
            for point, results in self.results.items()
            if best and math.dist(point, best) <= _FLANK
            if any(math.isfinite(result.score) for result in results)
        ]
