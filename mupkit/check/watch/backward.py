"""See the backward passes of someone else's loop, at the engine through which all of them go."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mupkit.util import compat

_SCALING_NODES = ("MulBackward", "DivBackward", "ToCopyBackward")


def _constant_factor(loss: Tensor) -> float:
    """Return the last constant above 1 that the loss was multiplied by, whichever scaler did it."""
    node = loss.grad_fn
    while node is not None and node.name().startswith(_SCALING_NODES):
        earlier = [(at, before) for at, (before, _) in enumerate(node.next_functions) if before]
        if len(earlier) != 1:
            break
        position, before = earlier[0]
        if node.name().startswith("Mul"):
            gradients = node(torch.ones_like(loss, dtype=torch.float32))  # type: ignore[operator]
            factor = gradients[position] if isinstance(gradients, tuple) else gradients
            if factor.numel() == 1 and 1 < float(factor) < math.inf:
                return float(factor)
        node = before
    return 1.0


class Loss(NamedTuple):
    """What a backward pass starts from, if that is one number or several."""

    terms: Sequence[Tensor]
    value: float
    """Their sum, without the loss scale."""
    scale: float
    """The factor on every gradient."""

    def reaches(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return those of the tensors to which autograd's graph leads."""
        nodes: set[Any] = set()
        pending = [term.grad_fn for term in self.terms]
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [before for before, _ in node.next_functions]
        leaves = {node.variable for node in nodes if hasattr(node, "variable")}
        return [tensor for tensor in tensors if tensor in leaves or tensor.grad_fn in nodes]


class Backward(NamedTuple):
    """One run of the engine."""

    roots: Sequence[Any]
    gradients: Sequence[Any]
    accumulates: bool
    """False under `torch.autograd.grad`, which returns the gradients."""

    def loss(self) -> Loss | None:
        """Return what it starts from, or None if that is an activation."""
        roots, given = self.roots, [g for g in self.gradients if g is not None]
        if not (roots and all(isinstance(t, Tensor) and t.numel() == 1 for t in (*roots, *given))):
            return None
        factor = _constant_factor(roots[0])
        seed = max(1.0, float(given[0])) if given else 1.0
        return Loss(roots, sum(float(root.detach()) for root in roots) / factor, factor * seed)


def watching_backward(
    around: Callable[[Backward], AbstractContextManager[None]],
) -> AbstractContextManager[None]:
    """Run each backward pass that may train inside the context that `around` returns."""

    def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = compat.backward_arguments(args, kwargs)
        accumulates = bool(given.get("accumulate_grad"))
        # A penalty or a statistic takes gradients too, and keeps the graph for the real pass.
        if (given["keep_graph"] and not accumulates) or compat.in_backward():
            return original(*args, **kwargs)
        with around(Backward(given["tensors"], given["grad_tensors"], accumulates)):
            return original(*args, **kwargs)

    return compat.wrapping_backward(run)
