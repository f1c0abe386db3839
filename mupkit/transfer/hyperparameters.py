"""The settings that a transfer carries, under one name each."""

import math
from typing import Any

from mupkit.errors import MupkitError
from mupkit.proxy.config import CONSTANTS as CONFIG_CONSTANTS
from mupkit.proxy.config import RunConfig
from mupkit.tuning.batch_rules import Exponents, Values
from mupkit.tuning.tuned import Tuned

CONSTANTS = [name for name, _ in CONFIG_CONSTANTS.values()]
DEFAULTS: dict[str, Values] = {
    "adamw": {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8},
    "sgd": {"momentum": 0.0},
    "muon": {"momentum": 0.95, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8},
}
"""By optimizer, its own settings, with the defaults of torch, apex and DeepSpeed."""
_SPELLINGS = {"learning_rate": ("lr", 1)} | CONFIG_CONSTANTS
"""Other names, and the power of their values that the setting is."""
_FRACTIONS = ("beta1", "beta2", "momentum")


def names_for(optimizer: str) -> list[str]:
    """Return the names of the settings that are carried for an optimizer."""
    return ["lr", "weight_decay", *DEFAULTS[optimizer], *CONSTANTS]


def is_valid(name: str, value: Any) -> bool:
    """Return whether a run can use this value of a setting."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if name in _FRACTIONS:
        return 0 <= value < 1
    if name == "weight_decay":
        return 0 <= value < math.inf
    return 0 < value < math.inf


def stated_in(config: RunConfig) -> Values:
    """Return the settings that a config gives, with NeoX's default decay."""
    params = config.optimizer.params
    beta1, beta2 = params.betas or (None, None)
    values = {
        "lr": params.lr,
        "weight_decay": config.weight_decay if params.weight_decay is None else params.weight_decay,
        "beta1": beta1,
        "beta2": beta2,
        "eps": params.eps,
        "momentum": params.momentum,
    }
    for key, (name, power) in _SPELLINGS.items():
        if key in config.model_fields_set:
            values[name] = getattr(config, key) ** power
    return {name: value for name, value in values.items() if value is not None}


def tuned_values(tuned: Tuned, optimizer: str) -> Values:
    """Return the sweep's settings. Raise on one that would otherwise be dropped."""
    known = names_for(optimizer)
    given = []
    for key, value in tuned.settings.items():
        if key == "betas" and isinstance(value, list | tuple) and len(value) == 2:
            given += [("beta1", value[0]), ("beta2", value[1])]
        else:
            given.append((key, value))
    values: Values = {}
    for key, value in given:
        name, power = _SPELLINGS.get(key, (key, 1))
        if name not in known:
            raise MupkitError(
                f"The sweep tuned {key!r}, which transfer cannot apply. With {optimizer} it knows "
                f"{', '.join(known)}. Sweep under those names, or hold that setting fixed."
            )
        if not is_valid(name, value):
            raise MupkitError(f"The sweep's {key} is {value!r}, which no run can use.")
        if name in values:
            raise MupkitError(f"The sweep sets {name} twice, the second time as {key}.")
        values[name] = float(value) ** power
    return values


def tuned_exponents(tuned: Tuned) -> Exponents:
    """Return the sweep's exponents in batch and length, under the settings' own names."""
    exponents = {}
    for key, by_ratio in tuned.exponents.items():
        name, power = _SPELLINGS.get(key, (key, 1))
        exponents[name] = {
            ratio: exponent.model_copy(update={"value": power * exponent.value})
            for ratio, exponent in by_ratio.items()
        }
    return exponents


def muon_options(config: RunConfig, values: Values) -> dict[str, Any]:
    """Return what else the trials' Muon had, as keywords of `param_groups` with settings of 1.

    AdamW's own lr and decay become factors, so that a trainer may write one value into all groups.
    """
    params = config.optimizer.params
    adamw = {}
    if params.adam_lr:
        adamw["lr"] = params.adam_lr / config.lr
    if params.adam_weight_decay is not None:
        if params.adam_weight_decay and not values["weight_decay"]:
            raise MupkitError("adam_weight_decay cannot be carried while weight_decay is 0.")
        adamw["weight_decay"] = params.adam_weight_decay / (values["weight_decay"] or 1.0)
    return {"adjust_lr_fn": params.adjust_lr_fn, "adamw": adamw}


def optimizer_options(values: Values) -> dict[str, Any]:
    """Return the settings as keywords of torch's optimizers."""
    keys = ("lr", "weight_decay", "eps", "momentum")
    options: dict[str, Any] = {key: values[key] for key in keys if key in values}
    if "beta1" in values:
        options["betas"] = (values["beta1"], values["beta2"])
    return options
