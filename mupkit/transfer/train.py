"""A training run. Its batches, dropout and rate are functions of the step, so it can resume."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from mupkit.engines.batches import Loss, default_loss
from mupkit.engines.local import Engine, Session
from mupkit.job.recipe import Recipe
from mupkit.neox.settings import Training
from mupkit.trace.state import forked_rng, reseed

Batches = Callable[..., Any]


def learning_rate(settings: Training, peak: float, step: int) -> float:
    """GPT-NeoX's schedules, for the update that `step` updates precede."""
    total = settings.lr_decay_iters or settings.train_iters
    warmup, floor = round(settings.warmup * total), min(settings.min_lr, peak)
    if step < warmup:
        return peak * (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, total - warmup))
    rates = {
        "constant": peak,
        "linear": peak * (1 - done),
        "cosine": floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2,
        "exponential": peak * 0.5**done,
    }
    return max(rates[settings.lr_decay_style], floor)


@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    recipe: Recipe
    width: int
    depth: int | None
    mup: bool
    seed: int
    batches: Batches
    validation: Batches
    engine: Engine
    loss: Loss = default_loss

    @contextmanager
    def started(self) -> Iterator[Session]:
        with forked_rng(self.seed):
            model = self.recipe.model(self.width, self.depth, mup=self.mup).train()
            with closing(self.engine.start(model, self.recipe.optimizer, self.loss)) as session:
                yield session

    def step(self, session: Session, step: int) -> dict[str, Any]:
        rate = learning_rate(self.recipe.settings, self.recipe.lr, step)
        for group in session.optimizer.param_groups:
            group["lr"] = rate
        reseed(hash((self.seed, step, self.engine.rank)) % 2**63)
        return {"step": step + 1, "lr": rate, "loss": session.train(self.batches(self.seed, step))}

    def validate(self, session: Session) -> float:
        """The same held-out batches for every seed and step."""
        session.model.eval()
        count = max(1, self.recipe.settings.eval_iters)
        losses = [session.evaluate(self.validation(index)) for index in range(count)]
        session.model.train()
        return sum(losses) / count
