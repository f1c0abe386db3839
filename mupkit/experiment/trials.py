"""One trial of a sweep, and its result."""

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from mupkit import limits
from mupkit.engines.local import Engine
from mupkit.experiment.data import TrainingData
from mupkit.experiment.recipe import Recipe
from mupkit.experiment.train import Trainer
from mupkit.stored import Data, Measured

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


class Grid(Data):
    """Which trials a sweep has."""

    widths: list[int]
    depths: list[int]
    lrs: list[float]
    seeds: int
    search: int

    def require_within_limit(self) -> None:
        """Widths that are not yet chosen count as one."""
        sizes = max(1, len(self.widths)) * max(1, len(self.depths))
        count = 2 * sizes * len(self.lrs) * self.seeds
        limits.at_most(limits.GRID_TRIALS, count, "The number of trials")

    def trials(self) -> list[Trial]:
        """Without those of the search, which depend on the results before them."""
        depths: Sequence[int | None] = self.depths or (None,)
        axes = self.widths, depths, range(self.seeds), ("mup", "sp"), self.lrs
        return [
            Trial(parametrization=name, width=width, depth=depth, lr=lr, seed=seed, search=None)
            for width, depth, seed, name, lr in product(*axes)
        ]

    def search_keys(self) -> list[str]:
        return [f"search-{number}" for number in range(self.search)]

    def all_keys(self) -> list[str]:
        return [trial.key for trial in self.trials()] + self.search_keys()

    def departures(self, stored: "Grid") -> list[str]:
        """How this grid does otherwise than add to a stored one."""
        kept = {
            # A search is run at the narrowest width, and the depth rule starts from the least.
            "widths": {*stored.widths} <= {*self.widths}
            and not (stored.search and self.widths[0] < stored.widths[0]),
            "depths": {*stored.depths} <= {*self.depths} and stored.depths[:1] == self.depths[:1],
            "lrs": {*stored.lrs} <= {*self.lrs},
            "seeds": stored.seeds <= self.seeds,
            "search": stored.search <= self.search,
        }
        changed = (key for key, fits in kept.items() if not fits)
        return [f"{k} was {getattr(stored, k)} and is {getattr(self, k)}" for k in changed]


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
    began, steps, sound = time.perf_counter(), 0, True
    with trainer.started() as session:
        while sound and steps < recipe.config.train_iters:
            sound = math.isfinite(trainer.step(session, steps).loss)
            steps += 1
        sound = sound and trainer.weights_are_finite(session)
        loss = trainer.validate(session) if sound else math.nan
        weights = sum(parameter.numel() for parameter in session.model.parameters())
    return TrialResult(
        **dict(trial),
        loss=loss,
        diverged=not math.isfinite(loss),
        flops=6.0 * weights * data.batches.rows * data.batches.length * steps,
        seconds=round(time.perf_counter() - began, 2),
        rank=rank,
    )
