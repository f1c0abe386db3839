"""What the ranks of a process group, if there is one, tell each other. All must make each call."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist


def are_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def count() -> int:
    return dist.get_world_size() if are_joined() else 1


def is_first() -> bool:
    return not are_joined() or dist.get_rank() == 0


def gather(item: Any) -> list[Any]:
    """Return every rank's item."""
    items = [item] * count()
    if len(items) > 1:
        dist.all_gather_object(items, item)
    return items


def mean(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the mean over ranks. It travels by `device`, since NCCL takes no other."""
    total = tensor.to(device, copy=True)
    dist.all_reduce(total)
    return total.to(tensor.device) / count()
