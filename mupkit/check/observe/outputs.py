"""Walk whatever a module returns, and find the tensors worth measuring."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, strided

from mupkit.check.thresholds import THRESHOLDS

_MAX_DEPTH = 16


def _children(item: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(item, Mapping):
        return list(item.items())
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [(f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item)]
    if isinstance(item, tuple | list):
        return list(zip(getattr(item, "_fields", range(len(item))), item, strict=False))
    return None


def leaves(item: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `[1][logits]`. A container inside itself is a leaf."""
    children = None if id(item) in above or len(above) >= _MAX_DEPTH else _children(item)
    if children is None:
        yield path, item
        return
    for key, child in children:
        yield from leaves(child, f"{path}[{key}]", (*above, id(item)))


def why_skipped(leaf: Any) -> str | None:
    """None for a tensor that can be measured."""
    if not isinstance(leaf, Tensor):
        return "None" if leaf is None else f"{type(leaf).__name__} object"
    if not leaf.is_floating_point():
        return f"{str(leaf.dtype).removeprefix('torch.')} tensor"
    if leaf.is_meta or leaf.is_nested or leaf.layout != strided:
        return "tensor without dense values"
    return None if leaf.numel() else "empty tensor"


def is_mask(lowest: float, highest: float) -> bool:
    """An additive mask, or scores under one: some entries dwarf the rest, and are negative."""
    return lowest <= THRESHOLDS.mask_level and highest <= min(-lowest * 1e-4, 1e4)
