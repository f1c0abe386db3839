"""Batches: moving them, cutting them up, and the default loss on them."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mupkit.errors import MupkitError
from mupkit.trace.tensor_utils import leaves
from mupkit.util.compat import tree_leaves, tree_map_only

Loss = Callable[[nn.Module, Any], Tensor]


def _opened(batch: Any) -> Any:
    """Return a mapping as a dict. Pytrees do not open a tokenizer's BatchEncoding."""
    return dict(batch) if isinstance(batch, Mapping) and not isinstance(batch, dict) else batch


def tensors_of(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(_opened(batch)) if isinstance(leaf, Tensor)]


def map_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return tree_map_only(Tensor, change, _opened(batch))


def place(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    return map_tensors(batch, lambda t: t.to(device, dtype if t.is_floating_point() else None))


def micro_batch(batch: Any, index: int, parts: int) -> Any:
    """Return one of several equal parts of a batch, cut along its first axis."""

    def cut(tensor: Tensor) -> Tensor:
        if tensor.ndim and len(tensor) % parts:
            raise MupkitError(
                f"A batch of {len(tensor)} does not divide among {parts} micro-batches (ranks "
                "times accumulation steps). Make the batch size a multiple of that."
            )
        return tensor.chunk(parts)[index] if tensor.ndim else tensor

    return batch if parts == 1 else map_tensors(batch, cut)


def first_rows(batch: Any, entries: int) -> Any:
    """Return two rows or more, with so many entries in all; None if none can be spared."""
    tensors = tensors_of(batch)
    lengths = {len(tensor) for tensor in tensors if tensor.ndim}
    if len(lengths) != 1:
        return None
    length = lengths.pop()
    largest = max(tensor.numel() for tensor in tensors)
    rows = max(2, math.ceil(entries * length / max(largest, 1)))
    return map_tensors(batch, lambda t: t[:rows] if t.ndim else t) if rows < length else None


def logits_of(output: Any) -> Tensor:
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    for _, leaf in leaves(output):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim:
            return leaf
    raise MupkitError("The model returned no logits. Pass loss=(model, batch) -> scalar.")


def prediction_loss(output: Any, target: Tensor) -> Tensor:
    """Return the cross-entropy for integer targets, and the squared error for others."""
    logits = logits_of(output)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if target.is_floating_point():
        return F.mse_loss(logits, target.to(logits.dtype).reshape_as(logits))
    if logits.shape[:-1] == target.shape:
        return F.cross_entropy(logits.flatten(0, -2), target.flatten().long())
    return F.cross_entropy(logits, target.long())


def default_loss(model: nn.Module, batch: Any) -> Tensor:
    """Return the loss on an `(x, y)` pair, or on a Hugging Face dict.

    A dict without labels predicts its next token.
    """
    if isinstance(batch, Mapping):
        output = model(**batch)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(loss, Tensor):
            return loss
        if "input_ids" in batch:
            targets = batch.get("labels", batch["input_ids"])
            return prediction_loss(logits_of(output)[:, :-1], targets[:, 1:])
    elif isinstance(batch, tuple | list) and len(batch) == 2:
        # Given no targets, nanoGPT and its kin return the last position's logits only.
        takes = inspect.signature(getattr(model, "module", model).forward).parameters
        output = model(batch[0], targets=batch[1]) if "targets" in takes else model(batch[0])
        return prediction_loss(output, batch[1])
    raise MupkitError(
        f"The default loss takes (x, y) pairs and Hugging Face dicts, not this "
        f"{type(batch).__name__}. Pass loss=(model, batch) -> scalar."
    )
