"""Bring what earlier releases stored up to date. No other module knows of an earlier format.

This is imported with the package, so it loads nothing heavy. Like a pickle, it names classes in
text, and looks them up when they are needed.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

# Pickled models and optimizers


class _Retired:
    """Takes the place of a watcher whose work is now the guard's."""

    def __init__(self, *args: Any) -> None:
        pass

    def __call__(self, *args: Any) -> None:
        pass


class _NumParameters:
    """Takes the place of a stand-in for that method of a Hugging Face model."""

    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.model).num_parameters(self.model, *args, **kwargs)


def _retired_hook(*args: Any) -> None:
    pass


def _rebuild_optimizer(kind: Any, state: dict[str, Any], *arguments: Any) -> Any:
    """Rebuild an optimizer whose groups hold decay and eps with their factors in.

    The factor is taken out of the decay, which a scheduler may write. That of eps can stay.
    """
    for group in state["param_groups"]:
        if "width_mult" not in group:
            continue
        group["mup"] = {"factors": {}}
        for settings in group.get("frozen", ()):
            decay = group.get("weight_decay", 0.0) * settings.pop("decay_ratio", 1.0)
            settings.setdefault("weight_decay", decay)
            settings["mup"] = {}
        group["mup"] |= {key: group.pop(key) for key in ("frozen", "trainable") if key in group}
        if factor := group.pop("decay_mult", None):
            group["mup"]["factors"]["weight_decay"] = factor
            group |= {key: group[key] / factor for key in ("weight_decay", "wd_mult")}
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(state)
    step = pkgutil.resolve_name("mupkit.scaling.optim.optimizers:PlannedStep")(*arguments)
    step.reset(optimizer)
    step.skip_written("base_lr")  # a scheduler may have written each lr
    return step.attach(optimizer)


PICKLED_NAMES = {
    "adapters.hf_saving": {"_SavePretrained": "scaling.model.save_pretrained:SavePretrained"},
    "scaling.export": {"_Passes": "scaling.model.export:_Passes"},
    "scaling.muon": {
        "BesideAdamW": "scaling.optim.muon:BesideAdamW",
        "MuonWithAdamW": "scaling.optim.muon:MuonWithAdamW",
    },
    "scaling.optimizers": {
        "_Source": "scaling.optim.optimizers:_Source",
        "_rebuild": "util.migrations:_rebuild_optimizer",
    },
    "scaling.patch": {
        "_BeginScores": "scaling.plan.hooks:_BeginScores",
        "_EndScores": "scaling.plan.hooks:_EndScores",
        "_RevealParameters": "scaling.plan.hooks:_RevealParameters",
        "_ScaleInput": "scaling.plan.hooks:_ScaleInput",
        "_ScaleOutput": "scaling.plan.hooks:_ScaleOutput",
        "_ShadowParameters": "scaling.plan.hooks:_ShadowParameters",
        "_mark_initialized": "util.migrations:_retired_hook",
    },
    "scaling.rules": {"Factors": "scaling.plan.rules:Factors"},
    "scaling.saving": {"SavePretrained": "scaling.model.save_pretrained:SavePretrained"},
    "scaling.skips": {"Watch": "util.migrations:_Retired", "Witness": "util.migrations:_Retired"},
    "scaling.stamps": {
        "_on_load": "scaling.model.stamps:_on_load",
        "_on_save": "scaling.model.stamps:_on_save",
    },
    "scaling.stock_trainer": {"_NumParameters": "util.migrations:_NumParameters"},
    "scaling.upkeep": {
        "_Repair": "scaling.model.hook_repair:Repair",
        "_Upkeep": "util.migrations:_Retired",
        "_after_forward": "util.migrations:_retired_hook",
        "_before_forward": "util.migrations:_retired_hook",
    },
}
"""By module that is gone, and by the name that a pickle looks for there: where that is now."""


def _find_pickled(module: str, name: str) -> Any:
    if name not in PICKLED_NAMES[module]:
        raise AttributeError(f"module 'mupkit.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"mupkit.{PICKLED_NAMES[module][name]}")


def register_pickled_modules() -> None:
    """Let a pickle import the modules that are gone."""
    for name in PICKLED_NAMES:
        module = ModuleType(f"mupkit.{name}")
        vars(module)["__getattr__"] = partial(_find_pickled, name)
        sys.modules[module.__name__] = module
