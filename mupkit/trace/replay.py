"""Rerun a stretch of a tape on a known input, to measure what that stretch does."""

from typing import Any

import torch
from torch import Tensor

from mupkit.trace.flow import upstream
from mupkit.trace.graph import Op, Value
from mupkit.trace.tensor_utils import rms, tensors_in
from mupkit.util.compat import base_of, is_in_place


def _stand_in_for_destination(op: Op, shadows: dict[int, Tensor]) -> None:
    """Send a write to a copy: the original may be the model's own cache."""
    target = op.args[0]
    base = base_of(target)
    if id(base) not in shadows:
        shadows[id(base)] = torch.zeros_like(base)
    if target is not base:
        layout = target.shape, target.stride(), target.storage_offset()
        shadows[id(target)] = shadows[id(base)].as_strided(*layout)


def replay(start: Value, end: Value, signal: Tensor) -> Tensor:
    """Return what `end` would be if `start` were `signal` and no bias were added on the way."""
    shadows = {id(start.tensor): signal.clone()}
    since = start.producer.index + 1 if start.producer else 0
    for op in sorted(upstream(end, since), key=lambda op: op.index):
        if not any(id(tensor) in shadows for tensor in tensors_in(op.args)):
            continue
        if is_in_place(op.function) and id(op.args[0]) not in shadows:
            _stand_in_for_destination(op, shadows)
        biases = {id(value.tensor) for value in op.inputs if value.weight and op.name == "add"}

        def substitute(item: Any, biases: set[int] = biases) -> Any:
            if isinstance(item, list):
                return [substitute(inner) for inner in item]
            if not isinstance(item, Tensor):
                return item
            if id(item) in shadows:
                return shadows[id(item)]
            return torch.zeros_like(item) if id(item) in biases else item.detach()

        result = op.function(*map(substitute, op.args), **op.kwargs)
        for value, tensor in zip(op.outputs, tensors_in(result), strict=False):
            shadows[id(value.tensor)] = tensor
    return shadows.get(id(end.tensor), torch.zeros_like(end.tensor))


def _signs(like: Tensor) -> Tensor:
    """Return alternating ones: any slice has size 1, and a normalization leaves them alone."""
    signs = torch.ones_like(like)
    torch.atleast_1d(signs)[..., 1::2] = -1
    return signs


def gain(start: Value, end: Value, size: float | Tensor = 1.0) -> float:
    """Return the root mean square of `end` when each entry of `start` has the given size."""
    with torch.no_grad():
        result = replay(start, end, _signs(start.tensor) * size)
    return rms(result)


def is_proportional(start: Value, end: Value) -> bool:
    """Whether scaling `start` scales `end` alike. A normalization in between undoes it."""
    whole = gain(start, end)
    return whole > 0 and abs(gain(start, end, 0.5) / whole - 0.5) < 0.01


def is_normalized(start: Value, end: Value) -> bool:
    """Whether `end` follows the direction of `start`, and ignores its size."""
    noise = torch.Generator().manual_seed(0)
    signal = torch.randn(start.tensor.shape, generator=noise, device="cpu").to(start.tensor)
    with torch.no_grad():
        whole, small, flipped = (replay(start, end, signal * size) for size in (1, 0.1, -1))
    return rms(small - whole) < 0.05 * rms(flipped - whole)


def columns_read(start: Value, end: Value) -> Tensor:
    """Return a mask of the entries along the last axis of `start` that reach `end`."""
    with torch.enable_grad():
        signal = _signs(start.tensor).requires_grad_()
        result = replay(start, end, signal)
        noise = torch.Generator().manual_seed(0)
        weights = torch.randn(result.shape, generator=noise, device="cpu").to(result)
        (gradient,) = torch.autograd.grad(result, signal, weights)
    return (gradient != 0).reshape(-1, gradient.shape[-1]).any(0).cpu()
