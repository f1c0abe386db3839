"""Write target.yml, which carries a sweep's best settings to `mupkit train`."""

import re
from typing import Any

import yaml

from mupkit.neox.keys import REFUSED
from mupkit.neox.settings import Architecture
from mupkit.proxy.config import VERSION, RunConfig, TunedAt
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.trial_settings import CONSTANTS


class _Dumper(yaml.SafeDumper):
    """Quotes text that `read_mapping` could take for a number, a null or a comment."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"(?!none$)[a-z_][\w./-]*", data, re.IGNORECASE)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(values: dict[str, Any]) -> bytes:
    return yaml.dump(values, Dumper=_Dumper).encode()


def _is_harmless(key: str, value: Any) -> bool:
    """Whether a setting describes the model, or is a number. Other text may be a secret."""
    return key in Architecture.model_fields or key in REFUSED or isinstance(value, int | float)


def target_config(recipe: Recipe, width: int, depth: int | None) -> bytes:
    """The user's config, with the target's size and the recipe's settings."""
    config = recipe.config
    others = {k: v for k, v in config.neox.values.items() if k not in RunConfig.model_fields}
    values = {key: value for key, value in others.items() if _is_harmless(key, value)}
    stated = config.model_fields_set | {*CONSTANTS}
    values |= config.model_dump(mode="json", include=stated, exclude_none=True)
    values |= recipe.model.config_values(width, depth) | {
        "use_mup": True,
        "mup_fold": config.folds or None,
        "mup_base_width": recipe.base_width,
        "mup_base_depth": recipe.base_depth,
        "mupkit_tuned_at": config.model_dump(include={*TunedAt.model_fields}),
        "mupkit_version": VERSION,
    }
    return to_yaml({k: v for k, v in values.items() if v is not None})
