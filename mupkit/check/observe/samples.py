"""Measure a large tensor on some of its entries."""

import torch
from torch import Tensor

_SAMPLE = 1 << 18


def sample(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced entries. An odd stride walks through every column."""
    flat = tensor.detach().reshape(-1)
    stride = flat.numel() // _SAMPLE | 1
    while stride > 1 and any(size % stride == 0 for size in tensor.shape):
        stride += 2
    return flat[::stride].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def as_matrices(tensor: Tensor, stacked: bool) -> Tensor:
    """A batch of matrices: one for each expert of a stack, or one alone for a convolution."""
    return tensor.reshape(-1, *tensor.shape[-2:]) if stacked else tensor.flatten(1)[None]


def sampled_rms(tensor: Tensor) -> float:
    return float(torch.square(sample(tensor)).mean().sqrt())
