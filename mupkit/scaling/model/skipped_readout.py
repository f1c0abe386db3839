"""Notice training that uses a readout's weight and goes round its hook, as a fused loss does."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from mupkit.errors import MupkitError
from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.plan import Plan
from mupkit.scaling.plan.hooks import find_module
from mupkit.util import compat, files, sharding_compat

_MOST_ROWS = 0.9
_COMPILED: set[str] = set()
"""The plans whose readout runs in compiled code. Like models share that, and it reports nothing."""


@compat.at_compile_time
def _note_compiled(key: str) -> None:
    _COMPILED.add(key)


class ReadoutWitness:
    """A forward hook beside a readout's multiplier."""

    def __init__(self, plan: Plan) -> None:
        self.key = files.checksum(repr([*plan.tensors, *plan.multipliers]).encode())
        self.has_run = False

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            _note_compiled(self.key)
        elif torch.is_grad_enabled():
            self.has_run = True


def watch_readouts(root: nn.Module) -> list[RemovableHandle]:
    plan = plan_of(root)
    hooked = {m.module for m in plan.in_forward if (m.reason, m.site) == ("readout", "input")}
    modules = (find_module(root, name) for name in hooked)
    return [m.register_forward_hook(ReadoutWitness(plan)) for m in modules if m is not None]


def _is_read(weight: nn.Parameter, *, is_tied: bool) -> bool:
    """Whether a matmul made the weight's gradient. A lookup touches few rows."""
    if (
        weight.ndim < 2
        or weight.grad is None
        or weight.grad.is_sparse
        or sharding_compat.is_sharded(weight)
    ):
        return False
    touched = float(weight.grad.any(-1).float().mean())
    return touched > (_MOST_ROWS if is_tied else 0)


def require_called(root: nn.Module) -> None:
    plan = plan_of(root)
    is_tied = any(tensor.tied_readout for tensor in plan.tensors.values())
    for name in {multiplier.module for multiplier in plan.in_forward}:
        if (module := find_module(root, name)) is None:
            continue
        witnesses = [h for h in compat.forward_hooks(module) if isinstance(h, ReadoutWitness)]
        is_skipped = any(not (w.has_run or w.key in _COMPILED) for w in witnesses)
        if is_skipped and any(_is_read(p, is_tied=is_tied) for p in module.parameters()):
            raise MupkitError(
                f"Training uses the weight of {name} without calling that module, as a fused "
                "kernel does, and so skips its readout multiplier. Fold it, as parametrize does by "
                "default, or pass an example= that takes the same path."
            )
