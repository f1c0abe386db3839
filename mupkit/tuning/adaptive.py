"""Choose a grid's trials from their results, where the user gave ranges in place of lists.

The least size starts coarse, and closes in on its best point. Each larger size starts where those
before it lead. Points or seeds are then added for as long as the verdict is inconclusive.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from mupkit.tuning.curves import Measure
from mupkit.tuning.design import Design
from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.next_runs import NOISY
from mupkit.tuning.grid_runs import fit_trials
from mupkit.tuning.ladder import Ladder
from mupkit.tuning.track import Point, Track, moved
from mupkit.tuning.trials import Trial, TrialResult, Value
from mupkit.util import limits

_SPACINGS = 0.5, 0.25
"""In rungs, how close together the values may come."""
Wanted = list[tuple[Track, Point]]


class _Explorer:
    """Keeps a track for each size and choice, and spends the budget on them."""

    def __init__(self, design: Design, measure: Measure) -> None:
        self._design, self._grid, self._measure = design, design.grid, measure
        self._ladders: dict[str, Ladder] = design.grid.ladders
        self._left = design.grid.trial_budget
        self._by_size = [
            [Track(size, *kind) for kind in product(self._grid.parametrizations, self._grid.points)]
            for size in self._grid.sizes
        ]
        self._tracks = [track for row in self._by_size for track in row]
        self._asked: set[str] = set()
        self.results: list[TrialResult] = []
        self.is_cut_short = False

    def _trials(self, track: Track, point: Point) -> list[Trial]:
        """Return a new point's trials, or the next seed of one that has been tried."""
        if not all(map(Ladder.reaches, self._ladders.values(), point)):
            return []
        values = map(Ladder.value, self._ladders.values(), point)
        settings = track.listed | dict(zip(self._ladders, values, strict=True))
        done = track.seeds.get(point, 0)
        trials = [
            Trial(
                **dict(track.size),
                seed=seed,
                parametrization=track.parametrization,
                settings=settings,
            )
            for seed in range(done, min(limits.SEEDS, max(done + 1, self._grid.seeds)))
        ]
        # Rungs below 0 may all stand for the value 0.
        return [trial for trial in trials if trial.key not in self._asked]

    def _run(self, wanted: Iterable[tuple[Track, Point]], reserve: int = 0) -> bool:
        """Train as many of these points as the budget allows. Return whether there were any."""
        places: dict[str, tuple[Track, Point]] = {}
        batch: list[Trial] = []
        for track, point in dict.fromkeys(wanted):
            trials = self._trials(track, point)
            if len(trials) > self._left - reserve:
                self.is_cut_short |= bool(trials)
            elif trials:
                self._left -= len(trials)
                track.seeds[point] = trials[-1].seed + 1
                track.results.setdefault(point, [])
                places |= {trial.key: (track, point) for trial in trials}
                self._asked.update(trial.key for trial in trials)
                batch += trials
        for result in self._measure(batch) if batch else ():
            track, point = places[result.key]
            track.results[point].append(result)
            self.results.append(result)
        return bool(batch)

    def _tried_space(self, results: Sequence[TrialResult]) -> dict[str, list[Value]]:
        ranged: dict[str, Any] = {n: {r.settings[n] for r in results} for n in self._ladders}
        return {name: sorted(values) for name, values in ranged.items()}

    def _optimum(self, track: Track) -> np.ndarray | None:
        """Return the rungs of a track's fitted optimum. None if nothing trained."""
        results = [result for at_point in track.results.values() for result in at_point]
        if not any(math.isfinite(result.score) for result in results):
            return None
        fit = fit_trials(results, self._grid.axis, self._tried_space(results))
        if not fit.valleys:
            return None
        found = fit.estimates(next(iter(fit.valleys)))
        return np.array([ladder.rung(found[name].value) for name, ladder in self._ladders.items()])

    def _first_points(self, track: Track, earlier: Sequence[Track]) -> list[Point]:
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
        ahead = math.log2(getattr(track.size, self._grid.axis)) - last
        ends = np.array([ladder.steps for ladder in self._ladders.values()])
        expected = np.clip(known[last] + slope * ahead, -ends, 2 * ends)
        centre = tuple(np.round(expected).tolist())
        sides = np.where(expected > centre, 1, -1).tolist()
        return [centre, *(moved(centre, i, centre[i] + side) for i, side in enumerate(sides))]

    def find_optima(self) -> None:
        for index, row in enumerate(self._by_size):
            reserve = self._grid.trials_to_start * (len(self._by_size) - index - 1)
            starts = [
                (track, point)
                for kind, track in enumerate(row)
                for point in self._first_points(track, [r[kind] for r in self._by_size[:index]])
            ]
            self._run(starts, reserve)
            while self._run(((t, point) for t in row for point in t.closer(1.0)), reserve):
                pass

    def _fit(self) -> Analysis:
        results = [result for result in self.results if result.parametrization == "mup"]
        return fit_trials(results, self._grid.axis, self._grid.space | self._tried_space(results))

    def _remedies(self, fit: Analysis) -> Iterator[Wanted]:
        """Yield what may settle an inconclusive verdict, the likeliest first."""
        by_size = defaultdict(list)
        for track in self._tracks:
            if track.parametrization == "mup" and track.best is not None:
                by_size[(getattr(track.size, self._grid.axis),)].append(track)
        # The fit holds a listed setting at its best value, so only that track counts.
        leading = {
            size: min(tracks, key=lambda t: min(r.score for r in t.results[t.best or ()]))
            for size, tracks in by_size.items()
            if size in fit.valleys
        }
        yield [(track, point) for track in leading.values() for point in track.closer(1.0)]

        open_ends, noise_shares = [], []
        for (size, track), (axis, name) in product(leading.items(), enumerate(self._ladders)):
            optimum, direction = fit.valleys[size].optima[name], self._ladders[name].step
            noise_shares.append(0.0 if optimum.is_walled else optimum.noise_share)
            for side, end in zip((-1, 1), optimum.ends, strict=True):
                if end.is_open:
                    points = track.wider(axis, side if direction > 0 else -side)
                    open_ends += [(track, point) for point in points]
        yield open_ends

        # The least and the largest size say the most of an exponent.
        outer = [leading[min(leading)], leading[max(leading)]]
        is_repeated = any(count > 1 for track in outer for count in track.seeds.values())
        has_seeds = self._design.takes_seed and not (is_repeated and fit.is_unrepeated)
        seeds = [(track, point) for track in outer for point in track.floor() if has_seeds]
        if np.mean(noise_shares) > NOISY:
            yield seeds
        for spacing in _SPACINGS:
            yield [(track, point) for track in outer for point in track.closer(spacing)]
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
        grid = self._grid.model_copy(update={"space": space, "spans": {}})
        return replace(self._design, grid=grid)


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
