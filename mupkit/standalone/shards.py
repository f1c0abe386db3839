"""Where ZeRO, FSDP and Megatron keep a tensor's values. This has all of their private names."""

from __future__ import annotations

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


def _own_spans(master: Tensor, tensor: Any) -> Iterator[Span]:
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


def is_copy(entries: Tensor, tensor: Tensor) -> bool:
    """Whether a flat master's entries start with a tensor's, to the precision of bf16."""
    if type(tensor.data) is not Tensor or tensor.is_meta or not 0 < tensor.numel() <= len(entries):
        return False
    theirs = tensor.detach().flatten()[:64].float()
    return torch.allclose(entries[: len(theirs)].to(theirs), theirs, rtol=2**-7, atol=1e-6)


def spans_by_value(master: Tensor, unclaimed: list[Tensor]) -> list[Span]:
    """Return the tensors that a master is a copy of, alone or in a row, and claim them.

    Tensors that start as constants look alike, so they are taken in their order.
    """
    flat, spans = master.detach().flatten(), [Span(0, 0, master)]
    candidates = sorted(unclaimed, key=lambda tensor: tensor.numel() != len(flat))
    while (start := spans[-1].end) < len(flat):
        found = next((tensor for tensor in candidates if is_copy(flat[start:], tensor)), None)
        if found is None:
            return []
        spans.append(Span(start, start + found.numel(), found))
        candidates = [tensor for tensor in candidates if tensor is not found]
    claimed = {span.tensor for span in spans}
    unclaimed[:] = [tensor for tensor in unclaimed if tensor not in claimed]
    return spans[1:]


def spans_by_address(master: Tensor, tensors: Sequence[Tensor]) -> list[Span]:
    """Return the tensors of which a shard holds a part, as its engine has noted."""
    spans = [span for tensor in tensors for span in _own_spans(master, tensor)]
    return sorted(spans, key=lambda span: span.start)


def may_be_padding(tensors: Sequence[Tensor]) -> bool:
    """Whether ZeRO 1 or 2 has sharded these, so that a rank's shard may hold none of them."""
    return any(hasattr(tensor, "_hp_mapping") for tensor in tensors)
