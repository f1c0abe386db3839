"""Carry a sweep's best settings into a config for the target size."""

import pandas as pd
import yaml

from mupkit.job.recipe import Recipe
from mupkit.neox.config import VERSION as CONFIG_VERSION
from mupkit.neox.config import Config
from mupkit.neox.resize import NeoXBuilder
from mupkit.transfer.sweep import CONSTANTS, Trial


def target_config(config: Config, recipe: Recipe, width: int, depth: int | None) -> bytes:
    """The user's config, with the target's size and the settings that won."""
    values = config.values | {
        "hidden_size": width,
        "num_layers": depth or recipe.subject.depth,
    }
    build = recipe.subject.build
    if isinstance(build, NeoXBuilder):
        values |= build.architecture(width, depth).model_dump(mode="json")
    values |= recipe.settings.model_dump(
        mode="json", include={"optimizer", "min_lr", *CONSTANTS}, exclude_none=True
    )
    values |= {
        "use_mup": True,
        "mup_base_width": recipe.base_width,
        "mup_base_depth": recipe.base_depth,
        "mup_grow": "heads" if getattr(build, "head_size", None) else "head_size",
        "mupkit_version": CONFIG_VERSION,
    }
    return yaml.safe_dump(
        {key: value for key, value in values.items() if value is not None}
    ).encode()


def winner(
    trials: pd.DataFrame, narrow: Trial, grid_rate: float
) -> tuple[float, list[tuple[str, float]]]:
    """The search's best trial, if it beats the grid's best on the same seed."""
    same = (trials["parametrization"] == "mup") & (trials["seed"] == narrow.seed)
    same &= (trials["width"] == narrow.width) & (trials["depth"].fillna(0) == (narrow.depth or 0))
    best = trials.loc[trials[same]["loss"].idxmin()]
    if pd.isna(best["search"]):
        return grid_rate, []
    return float(best["lr"]), [(key, float(best[key])) for key in CONSTANTS]
