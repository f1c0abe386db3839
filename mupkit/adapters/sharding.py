"""Parameters that ZeRO 3 or FSDP2 have cut into shards."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_shape")


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    """Under ZeRO 3 a parameter looks empty, and keeps its shape elsewhere."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def whole(tensor: Tensor) -> Tensor:
    """The full value of a `DTensor`; any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@contextmanager
def gathered(parameters: Iterable[Tensor], *, write: bool = False) -> Iterator[None]:
    """Make partitioned parameters whole for the block. Every rank must enter."""
    shards = [parameter for parameter in parameters if is_partitioned(parameter)]
    if not shards:
        yield
        return
    zero = sys.modules["deepspeed"].zero
    with zero.GatheredParameters(shards, modifier_rank=0 if write else None):
        yield


@contextmanager
def outside_zero_init() -> Iterator[None]:
    """Suspend an enclosing `deepspeed.zero.Init`, so that a narrow model is built whole."""
    partition = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if partition is None:
        yield
        return
    partition.shutdown_init_context()
    try:
        yield
    finally:
        partition.restore_init_context()
