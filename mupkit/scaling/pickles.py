"""Open the models and optimizers that earlier releases pickled."""

import pkgutil
import sys
from types import ModuleType
from typing import Any


class _Retired:
    """Takes the place of a watcher whose work is now the guard's."""

    def __init__(self, *args: Any) -> None:
        pass

    def __call__(self, *args: Any) -> None:
        pass


class _NumParameters:
    """Stood in for that method of a Hugging Face model."""

    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.model).num_parameters(self.model, *args, **kwargs)


def _nothing(*args: Any) -> None:
    pass


def _rebuild(kind: Any, state: dict[str, Any], *arguments: Any) -> Any:
    """Its groups held decay and eps with their factors in. For eps, that can stay."""
    from mupkit.scaling.optimizers import PlannedStep

    for group in (group for group in state["param_groups"] if "width_mult" in group):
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
    step = PlannedStep(*arguments)
    step.reset(optimizer)
    step.skip_written("base_lr")  # a scheduler may have written each lr
    return step.attach(optimizer)


_HERE = __name__
_MOVED = {
    "mupkit.scaling.optimizers": {"_rebuild": f"{_HERE}:_rebuild"},
    "mupkit.scaling.patch": {"_mark_initialized": f"{_HERE}:_nothing"},
    "mupkit.scaling.skips": {"Watch": f"{_HERE}:_Retired", "Witness": f"{_HERE}:_Retired"},
    "mupkit.scaling.stock_trainer": {"_NumParameters": f"{_HERE}:_NumParameters"},
    "mupkit.scaling.upkeep": {
        "_Repair": "mupkit.scaling.upkeep:Repair",
        "_Upkeep": f"{_HERE}:_Retired",
        "_after_forward": f"{_HERE}:_nothing",
        "_before_forward": f"{_HERE}:_nothing",
    },
}


def former_names(module: str) -> Any:
    """Return a module's `__getattr__`, which finds what a pickle expects there."""

    def find(name: str) -> Any:
        if name not in _MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_MOVED[module][name])

    return find


def restore_modules() -> None:
    """Let a pickle import the modules that are gone."""
    name = "mupkit.scaling.stock_trainer"
    vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = former_names(name)
