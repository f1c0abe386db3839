"""Search all settings together with Optuna, and prune the trials that cannot catch up."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from mupkit.errors import require
from mupkit.tuning.design import Design
from mupkit.tuning.fits import is_continuous
from mupkit.tuning.trials import Settings, TrialResult, rounded

_RANDOM_TRIALS = 8
_FINISHED_BEFORE_PRUNING = 3


def search_ranges(design: Design) -> dict[str, tuple[Any, Any]]:
    """Return the settings that take any number in a range. The others take the grid's values."""
    space = design.grid.space
    ends = {name: (v[0], v[-1]) for name, v in space.items() if is_continuous(v) and len(v) > 1}
    return ends | design.ranges


def propose(design: Design, number: int, results: Sequence[TrialResult]) -> Settings:
    """Return the next trial's settings, from a study that is rebuilt from the results."""
    optuna = require("optuna", "search")
    ranges = search_ranges(design)
    choices = {name: values for name, values in design.grid.space.items() if name not in ranges}
    kinds = optuna.distributions
    space = {name: kinds.FloatDistribution(*ends, log=ends[0] > 0) for name, ends in ranges.items()}
    space |= {name: kinds.CategoricalDistribution(range(len(v))) for name, v in choices.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        sampler = optuna.samplers.TPESampler(seed=number, n_startup_trials=_RANDOM_TRIALS)
        study = optuna.create_study(sampler=sampler)
        # The sampler reads only the order, in which a trial that was pruned later comes earlier.
        for place, result in enumerate(sorted(results, key=lambda r: (r.score, -len(r.reports)))):
            tried: dict[str, Any] = design.defaults | result.settings
            params = {
                name: min(max(tried[name], low), high) for name, (low, high) in ranges.items()
            }
            params |= {name: values.index(tried[name]) for name, values in choices.items()}
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=space, value=place)
            )
        params = study.ask(space).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    numbers = {name: rounded(params[name]) for name in ranges}
    return numbers | {name: values[params[name]] for name, values in choices.items()}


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
