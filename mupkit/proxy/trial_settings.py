"""The settings that the command tunes: their ranges, where a search starts, and how they apply."""

import math
from dataclasses import replace
from typing import Any

from mupkit.proxy.config import RunConfig
from mupkit.proxy.recipe import Recipe
from mupkit.scaling.model.patch import plan_of
from mupkit.trace.state import forked_rng
from mupkit.tuning.trials import Settings, rounded

CONSTANTS = ("mup_init_scale", "mup_embedding_mult", "mup_attn_temp", "mup_output_temp")
# Init std, embedding multiplier and output multiplier, from each model's config.
_PUBLISHED = {"Cerebras-GPT": (0.08, 10.0, 1.0), "BTLM": (0.073, 14.6, 2.22)}
_PUBLISHED_WIDTH = 256
_CONSTANT_REACH = 4.0
_DECAY_REACH = 16.0


def default_settings(config: RunConfig) -> Settings:
    """The config's own values of all that is tuned beside the learning rate."""
    settings = config.model_dump(include={*CONSTANTS})
    if not config.mupkit_optimizer:  # the user's function chooses its own decay
        settings["weight_decay"] = config.optimizer_options["weight_decay"]
    return settings


def with_settings(recipe: Recipe, settings: Settings) -> Recipe:
    """`min_lr` keeps its ratio to the peak."""
    config, changes = recipe.config, dict[str, Any](settings)
    lr, decay = changes.pop("lr"), changes.pop("weight_decay", None)
    if decay not in (None, default_settings(config).get("weight_decay")):
        config = config.with_weight_decay(decay)
    floor = config.min_lr * lr / config.lr
    return replace(recipe, config=config.with_lr(lr).updated(min_lr=floor, **changes))


def published_starts(recipe: Recipe) -> list[Settings]:
    """The constants that give this model the activations that the published ones gave theirs.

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
    """Each constant's range holds the config's value and the published ones, with room to spare."""
    defaults, ranges = dict[str, Any](default_settings(config)), {}
    for name in CONSTANTS:
        values: list[Any] = [point[name] for point in (defaults, *starts) if name in point]
        if name == "mup_embedding_mult":  # a smaller init needs a larger one
            values += [multiplier for _, multiplier, _ in _PUBLISHED.values()]
        ranges[name] = min(values) / _CONSTANT_REACH, max(values) * _CONSTANT_REACH
    if "weight_decay" in defaults and config.optimizer_name != "adam":  # L2 does not transfer
        decay = defaults["weight_decay"] or RunConfig().weight_decay
        ranges["weight_decay"] = decay / _DECAY_REACH, decay * _DECAY_REACH
    return ranges
