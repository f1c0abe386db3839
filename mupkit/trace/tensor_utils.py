"""Find the tensors in nested containers, and measure a tensor's size."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mupkit.trace.device import in_float64

_MAX_DEPTH = 16
_SAMPLE = 1 << 18


def _children(item: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(item, Mapping):
        return list(item.items())
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [(f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item)]
    if isinstance(item, tuple | list):
        return list(zip(getattr(item, "_fields", range(len(item))), item, strict=False))
    return None


def leaves(item: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, such as `[1][logits]`. A container in itself is a leaf."""
    children = None if id(item) in above or len(above) >= _MAX_DEPTH else _children(item)
    if children is None:
        yield path, item
        return
    for key, child in children:
        yield from leaves(child, f"{path}[{key}]", (*above, id(item)))


def tensors_in(tree: Any, above: tuple[int, ...] = ()) -> list[Tensor]:
    """Return the tensors in nested dicts, tuples and lists. Quick enough for every operator."""
    if isinstance(tree, Tensor):
        return [tree]
    if not isinstance(tree, dict | tuple | list) or id(tree) in above:
        return []
    items = tree.values() if isinstance(tree, dict) else tree
    above = (*above, id(tree))
    tensors = []
    for item in items:
        if isinstance(item, dict | tuple | list):
            tensors += tensors_in(item, above)
        elif type(item) is not int and isinstance(item, Tensor):  # most are sizes, and this is slow
            tensors.append(item)
    return tensors


def rms(tensor: Tensor) -> float:
    return float(in_float64(tensor.detach()).square().mean().sqrt())


def widened(tensor: Tensor) -> Tensor:
    """Return a tensor in float32, unless it is more precise."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def cosine(first: Tensor, second: Tensor) -> float:
    """Return the cosine of two tensors, or 0 if either is zero or not finite."""
    first, second = (t.flatten().float() / t.abs().max().float() for t in (first, second))
    return float((first.dot(second) / first.norm() / second.norm()).nan_to_num(0.0))


def beside(vector: Tensor, direction: Tensor) -> Tensor:
    """Return a vector without its part along a direction."""
    along = direction.dot(vector) / direction.dot(direction).clamp_min(1e-30)
    return vector - along * direction


def common_length(tensor: Tensor, axis: int = -1, order: int = 2) -> float:
    """Return the length that all vectors along an axis have, or 0. Zero vectors do not count."""
    lengths = torch.linalg.vector_norm(tensor.detach().float(), order, axis)
    lengths = lengths[lengths > 0]
    if not len(lengths):
        return 0.0
    least, most = map(float, lengths.aminmax())
    return most if most - least < 2 * _rounding(tensor) * most else 0.0


def _rounding(tensor: Tensor) -> float:
    return max(1e-3, 2 * torch.finfo(tensor.dtype).eps)


def has_unit_length(tensor: Tensor) -> bool:
    return abs(common_length(tensor) - 1) < _rounding(tensor)


def sample(tensor: Tensor, entries: int = _SAMPLE) -> Tensor:
    """Return a copy of evenly spaced entries. An odd stride walks through every column."""
    flat = tensor.detach().reshape(-1)
    stride = flat.numel() // entries | 1
    while stride > 1 and any(size % stride == 0 for size in tensor.shape):
        stride += 2
    return flat[::stride].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def sampled_rms(tensor: Tensor) -> float:
    return float(torch.square(sample(tensor)).mean().sqrt())
