"""Where ZeRO, FSDP and Megatron keep a tensor's values. This has all of their private names."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor


class Span(NamedTuple):
    """The entries of an optimizer's flat tensor that stand for one of the model's tensors."""

    start: int
    end: int
    tensor: Tensor


def flattened_shapes(modules: Sequence[Any]) -> dict[Tensor, Any]:
    """Return the shapes of the tensors that the first FSDP has cut into slices."""
    shapes: dict[Tensor, Any] = {}
    for flat in (getattr(getattr(m, "_handle", None), "flat_param", None) for m in modules):
        if flat is not None and flat._params is not None:
            shapes.update(zip(flat._params, flat._shapes))
    return shapes


def local_values(tensor: Any) -> list[Tensor]:
    """Return all that holds a tensor's values on this rank."""
    if hasattr(tensor, "ds_tensor"):
        return [tensor.ds_tensor, tensor.data]
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor]


def _spans_by_address(master: Tensor, tensor: Any) -> Iterator[Span]:
    zero3 = getattr(tensor, "_z3_optimizer", None)
    if zero3 is not None:
        index, start, length = zero3.grad_position[zero3.get_param_id(tensor)]
        if zero3.fp32_partitioned_groups_flat[index] is master:
            yield Span(start, start + length, tensor)
        return
    in_zero = getattr(getattr(tensor, "_hp_mapping", None), "hp_fragment", None)
    for piece in (in_zero, getattr(tensor, "main_param", None), tensor):
        if piece is not None and (piece.device, piece.dtype) == (master.device, master.dtype):
            start = (piece.data_ptr() - master.data_ptr()) // master.element_size()
            start, end = max(0, start), min(master.numel(), start + piece.numel())
            if start < end:
                yield Span(start, end, tensor)


def _is_copy(master: Tensor, tensor: Tensor) -> bool:
    """Whether a master starts with a tensor's values, to the precision of bf16."""
    theirs = tensor.detach().flatten()[:64].float()
    ours = master.detach().flatten()[: len(theirs)].to(theirs)
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=2**-7, atol=1e-6)


def _spans_by_order(masters: Sequence[Tensor], index: int, group: list[Tensor]) -> list[Span]:
    """Return the spans of one master, if the masters are the group's tensors, apart or in a row."""
    sizes = [tensor.numel() for tensor in group]
    spans = []
    if [master.numel() for master in masters] == sizes:
        spans = [Span(0, sizes[index], group[index])]
    elif [master.numel() for master in masters] == [sum(sizes)]:
        ends = itertools.accumulate(sizes)
        spans = [Span(end - size, end, t) for end, size, t in zip(ends, sizes, group)]
    flat = masters[index].flatten()
    return spans if all(_is_copy(flat[span.start :], span.tensor) for span in spans) else []


def find_spans(masters: Sequence[Tensor], index: int, groups: list[list[Tensor]]) -> list[Span]:
    """Return what one of a group's master weights stands for, of the groups as they were built."""
    groups = [[tensor for tensor in group if tensor.requires_grad] for group in groups]
    tensors = (tensor for group in groups for tensor in group)
    spans = [span for tensor in tensors for span in _spans_by_address(masters[index], tensor)]
    for group in groups:
        spans = spans or _spans_by_order(masters, index, group)
    return sorted(spans, key=lambda span: span.start)


def may_be_padding(tensors: Sequence[Tensor]) -> bool:
    """Whether ZeRO 1 or 2 has sharded these, so that a rank's shard may hold none of them."""
    return any(hasattr(tensor, "_hp_mapping") for tensor in tensors)
