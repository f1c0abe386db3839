"""Which of a module's outputs are worth measuring."""

from collections import Counter
from typing import Any

from torch import Tensor, strided

from mupkit.check.thresholds import THRESHOLDS


def numbered(label: str, calls: Counter[str]) -> str:
    """Count a call. The second of `name` is `name#2`."""
    calls[label] += 1
    return label if calls[label] == 1 else f"{label}#{calls[label]}"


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
