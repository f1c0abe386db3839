"""Choose a grid's trials from their results, where the user gave ranges in place of lists.

The least size starts coarse, and closes in on its best point. Each larger size starts where those
before it lead. Points or seeds are then added for as long as the verdict is inconclusive.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from mupkit.tuning.curves import Measure
from mupkit.tuning.design import Design
from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.next_runs import NOISY
from mupkit.tuning.grid_runs import fit_trials
from mupkit.tuning.ladder import Ladder
from mupkit.tuning.trials import Settings, Size, Trial, TrialResult, Value
from mupkit.util import limits

Point = tuple[float, ...]
"""A rung of each range's ladder."""
_FINEST = 0.25
"""In rungs, the least distance between two values."""
_FLANK = 2.0
"""How many rungs from the best point a valley's sides are worth more trials."""


def _moved(point: Point, axis: int, rung: float) -> Point:
    return (*point[:axis], rung, *point[axis + 1 :])


@dataclass(eq=False)
class _Valley:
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
        in_line = (point for point in self.results if _moved(point, axis, best[axis]) == best)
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
                yield _moved(best, axis, best[axis] + side * stride)
            elif has_trained and ahead[0] > spacing:
                halfway = math.ceil(ahead[0] / 2 / spacing) * spacing
                yield _moved(best, axis, best[axis] + side * halfway)

    def wider(self, axis: int, side: int) -> Iterator[Point]:
        """Yield the point beyond the last on one side."""
        if best := self.best:
            yield _moved(
                best, axis, best[axis] + side * (max(self.gaps(axis, side), default=0) + 1)
            )

    def floor(self) -> list[Point]:
        """Return the points that place the optimum: the best, and those near it that trained."""
        best = self.best
        return [
            point
            for point, results in self.results.items()
            if best and math.dist(point, best) <= _FLANK
            if any(math.isfinite(result.score) for result in results)
        ]


Wanted = list[tuple[_Valley, Point]]


class _Explorer:
    def __init__(self, design: Design, measure: Measure) -> None:
        self._design, self._grid, self._measure = design, design.grid, measure
        self._ladders: dict[str, Ladder] = design.grid.ladders
        self._left = design.grid.trial_budget
        self._by_size = [
            [
                _Valley(size, *kind)
                for kind in product(self._grid.parametrizations, self._grid.points)
            ]
            for size in self._grid.sizes
        ]
        self._valleys = [valley for row in self._by_size for valley in row]
        self._asked: set[str] = set()
        self.results: list[TrialResult] = []
        self.is_cut_short = False

    def _trials(self, valley: _Valley, point: Point) -> list[Trial]:
        """Return a new point's trials, or the next seed of one that has been tried."""
        if not all(map(Ladder.reaches, self._ladders.values(), point)):
            return []
        values = map(Ladder.value, self._ladders.values(), point)
        settings = valley.listed | dict(zip(self._ladders, values, strict=True))
        done = valley.seeds.get(point, 0)
        trials = [
            Trial(
                **dict(valley.size),
                seed=seed,
                parametrization=valley.parametrization,
                settings=settings,
            )
            for seed in range(done, min(limits.SEEDS, max(done + 1, self._grid.seeds)))
        ]
        # Rungs below 0 may all stand for the value 0.
        return [trial for trial in trials if trial.key not in self._asked]

    def _run(self, wanted: Iterable[tuple[_Valley, Point]], reserve: int = 0) -> bool:
        """Train as many of these points as the budget allows. Return whether there were any."""
        places: dict[str, tuple[_Valley, Point]] = {}
        batch: list[Trial] = []
        for valley, point in dict.fromkeys(wanted):
            trials = self._trials(valley, point)
            if len(trials) > self._left - reserve:
                self.is_cut_short |= bool(trials)
            elif trials:
                self._left -= len(trials)
                valley.seeds[point] = trials[-1].seed + 1
                valley.results.setdefault(point, [])
                places |= {trial.key: (valley, point) for trial in trials}
                self._asked.update(trial.key for trial in trials)
                batch += trials
        for result in self._measure(batch) if batch else ():
            valley, point = places[result.key]
            valley.results[point].append(result)
            self.results.append(result)
        return bool(batch)

    def _tried_space(self, results: Sequence[TrialResult]) -> dict[str, list[Value]]:
        ranged: dict[str, Any] = {n: {r.settings[n] for r in results} for n in self._ladders}
        return {name: sorted(values) for name, values in ranged.items()}

    def _optimum(self, valley: _Valley) -> np.ndarray | None:
        """Return the rungs of a valley's fitted optimum. None if nothing trained."""
        results = [result for at_point in valley.results.values() for result in at_point]
        if not any(math.isfinite(result.score) for result in results):
            return None
        fit = fit_trials(results, self._grid.axis, self._tried_space(results))
        if not fit.valleys:
            return None
        found = fit.estimates(next(iter(fit.valleys)))
        return np.array([ladder.rung(found[name].value) for name, ladder in self._ladders.items()])

    def _first_points(self, valley: _Valley, earlier: Sequence[_Valley]) -> list[Point]:
        """Return the points around where smaller sizes' optima lead, or else the coarse grid."""
        known = {
            math.log2(getattr(other.size, self._grid.axis)): optimum
            for other in earlier
            if (optimum := self._optimum(other)) is not None
        }
        if not known:
            return [*product(*(ladder.coarse for ladder in self._ladders.values()))]
        first, last = min(known), max(known)
        slope = (known[last] - known[first]) / (last - first) if first < last else 0.0
        ahead = math.log2(getattr(valley.size, self._grid.axis)) - last
        ends = np.array([ladder.steps for ladder in self._ladders.values()])
        expected = np.clip(known[last] + slope * ahead, -ends, 2 * ends)
        centre = tuple(np.round(expected).tolist())
        sides = np.where(expected > centre, 1, -1).tolist()
        return [centre, *(_moved(centre, i, centre[i] + side) for i, side in enumerate(sides))]

    def find_optima(self) -> None:
        for index, row in enumerate(self._by_size):
            reserve = self._grid.trials_to_start * (len(self._by_size) - index - 1)
            starts = [
                (valley, point)
                for kind, valley in enumerate(row)
                for point in self._first_points(valley, [r[kind] for r in self._by_size[:index]])
            ]
            self._run(starts, reserve)
            while self._run(((v, point) for v in row for point in v.closer(1.0)), reserve):
                pass

    def _fit(self) -> Analysis:
        results = [result for result in self.results if result.parametrization == "mup"]
        return fit_trials(results, self._grid.axis, self._grid.space | self._tried_space(results))

    def _remedies(self, fit: Analysis) -> Iterator[Wanted]:
        """Yield what may settle an inconclusive verdict, the likeliest first."""
        by_size = defaultdict(list)
        for valley in self._valleys:
            if valley.parametrization == "mup" and valley.best is not None:
                by_size[(getattr(valley.size, self._grid.axis),)].append(valley)
        # The fit holds a listed setting at its best value, so only that valley counts.
        leading = {
            size: min(valleys, key=lambda v: min(r.score for r in v.results[v.best or ()]))
            for size, valleys in by_size.items()
            if size in fit.valleys
        }
        yield [(valley, point) for valley in leading.values() for point in valley.closer(1.0)]

        open_ends, noise_shares = [], []
        for (size, valley), (axis, name) in product(leading.items(), enumerate(self._ladders)):
            optimum, direction = fit.valleys[size].optima[name], self._ladders[name].step
            noise_shares.append(0.0 if optimum.is_walled else optimum.noise_share)
            for side, end in zip((-1, 1), optimum.ends, strict=True):
                if end.is_open:
                    points = valley.wider(axis, side if direction > 0 else -side)
                    open_ends += [(valley, point) for point in points]
        yield open_ends

        # The least and the largest size say the most of an exponent.
        outer = [leading[min(leading)], leading[max(leading)]]
        is_repeated = any(count > 1 for valley in outer for count in valley.seeds.values())
        has_seeds = self._design.takes_seed and not (is_repeated and fit.is_unrepeated)
        seeds = [(valley, point) for valley in outer for point in valley.floor() if has_seeds]
        if np.mean(noise_shares) > NOISY:
            yield seeds
        for spacing in (0.5, _FINEST):
            yield [(valley, point) for valley in outer for point in valley.closer(spacing)]
        yield seeds

    def settle_verdict(self) -> None:
        """Add trials until there is a verdict, or nothing is left to try."""
        while len((fit := self._fit()).valleys) > 1 and not fit.lost_sizes:
            if all(fit.verdicts.get(name) in ("transfers", "drifts") for name in self._ladders):
                self.is_cut_short = False
                return
            if not any(map(self._run, self._remedies(fit))):
                return

    def design_as_tried(self) -> Design:
        space = self._grid.space | self._tried_space(self.results)
        return replace(
            self._design, grid=self._grid.model_copy(update={"space": space, "spans": {}})
        )


def explore(design: Design, measure: Measure) -> tuple[Design, list[TrialResult], list[str]]:
    """Return the design with the values that were tried as its space, the results, and warnings."""
    explorer = _Explorer(design, measure)
    explorer.find_optima()
    explorer.settle_verdict()
    warnings = []
    if explorer.is_cut_short:
        budget = design.grid.trial_budget
        warnings.append(f"the budget of {budget} trials is spent. Resume with a larger one.")
    return explorer.design_as_tried(), explorer.results, warnings
