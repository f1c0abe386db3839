"""A training run. Its batches, dropout and lr are functions of the step, so it can resume."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from mupkit.engines import world
from mupkit.engines.batches import default_loss
from mupkit.engines.local import Engine, Session
from mupkit.errors import MupkitError
from mupkit.experiment.checkpoints import Metrics, RunFolder, output_folder
from mupkit.experiment.config import RunConfig
from mupkit.experiment.data import TrainingData, load_training_data
from mupkit.experiment.engine import EngineOptions, choose_engine
from mupkit.experiment.export import export_run
from mupkit.experiment.recipe import Recipe
from mupkit.trace.state import forked_rng, reseed

Progress = Callable[[int, int], AbstractContextManager[Callable[[str], None]]]
"""(total, already done) -> a context that yields the function to call after each piece of work."""


def learning_rate(config: RunConfig, step: int) -> float:
    """GPT-NeoX's schedules, for the update that `step` updates precede."""
    total, peak = config.lr_decay_iters or config.train_iters, config.lr
    warmup, floor = round(config.warmup * total), min(config.min_lr, peak)
    if step < warmup:
        return peak * (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, total - warmup))
    by_style = {
        "constant": peak,
        "linear": peak * (1 - done),
        "cosine": floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2,
        "exponential": peak * 0.5**done,
    }
    return max(by_style[config.lr_decay_style], floor)


@dataclass(frozen=True)
class Trainer:
    """The steps of one run."""

    recipe: Recipe
    data: TrainingData
    engine: Engine
    width: int
    depth: int | None
    mup: bool
    seed: int

    def describe(self) -> str:
        kind = f"muP from base width {self.recipe.base_width}" if self.mup else "SP"
        return f"{self.recipe.model.name}, width {self.width}, {kind}; {self.engine.describe()}"

    @contextmanager
    def started(self) -> Iterator[Session]:
        with forked_rng(self.seed):
            model = self.recipe.build(self.width, self.depth, mup=self.mup).train()
            with closing(self.engine.start(model, self.recipe.optimizer, default_loss)) as session:
                yield session

    def step(self, session: Session, step: int) -> Metrics:
        """Take the update that `step` updates precede."""
        lr = learning_rate(self.recipe.config, step)
        for group in session.optimizer.param_groups:
            group["lr"] = lr
        reseed(hash((self.seed, step, self.engine.rank)) % 2**63)
        return Metrics(step=step + 1, lr=lr, loss=session.train(self.data.batches(self.seed, step)))

    def validate(self, session: Session) -> float:
        """The same held-out batches for every seed and step."""
        session.model.eval()
        count = max(1, self.recipe.config.eval_iters)
        losses = [session.evaluate(self.data.validation(index)) for index in range(count)]
        session.model.train()
        return sum(losses) / count


class TrainingResult(NamedTuple):
    step: int
    val_loss: float | None = None
    """None if the run diverged."""
    exported: Sequence[str] = ()


class Training:
    """A run with checkpoints and an export. Making one refuses bad input; `run` does the work."""

    def __init__(
        self,
        config: RunConfig,
        width: int | None,
        mup: bool,
        options: EngineOptions,
        out: str | None,
    ) -> None:
        if "scheduler" in config.deepspeed_file:
            raise MupkitError("train takes its scheduler from --config, not from DeepSpeed's file.")
        data = load_training_data(config, width, world.size())
        config, model, width = data.config, data.model, width or data.model.width
        if width is None:
            raise MupkitError(f"Give {model.name} a width with --width.")
        base = (mup and config.base_width()[0]) or model.default_base_width(width)
        model.require([width])
        recipe = Recipe(model, config, base, config.mup_base_depth if mup else None)
        recipe.require_memory(width, shards=world.size())
        engine, engine_notes = choose_engine(config, options, training=True)
        sizes = {"width": width, "depth": model.depth, "base_width": base}
        identity = data.identity() | sizes | {"mup": mup, "engine": engine.describe()}
        self.folder = RunFolder(output_folder(out, "train", identity), identity)
        self.trainer = Trainer(recipe, data, engine, width, None, mup, config.seed)
        self.notes = [*config.neox.notes, *model.notes, *engine_notes]

    def run(self, progress: Progress) -> TrainingResult:
        trainer, config, val_loss = self.trainer, self.trainer.recipe.config, None
        total = config.train_iters
        with trainer.started() as session:
            first = self.folder.resume(session)
            with progress(total, first) as advance:
                for step in range(first + 1, total + 1):
                    metrics = trainer.step(session, step - 1)
                    if step % config.eval_interval == 0 or step == total:
                        val_loss = trainer.validate(session)
                        metrics = metrics.model_copy(update={"val_loss": val_loss})
                    if trainer.engine.rank == 0:
                        self.folder.log(metrics)
                    if not (math.isfinite(metrics.loss) or session.skipped):
                        return TrainingResult(step)
                    if step % config.checkpoint_factor == 0 or step == total:
                        self.folder.save(session, step)
                    advance(f"loss {metrics.loss:.3f}")
            if val_loss is None:  # the run had finished before
                val_loss = trainer.validate(session)
            exported = export_run(session, self.folder.path)
        trainer.engine.gather(None)
        return TrainingResult(total, val_loss, exported)
