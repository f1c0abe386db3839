"""Search the learning rate, the init scale and the multipliers together, with Optuna."""

from collections.abc import Sequence

from mupkit.errors import require
from mupkit.experiment.trials import CONSTANTS, Trial, TrialResult

_REACH = 8.0  # each constant is searched from 1/8 to 8


def propose(narrow: Trial, number: int, results: list[TrialResult], lrs: Sequence[float]) -> Trial:
    """The next trial. The study is rebuilt from the results, so it needs no storage of its own."""
    optuna = require("optuna", "search")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    ranges = {"lr": (min(lrs), max(lrs))} | dict.fromkeys(CONSTANTS, (1 / _REACH, _REACH))
    space = {k: optuna.distributions.FloatDistribution(*r, log=True) for k, r in ranges.items()}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=number))
    searched = {result.search: result for result in results if result.search is not None}
    for _, result in sorted(searched.items()):
        params, loss = result.model_dump(include={*space}), 1e9 if result.diverged else result.loss
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=loss))
    return narrow.model_copy(update=study.ask(space).params | {"search": number})
