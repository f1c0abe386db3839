"""The user's own functions, named as `module:function`: import them, and run their optimizer."""

import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mupkit.check.arguments import one_optimizer
from mupkit.check.observe.groups import number
from mupkit.check.observe.schedule_audit import MakeScheduler
from mupkit.engines.batches import Loss
from mupkit.engines.local import MakeOptimizer
from mupkit.errors import MupkitError, describe

LR_SCALE = "lr_scale"
"""A group's key for its learning rate over the schedule's, where those differ."""


@dataclass(frozen=True)
class OwnCode:
    """The parts of the set-up that the user supplies."""

    as_is: bool = False
    """The model is not to be patched."""
    optimizer: MakeOptimizer | None = None
    scheduler: MakeScheduler | None = None
    loss: Loss | None = None
    batches: Callable[[], Iterable[Any]] | None = None


def import_source(spec: str) -> ModuleType:
    """Import the module of `package.module:name` or `path/to/file.py:name`."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise MupkitError(f"Expected module:function, not {spec!r}.")
    file = Path(source).resolve() if source.endswith(".py") else None
    folder = str(file.parent if file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(file.stem if file else source)
    except Exception as error:
        raise MupkitError(f"Cannot import {spec}: {describe(error)}") from error
    if file and Path(vars(module).get("__file__") or "").resolve() != file:
        raise MupkitError(f"Cannot import {spec}: {module} has the same name. Rename the file.")
    return module


def import_function(spec: str) -> Any:
    function = getattr(import_source(spec), spec.rpartition(":")[2], None)
    if not callable(function):
        raise MupkitError(f"Cannot import {spec}: its module has no such function.")
    return function


def largest_lr(spec: str, model: nn.Module) -> float:
    groups = one_optimizer(import_function(spec))(model).param_groups
    lr = max(number(group.get("lr")) for group in groups)
    if not lr > 0:
        raise MupkitError(f"{spec} gives no group a learning rate.")
    return lr


def scheduled(spec: str, model: nn.Module, own_lr: float, lr: float) -> Optimizer:
    """Return the user's optimizer with `lr` in place of `own_lr`. Its groups keep their ratios."""
    optimizer = one_optimizer(import_function(spec))(model)
    for group in optimizer.param_groups:
        group[LR_SCALE] = float(group["lr"]) / own_lr
        group["lr"] = lr * group[LR_SCALE]
    return optimizer
