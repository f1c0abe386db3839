"""Search all settings together with Optuna, and prune the trials that cannot catch up."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from mupkit.errors import require
from mupkit.tuning.design import Design
from mupkit.tuning.fitting.scales import is_continuous
from mupkit.tuning.trials import Settings, TrialResult, rounded

_RANDOM_TRIALS = 8
_FINISHED_BEFORE_PRUNING = 3
_UNFINISHED = 1e300
_RANGE_MARGIN = 0.03
_CYCLE = 200
"""After each so many trials, the study is thinned to about so many."""
_BEST_KEPT = 40
_LEAST_ROUND = 4
_ROUND_SHARE = 8


def search_ranges(design: Design) -> dict[str, tuple[Any, Any]]:
    """Return the settings that take any number in a range. The others take the grid's values."""
    space = design.grid.space
    ends = {name: (v[0], v[-1]) for name, v in space.items() if is_continuous(v) and len(v) > 1}
    return ends | design.ranges


def _rank(result: TrialResult) -> float:
    """Return a value that orders the trials. One that was pruned later comes earlier."""
    return min(result.score, _UNFINISHED / (1 + len(result.reports)))


class Proposer:
    """Proposes a search's trials from an Optuna study of bounded size, so each costs the same."""

    def __init__(self, design: Design) -> None:
        self._optuna = require("optuna", "search")
        self._defaults, self._ranges = design.defaults, search_ranges(design)
        self._choices = {k: v for k, v in design.grid.space.items() if k not in self._ranges}
        kinds = self._optuna.distributions
        self._space = {
            name: kinds.FloatDistribution(*ends, log=ends[0] > 0)
            for name, ends in self._ranges.items()
        }
        for name, values in self._choices.items():
            self._space[name] = kinds.CategoricalDistribution(range(len(values)))
        self._begin(0, [])

    def _begin(self, cycle: int, earlier: Sequence[TrialResult]) -> None:
        """Start a study from the best of the earlier results, and an even share of the others."""
        verbosity = self._optuna.logging.get_verbosity()
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        self._study = self._optuna.create_study()
        self._optuna.logging.set_verbosity(verbosity)
        self._cycle, self._told = cycle, len(earlier)
        ranked = sorted(earlier, key=_rank)
        best, others = ranked[:_BEST_KEPT], ranked[_BEST_KEPT:]
        for result in best + others[:: max(1, cycle)]:
            self._add(result)

    def _add(self, result: TrialResult) -> None:
        tried: dict[str, Any] = self._defaults | result.settings
        params = {
            name: min(max(tried[name], low), high) for name, (low, high) in self._ranges.items()
        }
        params |= {name: values.index(tried[name]) for name, values in self._choices.items()}
        trial = self._optuna.trial.create_trial(
            params=params, distributions=self._space, value=_rank(result)
        )
        self._study.add_trial(trial)

    def propose(self, number: int, results: Sequence[TrialResult]) -> Settings:
        """Return a trial's settings. They depend only on its number and the results, which grow."""
        cycle = len(results) // _CYCLE
        if cycle != self._cycle:
            self._begin(cycle, results[: cycle * _CYCLE])
        for result in results[self._told :]:
            self._add(result)
        self._told = len(results)
        samplers = self._optuna.samplers
        self._study.sampler = samplers.TPESampler(seed=number, n_startup_trials=_RANDOM_TRIALS)
        trial = self._study.ask(self._space)
        self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)  # which samplers skip
        numbers = {name: rounded(trial.params[name]) for name in self._ranges}
        return numbers | {
            name: values[trial.params[name]] for name, values in self._choices.items()
        }


def rounds(count: int, ranks: int) -> Iterator[range]:
    """Yield the numbers of the trials that are proposed together, and so can run side by side.

    They do not depend on the executor, so neither do a search's results.
    """
    start = 0
    while start < count:
        end = min(count, start + max(_LEAST_ROUND, ranks, start // _ROUND_SHARE))
        yield range(start, end)
        start = end


def rivals_among(results: Sequence[TrialResult]) -> list[TrialResult]:
    """Return those against which a new trial is pruned. Their number is bounded."""
    return [result for result in results[-_CYCLE:] if result.reports]


def _reported_by(result: TrialResult, step: float) -> float:
    earlier = [at for at in result.reports if at <= step]
    return result.reports[max(earlier)] if earlier else math.inf


def is_hopeless(step: int, loss: float, results: Sequence[TrialResult]) -> bool:
    """Return whether a trial is behind the median, and behind where the best was halfway there.

    The median alone would prune high learning rates, which trail until the schedule decays.
    """
    finished = [result for result in results if result.reports and math.isfinite(result.loss)]
    if len(finished) < _FINISHED_BEFORE_PRUNING:
        return False
    best = min(finished, key=lambda result: result.loss)
    median = statistics.median(_reported_by(result, step) for result in finished)
    return loss > max(median, _reported_by(best, step / 2))


def leaders(results: Sequence[TrialResult]) -> list[TrialResult]:
    """Return the best fifth of a search, and at least three, as far as they finished."""
    finished = sorted((r for r in results if math.isfinite(r.loss)), key=lambda r: r.loss)
    return finished[: max(3, len(results) // 5)]


def centre(design: Design, results: Sequence[TrialResult]) -> Settings:
    """Return the mean of the leaders' settings, in which the luck of any one averages out."""
    tried: list[dict[str, Any]] = [design.defaults | r.settings for r in leaders(results)]
    settings = dict(tried[0])
    for name in search_ranges(design):
        values = [point[name] for point in tried]
        mean = statistics.geometric_mean if min(values) > 0 else statistics.mean
        settings[name] = rounded(mean(values))
    return settings


def at_range_ends(design: Design, winner: Settings) -> list[str]:
    """Return a warning for each of the winner's settings that is at an end of its range."""
    warnings = []
    for name, (low, high) in search_ranges(design).items():
        value: Any = winner[name]
        scale: Any = math.log if min(low, value) > 0 else float
        place = (scale(value) - scale(low)) / (scale(high) - scale(low))
        if value != 0 and not _RANGE_MARGIN < place < 1 - _RANGE_MARGIN:
            warnings.append(
                f"the best {name}, {value:.3g}, is at an end of the searched {low:.3g} to "
                f"{high:.3g}; change {design.argument(name)}."
            )
    return warnings
