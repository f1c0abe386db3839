"""Notice training that uses a readout's weight and goes round its hook, as a fused loss does."""

from typing import Any

import torch
from torch import nn

from mupkit import compat
from mupkit.errors import MupkitError
from mupkit.scaling.patch import find_module, plan_of
from mupkit.scaling.pickles import former_names

__getattr__ = former_names(__name__)

_MOST_ROWS = 0.9
_has_compiled = False
"""Compiled code is shared between like modules, so a call in it cannot be told to one of them."""


@compat.at_compile_time
def _note_compiled() -> None:
    global _has_compiled
    _has_compiled = True


class ReadoutWitness:
    """A forward hook beside a readout's multiplier."""

    has_run = False

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            _note_compiled()
        elif torch.is_grad_enabled():
            self.has_run = True


def _is_read(weight: nn.Parameter, *, is_tied: bool) -> bool:
    """Whether a matmul made the weight's gradient. A lookup touches few rows."""
    if weight.ndim < 2 or weight.grad is None or weight.grad.is_sparse or compat.is_sharded(weight):
        return False
    touched = float(weight.grad.any(-1).float().mean())
    return touched > (_MOST_ROWS if is_tied else 0)


def require_called(root: nn.Module) -> None:
    plan = plan_of(root)
    is_tied = any(tensor.tied_readout for tensor in plan.tensors.values())
    for name in {multiplier.module for multiplier in plan.in_forward}:
        if (module := find_module(root, name)) is None or _has_compiled:
            continue
        hooks = compat.forward_hooks(module)
        is_skipped = any(isinstance(hook, ReadoutWitness) and not hook.has_run for hook in hooks)
        if is_skipped and any(_is_read(p, is_tied=is_tied) for p in module.parameters()):
            raise MupkitError(
                f"Training uses the weight of {name} without calling that module, as a fused "
                "kernel does, and so skips its readout multiplier. Fold it, as parametrize does by "
                "default, or pass an example= that takes the same path."
            )
