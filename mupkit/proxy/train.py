"""A training run. Its batches, dropout and lr are functions of the step, so it can resume."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mupkit.engines import DeepSpeedEngine, world
from mupkit.engines.local import Engine, Session
from mupkit.errors import MupkitError
from mupkit.proxy import unused_settings
from mupkit.proxy.checkpoints import Metrics, RunFolder, default_folder
from mupkit.proxy.config import RunConfig, batch_size
from mupkit.proxy.engine import (
    EngineOptions,
    choose_engine,
    numerics,
    planning_engine,
    replicas,
    stage_count,
)
from mupkit.proxy.export import export_run
from mupkit.proxy.memory import require_memory
from mupkit.proxy.own_code import LR_SCALE
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.run_identity import as_stored, identity_of, layers_checksum, source_checksum
from mupkit.proxy.schedule import LENGTHS, WARMUP_STEPS, continued, learning_rate, warmup_steps
from mupkit.proxy.training_data import TrainingData, load_training_data
from mupkit.trace.state import forked_rng, reseed
from mupkit.util import runs
from mupkit.util.compat import set_optimizer_mode
from mupkit.util.ranks import gather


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
        form = "folded muP" if self.recipe.config.folds else "muP"
        kind = f"{form} from base width {self.recipe.base_width}" if self.mup else "SP"
        kind = "its own muP" if self.recipe.is_in_mup else kind
        return f"{self.recipe.model.name}, width {self.width}, {kind}; {self.engine.describe()}"

    @contextmanager
    def started(self) -> Iterator[Session]:
        with self.engine.planning(), forked_rng(self.seed):
            model = self.recipe.build(self.width, self.depth, mup=self.mup).train()
            session = self.engine.start(model, self.recipe.optimizer, self.recipe.loss)
            with closing(session):
                parts = getattr(session.optimizer, "parts", [session.optimizer])
                swaps = any(hasattr(part, "eval") for part in parts)
                if swaps and isinstance(self.engine, DeepSpeedEngine):
                    raise MupkitError(
                        "A schedule-free optimizer swaps the weights to evaluate, which DeepSpeed "
                        "would not see. Use --engine ddp or fsdp2."
                    )
                yield session

    def step(self, session: Session, step: int) -> Metrics:
        """Take the update that `step` updates precede."""
        lr = learning_rate(self.recipe.config, step)
        for group in session.optimizer.param_groups:
            group["lr"] = lr * group.get(LR_SCALE, 1.0)
        reseed(hash((self.seed, step, self.engine.rank)) % 2**63)
        return Metrics(step=step + 1, lr=lr, loss=session.train(self.data.batches(self.seed, step)))

    def validate(self, session: Session) -> float:
        """Return the mean loss on held-out batches, which are the same for every seed and step."""
        session.model.eval()
        set_optimizer_mode(session.optimizer, training=False)
        count = max(1, self.recipe.config.eval_iters)
        losses = [session.evaluate(self.data.validation(index)) for index in range(count)]
        set_optimizer_mode(session.optimizer, training=True)
        session.model.train()
        return sum(losses) / count

    def weights_are_finite(self, session: Session) -> bool:
        """Return whether they are on every rank. A buffer may hold infinities, as a mask does."""
        # Lists, since under ZeRO 3 and FSDP every rank must read every weight.
        weights = [bool(session.weight(name).isfinite().all()) for name in session.parameters]
        buffers = [not buffer.isnan().any() for buffer in session.model.buffers()]
        return all(self.engine.gather(all(weights + buffers)))


class TrainingResult(NamedTuple):
    step: int
    val_loss: float | None = None
    """None if the run diverged."""
    exported: Sequence[str] = ()


@dataclass(frozen=True)
class Training:
    """A run with checkpoints and an export."""

    trainer: Trainer
    folder: RunFolder
    identity: runs.Identity
    notes: list[str]

    def will_save(self, step: int) -> bool:
        config = self.trainer.recipe.config
        due = step % config.checkpoint_factor == 0 or step == config.train_iters
        return due and self.folder.step < step <= config.train_iters

    def run(self, progress: runs.Progress) -> TrainingResult:
        """Train from the checkpoint on, and export the model unless it diverges."""
        trainer, folder = self.trainer, self.folder
        config = trainer.recipe.config
        total = config.train_iters
        val_loss = None
        with trainer.started() as session:
            folder.resume(session)
            with progress(total, folder.step) as advance:
                for step in range(folder.step + 1, total + 1):
                    metrics = trainer.step(session, step - 1)
                    sound = math.isfinite(metrics.loss) or session.skipped
                    if step % config.eval_interval == 0 or step == total:
                        val_loss = trainer.validate(session)
                        metrics = metrics.model_copy(update={"val_loss": val_loss})
                        sound = sound and (step < total or math.isfinite(val_loss))
                    if trainer.engine.rank == 0:
                        folder.log(metrics)
                    saving = self.will_save(step)
                    if not sound or (saving and not trainer.weights_are_finite(session)):
                        return TrainingResult(step)
                    if saving:
                        folder.save(session, step, self.identity)
                    advance(f"loss {metrics.loss:.3f}")
            if val_loss is None:  # the run had finished before
                val_loss = trainer.validate(session)
                if not (math.isfinite(val_loss) and trainer.weights_are_finite(session)):
                    return TrainingResult(total)
            set_optimizer_mode(session.optimizer, training=False)
            exported = export_run(session, folder.output, trainer.data.batches.data.tokenizer)
        return TrainingResult(total, val_loss, exported)


def _trainer(
    config: RunConfig, width: int | None, mup: bool, options: EngineOptions
) -> tuple[Trainer, list[str]]:
    """Return the trainer that a config asks for, and notes. Raise if it cannot run."""
    if "scheduler" in config.deepspeed_file:
        raise MupkitError("train takes its scheduler from --config, not from DeepSpeed's file.")
    batch = batch_size(config, replicas(config, options))
    data = load_training_data(config, width, batch.rows)
    config, model = data.config, data.model
    width = width or model.width
    if width is None:
        raise MupkitError(f"Give {model.name} a width with --width.")
    stated_base = config.base_width()[0] if mup else None
    base = stated_base or model.default_base_width(width)
    model.require([width])
    recipe = Recipe(model, config, base, config.mup_base_depth if mup else None)
    with planning_engine(config, options).planning():
        if recipe.is_in_mup:
            mup = False
            recipe = replace(recipe, base_depth=None)
        recipe = recipe.with_own_lr()
    data = replace(data, config=recipe.config)
    engine, engine_notes = choose_engine(config, options, batch)
    tokens = batch.rows * data.batches.length
    require_memory(recipe, engine, width, None, tokens, stage_count(config, options))
    trainer = Trainer(recipe, data, engine, width, None, mup, config.seed)
    recipe_notes = recipe.notes([width]) if mup else model.changed_ratios([width])
    tuning_notes = unused_settings.of_tuning(config)
    return trainer, [*data.notes, *recipe_notes, *batch.notes, *tuning_notes, *engine_notes]


@contextmanager
def open_training(
    config: RunConfig, width: int | None, mup: bool, options: EngineOptions, out: str | None
) -> Iterator[Training]:
    """Refuse bad input, and hold the run's folder for the length of the block."""
    trainer, notes = _trainer(config, width, mup, options)
    recipe, engine = trainer.recipe, trainer.engine
    identity = identity_of(trainer.data, recipe.base_width) | {
        "width": trainer.width,
        "depth": recipe.model.depth,
        "mup": mup,
        "engine": engine.describe(),
        "clip": engine.clip,
        "accumulation": engine.accumulation,
        "deepspeed_numerics": numerics(config),
    }
    # A preempted job must resume by itself, but never with weights that are visibly another's.
    if specs := runs.own_functions(identity):
        identity["source_checksum"] = source_checksum(specs)
    if runs.own_model(identity):
        identity["layers_checksum"] = layers_checksum(recipe.model, recipe.base_width)
    path = Path(out) if out else engine.gather(default_folder(identity))[0]
    with runs.holding(path, engine.rank, gather):
        folder = RunFolder(path)
        if folder.checkpoint:
            stored = folder.checkpoint.settings
            runs.refuse_changes(
                path, runs.differences(stored, identity, free=(*LENGTHS, WARMUP_STEPS))
            )
            recipe, identity, kept_notes = as_stored(recipe, identity, stored)
            config, schedule_notes = continued(recipe.config, stored, folder.step)
            notes += runs.unverified(stored, identity) + schedule_notes + kept_notes
            identity |= config.model_dump(include={*LENGTHS})
            if config.lr_decay_style == "wsd":
                identity[WARMUP_STEPS] = warmup_steps(config)
            trainer = replace(trainer, recipe=replace(recipe, config=config))
        elif mup:
            recipe.refuse_clipped_fold()
        training = Training(trainer, folder, identity, notes)
        with world.working_apart():
            if engine.rank == 0:
                folder.prepare(identity, training.will_save)
        yield training
