"""A trial on mupkit's trainer: its settings, where a search of them starts, and its steps."""

import math
from dataclasses import replace
from typing import Any

from mupkit.engines.local import Engine
from mupkit.proxy.config import CONSTANTS, RunConfig
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.train import Trainer
from mupkit.proxy.training_data import TrainingData
from mupkit.scaling.model.patch import plan_of
from mupkit.trace.state import forked_rng
from mupkit.tuning.source import Measurement, ReportLoss
from mupkit.tuning.trials import Settings, Trial, rounded

# Init std, embedding multiplier and output multiplier, from each model's config.
_PUBLISHED = {"Cerebras-GPT": (0.08, 10.0, 1.0), "BTLM": (0.073, 14.6, 2.22)}
_PUBLISHED_WIDTH = 256
_CONSTANT_REACH = 4.0
_DECAY_REACH = 16.0
_REPORTS = 10


def default_settings(config: RunConfig) -> Settings:
    """Return the config's own values of all that is tuned beside the learning rate."""
    settings = config.model_dump(include={*CONSTANTS})
    if not config.mupkit_optimizer:  # the user's function chooses its own decay
        settings["weight_decay"] = config.optimizer_options["weight_decay"]
    return settings


def with_settings(recipe: Recipe, settings: Settings) -> Recipe:
    """Return the recipe with a trial's settings. `min_lr` keeps its ratio to the peak."""
    config = recipe.config
    changes: dict[str, Any] = dict(settings)
    lr = changes.pop("lr")
    decay = changes.pop("weight_decay", None)
    if decay not in (None, default_settings(config).get("weight_decay")):
        config = config.with_weight_decay(decay)
    floor = config.min_lr * lr / config.lr
    return replace(recipe, config=config.with_lr(lr).updated(min_lr=floor, **changes))


def published_starts(recipe: Recipe) -> list[Settings]:
    """Return the constants that give this model the activations of the published models.

    Those are std * sqrt(width) for a hidden layer, and std * multiplier for the embedding.
    """
    with forked_rng(0):
        model = recipe.build(recipe.base_width, recipe.base_depth, mup=True)
    tensors = plan_of(model).tensors.values()
    hidden, embedding = (
        max((tensor.std for tensor in tensors if tensor.role == role), default=0.0)
        for role in ("hidden", "embedding")
    )
    starts: list[Settings] = []
    for std, embedding_mult, output_mult in _PUBLISHED.values():
        scale = std * math.sqrt(_PUBLISHED_WIDTH / recipe.base_width) / hidden if hidden else 1.0
        start = {"mup_init_scale": scale, "mup_output_temp": 1 / output_mult}
        if embedding:
            start["mup_embedding_mult"] = std * embedding_mult / (embedding * scale)
        starts.append({name: rounded(value) for name, value in start.items()})
    return starts


def ranges_around(config: RunConfig, starts: list[Settings]) -> dict[str, tuple[float, float]]:
    """Return ranges that hold the config's values and the published ones, with room to spare."""
    defaults: dict[str, Any] = default_settings(config)
    ranges = {}
    for name in CONSTANTS:
        values: list[Any] = [point[name] for point in (defaults, *starts) if name in point]
        if name == "mup_embedding_mult":  # a smaller init needs a larger one
            values += [multiplier for _, multiplier, _ in _PUBLISHED.values()]
        ranges[name] = min(values) / _CONSTANT_REACH, max(values) * _CONSTANT_REACH
    if "weight_decay" in defaults and config.optimizer_name != "adam":  # L2 does not transfer
        decay = defaults["weight_decay"] or RunConfig().weight_decay
        ranges["weight_decay"] = decay / _DECAY_REACH, decay * _DECAY_REACH
    return ranges


def as_trained(recipe: Recipe, engine: Engine, trial: Trial) -> Trial:
    """Return the trial, or muP's own for a control at a size where muP changes nothing."""
    if trial.parametrization != "mup":
        with engine.planning():
            if with_settings(recipe, trial.settings).is_plain_at(trial.width, trial.depth):
                return trial.model_copy(update={"parametrization": "mup"})
    return trial


def train_trial(
    recipe: Recipe, data: TrainingData, engine: Engine, trial: Trial, report: ReportLoss
) -> Measurement:
    """Return the validation loss, and `report` the mean training loss of each tenth on the way.

    Validation is the same at any batch size.
    """
    total = trial.steps or recipe.config.train_iters
    recipe = replace(recipe, config=recipe.config.updated(train_iters=total))
    batches = replace(data.batches, rows=trial.batch_size or data.batches.rows)
    trainer = Trainer(
        with_settings(recipe, trial.settings),
        replace(data, batches=batches),
        engine,
        trial.width,
        trial.depth,
        trial.parametrization == "mup",
        trial.seed,
    )
    interval = max(1, total // _REPORTS)
    steps = 0
    going = True
    with trainer.started() as session:
        losses = []
        while going and steps < total:
            losses.append(trainer.step(session, steps).loss)
            steps += 1
            going = math.isfinite(losses[-1]) or session.skipped
            if going and steps % interval == 0 and steps < total:
                going = report(steps, sum(losses[-interval:]) / interval)
        finished = going and trainer.weights_are_finite(session)
        loss = trainer.validate(session) if finished else math.nan
        weights = sum(parameter.numel() for parameter in session.model.parameters())
    return Measurement(loss, flops=6.0 * weights * batches.rows * batches.length * steps)
