"""The command's summary: where each size's best lr lies, and what carrying one over costs."""

import math
from typing import Any

import numpy as np
import pandas as pd

from mupkit.tuning import doubts
from mupkit.tuning.fits import Fit
from mupkit.tuning.outcome import carried_losses
from mupkit.tuning.stages import Findings
from mupkit.tuning.trials import TrialResult
from mupkit.util.stored import Data, Measured, Versioned


class Optimum(Data):
    lr: float
    """The best lr on the grid."""
    loss: Measured
    octave: float
    """log2 of the best lr, from a parabola through that point and its neighbours."""
    on_edge: bool
    interval: tuple[float, float] | None = None
    """Around `octave`. Version 1 has none."""


class Outcome(Data):
    """One parametrization's result."""

    optima: dict[int, Optimum]
    drift: Measured
    """Octaves between the highest and the lowest optimum."""
    carried: dict[int, Measured]
    """Each size's loss at the smallest size's best lr on the grid."""
    bigger_is_better: bool
    carried_flops: float
    """Tuning the smallest size, and one run of the largest; per seed."""
    retuned_flops: float
    """Tuning the largest size; per seed."""
    warnings: list[str]


class SweepSummary(Versioned):
    FORMAT = "sweep-summary"
    VERSION = 2

    sp: Outcome
    mup: Outcome


def as_frame(results: list[TrialResult]) -> pd.DataFrame:
    """One row for each result. A trial that diverged or was pruned has an infinite loss."""
    rows = []
    for result in results:
        row = result.model_dump(include={"parametrization", "width", "depth"})
        row |= {"lr": result.settings["lr"], "seed": result.seed, "search": result.search}
        row |= {"loss": result.score}
        row |= result.model_dump(include={"diverged", "flops", "seconds", "rank"})
        row |= result.settings | {"pruned": result.pruned}
        rows.append(row | result.model_dump(include={"batch_size", "steps"}, exclude_none=True))
    frame = pd.DataFrame(rows).astype({"search": "Int64", "depth": "Int64"})
    return frame.sort_values(["parametrization", "width", "depth", "lr", "seed"], ignore_index=True)


def _optimum(fit: Fit, is_only_lr: bool) -> Optimum:
    lr: Any = fit.estimates["lr"]
    return Optimum(
        lr=lr.tried,
        loss=fit.loss,
        octave=math.log2(lr.value),
        on_edge=lr.on_edge or is_only_lr,
        interval=(math.log2(lr.low), math.log2(lr.high)),
    )


def summarize(found: Findings, parametrization: str) -> Outcome:
    grid, fits = found.design.grid, found.fits[parametrization]
    optima = {size: _optimum(fit, len(grid.space["lr"]) == 1) for size, fit in fits.items()}
    small, large = min(fits), max(fits)
    trials = {size: found.on_grid(parametrization, size) for size in fits}
    carried = carried_losses(found, parametrization)
    at_carried_lr = [r for r in trials[large] if r.settings["lr"] == optima[small].lr]

    def flops(results: list[TrialResult]) -> float:
        return sum(result.flops for result in results) / grid.seeds

    return Outcome(
        optima=optima,
        drift=doubts.drift(fits, "lr"),
        carried=carried,
        bigger_is_better=bool((np.diff(np.minimum(list(carried.values()), 1e30)) < 0).all()),
        carried_flops=flops(trials[small]) + flops(at_carried_lr),
        retuned_flops=flops(trials[large]),
        warnings=found.grid_warnings[parametrization],
    )
