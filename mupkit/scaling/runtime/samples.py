"""Small samples of this rank's weights, and what they show. No rank waits for another."""

from __future__ import annotations

import math
from typing import Mapping

import torch
from torch import Tensor

_ROWS, _COLUMNS = 64, 128
_LEAST_ENTRIES = 32


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, in which no value may be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def local_part(tensor: Tensor) -> Tensor:
    """Return the entries that this rank holds, under ZeRO 3, FSDP2 or neither."""
    part = getattr(tensor, "ds_tensor", None)
    if part is None:
        return getattr(tensor, "to_local", lambda: tensor)()
    rank = torch.distributed.get_rank(getattr(tensor, "ds_process_group", None))
    shape = list(getattr(tensor, "ds_shape", ()))
    part = part[: max(0, math.prod(shape) - rank * part.numel())]  # the rest is padding
    columns = shape[-1] if len(shape) > 1 and part.numel() >= shape[-1] > 0 else 1
    return part[: part.numel() // columns * columns].view(-1, columns).squeeze(1)


@torch.no_grad()
def sample(tensor: Tensor | None) -> Tensor | None:
    """Return a copy of evenly spaced rows and columns, or None if there are no values."""
    if tensor is None or tensor.is_sparse or not tensor.is_floating_point():
        return None
    part = local_part(tensor).detach()
    if part.is_meta or not part.numel():
        return None
    if part.ndim < 2:
        return part.flatten()[:: part.numel() // (_ROWS * _COLUMNS) | 1].to("cpu", copy=True)
    # A convolution's kernel joins its columns, and a stack of experts its rows.
    matrix = part.flatten(0, -2) if part.shape[-1] > 16 else part.flatten(1)
    rows, columns = matrix.shape
    matrix = matrix[:: rows // _ROWS | 1, :: columns // _COLUMNS | 1]
    return matrix.to("cpu", copy=True)


def samples_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    samples = {name: sample(tensor) for name, tensor in tensors.items()}
    return {name: values for name, values in samples.items() if values is not None}


def size_noise(entries: int) -> float:
    """Return how far chance can move the logarithm of a std that is taken on so many entries."""
    return max(0.02, 5 / math.sqrt(entries))


def has_structure(values: Tensor) -> bool:
    """Whether a matrix's rows are more alike than random ones are, as they are once trained."""
    if values.ndim < 2 or min(values.shape) < 2 or values.numel() < _LEAST_ENTRIES:
        return False
    matrix = values.double() - values.double().mean()
    matrix = matrix.T if len(matrix) > len(matrix.T) else matrix
    rows, columns = matrix.shape
    gram = matrix @ matrix.T
    spread = float(rows * gram.square().sum() / gram.trace().square())
    # For independent entries its mean is 1 + (rows + 1) / columns, and its std about 2 / columns.
    return spread > 1.02 + (rows + 13) / columns


def sign_step(before: Tensor, after: Tensor) -> float | None:
    """Return the amount by which nearly all entries moved, as in Adam's first step, if they did."""
    weights = before.flatten().double().abs()
    moves = (after.double() - before).flatten().abs()
    # Decay and rounding both grow with the weight, so the smaller weights tell more.
    chosen = (moves > 0) & (weights <= weights.median())
    if chosen.sum() < _LEAST_ENTRIES:
        return None
    size = float(moves[chosen].median())
    moves = moves[chosen & (weights * torch.finfo(before.dtype).eps < size / 16)]
    even = int(((moves / size - 1).abs() < 0.05).sum())
    return size if even >= max(_LEAST_ENTRIES, 0.75 * len(moves)) else None


def gradient_step(before: Tensor, after: Tensor, gradient: Tensor | None) -> float | None:
    """Return the multiple of the gradient that the entries fell by, as under SGD, if they did."""
    if gradient is None or gradient.shape != before.shape or before.numel() < _LEAST_ENTRIES:
        return None
    fall = (before.double() - after).flatten()
    slope = gradient.double().flatten()
    if not fall.dot(slope) > 0.999 * fall.norm() * slope.norm():
        return None
    return float(fall.dot(slope) / slope.dot(slope))
