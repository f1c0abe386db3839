"""Raise when training uses a weight and goes round its multiplier, as a fused loss does."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mupkit import compat, files
from mupkit.errors import MupkitError
from mupkit.scaling.patch import find_module
from mupkit.scaling.plan import Multiplier, Plan
from mupkit.trace.tape import tensors_in

_COMPILED: set[tuple[str, str]] = set()
"""By plan and reason, the hooks that run in compiled code, where they cannot report that they ran.

A module's name would not do, since blocks that are compiled one by one share their code.
"""
_MOST_ROWS = 0.9


@compat.at_compile_time
def _note_compiled(key: str, reason: str) -> None:
    _COMPILED.add((key, reason))


def _skipped(multiplier: Multiplier) -> MupkitError:
    return MupkitError(
        f"Training uses the weight of {multiplier.module} without calling that module, as a fused "
        f"kernel does, and so skips its {multiplier.reason} multiplier. Pass fold=True to "
        "parametrize, or an example= that takes the same path."
    )


def _weight(root: nn.Module, multiplier: Multiplier) -> nn.Parameter | None:
    """A weight whose every use should pass the multiplier."""
    module = find_module(root, multiplier.module)
    if module is None or multiplier.attribute:
        return None
    inside = dict(module.named_parameters(multiplier.module))
    folded = [inside[part.parameter] for part in multiplier.folds if part.parameter in inside]
    weights = [p for p in folded or inside.values() if p.requires_grad]
    return max(weights, key=lambda p: len(compat.full_shape(p)), default=None)


def _reads(output: Any, weight: Tensor) -> bool:
    """Whether the graph behind an output uses a weight other than to look rows up."""
    pending = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn]
    visited = set(pending)
    while pending:
        node = pending.pop()
        for before, _ in node.next_functions:
            looks_up = node.name().startswith(("Embedding", "Index"))
            if getattr(before, "variable", None) is weight and not looks_up:
                return True
            if before is not None and before not in visited:
                visited.add(before)
                pending.append(before)
    return False


class Watch:
    """Learns from `Witness` hooks which modules ran, and compares that with the gradients."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.ran: set[str] = set()
        """The modules called in this forward pass."""
        self.reached: set[str] = set()
        """The modules that a backward pass has come through."""
        self.waiting: dict[str, RemovableHandle] = {}
        self._idle: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self.key,)  # a copied weight has no hook to wait for

    @classmethod
    def of(cls, plan: Plan) -> "Watch":
        """Equal plans share a key, so that their models can share compiled code."""
        return cls(files.checksum(repr([*plan.tensors, *plan.multipliers]).encode()))

    def _is_compiled(self, multiplier: Multiplier) -> bool:
        return (self.key, multiplier.reason) in _COMPILED

    def expect_backward(self, root: nn.Module, plan: Plan) -> None:
        """Examine the first gradient of each weight under a multiplier."""
        holders = [id(p) for _, p in root.named_parameters(remove_duplicate=False)]
        self.reached.clear()
        for multiplier in plan.in_forward:
            if (weight := _weight(root, multiplier)) is not None:
                shared = holders.count(id(weight)) > 1
                if handle := self.waiting.pop(multiplier.module, None):
                    handle.remove()
                if multiplier.reason == "readout" or not shared:
                    check = partial(self._on_gradient, multiplier, weight.detach(), shared)
                    self.waiting[multiplier.module] = weight.register_hook(check)

    def _on_gradient(
        self, multiplier: Multiplier, weight: Tensor, tied: bool, gradient: Tensor
    ) -> None:
        if multiplier.module in self.reached or self._is_compiled(multiplier):
            self.waiting.pop(multiplier.module).remove()
            return
        if gradient is None or gradient.is_sparse or not gradient.any():
            return
        # A penalty on the weight itself pulls each entry to zero, and a lookup touches few rows.
        penalty = gradient.shape == weight.shape and bool((gradient.to(weight) * weight >= 0).all())
        lookup = tied and gradient.any(-1).float().mean() < _MOST_ROWS
        if not (penalty or lookup):
            raise _skipped(multiplier)

    def after_forward(self, root: nn.Module, plan: Plan, output: Any) -> None:
        """A readout that was not called must not be in the graph either."""
        ran, self.ran = self.ran, set()
        for multiplier in plan.in_forward:
            name = multiplier.module
            if multiplier.reason == "readout" and name not in ran and name not in self._idle:
                weight = _weight(root, multiplier)
                if not self._is_compiled(multiplier) and any(t.grad_fn for t in tensors_in(output)):
                    if weight is not None and _reads(output, weight):
                        raise _skipped(multiplier)
                    self._idle.add(name)  # a spare head: walking the graph again would be slow


@dataclass(frozen=True)
class Witness:
    """A forward hook beside a multiplier's own."""

    watch: Watch
    name: str
    reasons: tuple[str, ...]

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            for reason in self.reasons:
                _note_compiled(self.watch.key, reason)
            return
        self.watch.ran.add(self.name)
        if self.name in self.watch.waiting:
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    # A view's hook would be lost if the view were then changed in place.
                    compat.base_of(tensor).register_hook(self._on_backward)

    def _on_backward(self, gradient: Tensor) -> None:
        self.watch.reached.add(self.name)
