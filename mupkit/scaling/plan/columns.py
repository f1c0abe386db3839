"""Describe and scale some columns of a tensor, such as the queries in a fused projection."""

import torch
from torch import Tensor

from mupkit.scaling.plan.entries import Columns, Part


def _mask(columns: Columns, size: int, device: torch.device) -> Tensor:
    # A tensor-parallel rank holds whole periods, or else an equal slice of each block.
    shards = columns.size // size if size % columns.period else 1
    phase = torch.arange(size, device=device) * shards % columns.period
    return (phase >= columns.start) & (phase < columns.start + columns.length)


def describe_columns(mask: Tensor) -> Columns | None:
    """Return the repeating pattern that a mask follows, if it has one."""
    before = torch.cat([mask.new_zeros(1), mask[:-1]])
    starts = (mask & ~before).nonzero().flatten().tolist()
    if not starts:
        return None
    period = starts[1] - starts[0] if len(starts) > 1 else len(mask)
    length = int(mask.sum()) // len(starts)
    columns = Columns(size=len(mask), period=period, start=starts[0], length=length)
    return columns if torch.equal(_mask(columns, len(mask), mask.device), mask) else None


def scale_columns(tensor: Tensor, factor: float, columns: Columns | None, axis: int = -1) -> Tensor:
    if columns is None:
        return tensor * factor
    chosen = _mask(columns, tensor.shape[axis], tensor.device)
    factors = torch.ones_like(chosen, dtype=tensor.dtype).masked_fill(chosen, factor)
    return tensor * factors.view(-1, *[1] * (tensor.ndim - 1 - axis % tensor.ndim))


def scale_part(tensor: Tensor, part: Part, factor: float) -> Tensor:
    """Return the parameter's value when the given part of its effect is multiplied by `factor`."""
    if part.offset:
        return scale_columns(tensor + part.offset, factor, part.columns, part.axis) - part.offset
    return scale_columns(tensor, factor, part.columns, part.axis)
