"""Search the rate, the init scale and the multipliers together, with Optuna."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from mupkit.errors import require
from mupkit.transfer.sweep import CONSTANTS, Trial

_REACH = 8.0  # each constant is searched from 1/8 to 8


def propose(narrow: Trial, number: int, results: pd.DataFrame, rates: Sequence[float]) -> Trial:
    """The next trial. The study is rebuilt from the results, so it needs no storage of its own."""
    optuna = require("optuna", "search")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    ranges = {"lr": (min(rates), max(rates))} | dict.fromkeys(CONSTANTS, (1 / _REACH, _REACH))
    space = {k: optuna.distributions.FloatDistribution(*r, log=True) for k, r in ranges.items()}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=number))
    for row in results[results["search"].notna()].sort_values("search").to_dict("records"):
        loss = row["loss"] if math.isfinite(row["loss"]) else 1e9
        params = {key: row[key] for key in space}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=loss))
    chosen = study.ask(space).params
    constants = tuple((key, chosen[key]) for key in CONSTANTS)
    return replace(narrow, lr=chosen["lr"], constants=constants, search=number)
