"""Warn when Hugging Face's `Trainer` steps a patched model with an optimizer of its own."""

import sys
import traceback
import warnings
import weakref
from typing import Any

from torch import nn

from mupkit.errors import MupkitWarning
from mupkit.scaling.plan import Plan
from mupkit.scaling.weak import HoldsModel

_EXAMINED: "weakref.WeakSet[Any]" = weakref.WeakSet()


def warn_if_in_stock_trainer() -> None:
    """`Trainer` tells a model nothing, so look for one among the callers."""
    if (home := sys.modules.get("transformers.trainer")) is None:
        return
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(home))
    callers = (frame.f_locals.get("self") for frame in frames)
    trainer = next((caller for caller in callers if isinstance(caller, home.Trainer)), None)
    if trainer is None or trainer in _EXAMINED or not getattr(trainer, "is_in_train", False):
        return
    if groups := getattr(trainer.optimizer, "param_groups", None):
        _EXAMINED.add(trainer)
        if not all("width_mult" in group for group in groups):
            message = (
                "Trainer's optimizer has one learning rate for every tensor, so this run is not "
                "in muP. Use mupkit.adapters.hf_trainer.MupTrainer."
            )
            warnings.warn(message, MupkitWarning, stacklevel=2)


class _NumParameters(HoldsModel):
    """Stands in for a method that `Trainer` calls at each step, where there is no hook to use."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        warn_if_in_stock_trainer()
        return type(self.model).num_parameters(self.model, *args, **kwargs)


def guard_against_stock_trainer(model: nn.Module, plan: Plan) -> None:
    scaled = any(plan.factor(name, "adam") != 1 for name in plan.tensors)
    if scaled and hasattr(type(model), "num_parameters"):
        vars(model)["num_parameters"] = _NumParameters(model)
