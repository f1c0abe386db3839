"""Run trials and keep each one's result, so that a killed sweep resumes."""

import hashlib
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from mupkit.engines.local import Engine
from mupkit.experiment.checkpoints import require_same
from mupkit.experiment.data import TrainingData
from mupkit.experiment.recipe import Recipe
from mupkit.experiment.train import Trainer
from mupkit.stored import Data, Measured, Versioned

CONSTANTS = ("mup_init_scale", "mup_embedding_mult", "mup_attn_temp", "mup_output_temp")


class Trial(Data):
    parametrization: str
    width: int
    depth: int | None
    lr: float
    seed: int
    search: int | None
    """The trial's number in a search, which also sets the constants; None on the grid."""
    mup_init_scale: float | None = None
    mup_embedding_mult: float | None = None
    mup_attn_temp: float | None = None
    mup_output_temp: float | None = None

    @property
    def key(self) -> str:
        if self.search is not None:
            return f"search-{self.search}"
        facts = f"{self.parametrization} {self.width} {self.depth} {self.lr!r} {self.seed}"
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    def apply_to(self, recipe: Recipe) -> Recipe:
        """The recipe with this trial's settings. `min_lr` keeps its ratio to the peak."""
        config, constants = recipe.config, self.model_dump(include={*CONSTANTS}, exclude_none=True)
        floor = config.min_lr * self.lr / config.lr
        return replace(recipe, config=config.with_lr(self.lr).updated(min_lr=floor, **constants))


class TrialResult(Trial):
    loss: Measured
    diverged: bool
    flops: float
    seconds: float
    rank: int


def run_trial(
    trial: Trial, recipe: Recipe, data: TrainingData, engine: Engine, rank: int
) -> TrialResult:
    """A trial that diverges is a result too."""
    mup = trial.parametrization == "mup"
    trainer = Trainer(
        trial.apply_to(recipe), data, engine, trial.width, trial.depth, mup, trial.seed
    )
    began, steps = time.perf_counter(), 0
    with trainer.started() as session:
        for steps in range(1, recipe.config.train_iters + 1):
            if not math.isfinite(trainer.step(session, steps - 1).loss):
                break
        loss = trainer.validate(session)
        weights = sum(parameter.numel() for parameter in session.model.parameters())
    return TrialResult(
        **dict(trial),
        loss=loss,
        diverged=not math.isfinite(loss),
        flops=6.0 * weights * data.batches.rows * data.batches.length * steps,
        seconds=round(time.perf_counter() - began, 2),
        rank=rank,
    )


class _SweepFile(Versioned):
    FORMAT = "sweep"

    settings: dict[str, Any]


class SweepFolder:
    """One file a trial, so that ranks never write to the same one."""

    def __init__(self, path: Path, settings: dict[str, Any], *, create: bool) -> None:
        self.path, file = path, path / "sweep.json"
        if file.exists():
            require_same(_SweepFile.load(file).settings, settings, path)
        elif create:
            _SweepFile(settings=settings).save(file)

    def file(self, key: str) -> Path:
        return self.path / "trials" / f"{key}.json"

    def results(self) -> list[TrialResult]:
        return [TrialResult.load(file) for file in (self.path / "trials").glob("[!.]*.json")]

    def frame(self) -> pd.DataFrame:
        """One row for each result. A trial that diverged has an infinite loss."""
        frame = pd.DataFrame([result.to_dict() for result in self.results()])
        frame = frame.astype({"search": "Int64", "depth": "Int64"}).fillna({"loss": math.inf})
        return frame.sort_values(
            ["parametrization", "width", "depth", "lr", "seed"], ignore_index=True
        )
