"""The processes that a launcher started."""

import atexit
import importlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed as dist

from mupkit.errors import MupkitError
from mupkit.util.compat import default_store
from mupkit.util.ranks import gather
from mupkit.util.runs import ALONE, Ranks

_POLL_SECONDS = 0.02


def launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def size() -> int:
    """Return the number of ranks, known before the group is joined."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank_device() -> torch.device:
    """Return this rank's CUDA GPU if there is one, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def local_device() -> torch.device:
    """Return where to train alone: a CUDA GPU, another accelerator such as MPS, or the CPU."""
    choice = os.environ.get("MUPKIT_DEVICE") or "auto"
    if choice not in ("auto", "cpu"):
        raise MupkitError(f"MUPKIT_DEVICE must be auto or cpu, not {choice!r}.")
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or choice == "cpu":
        return torch.device("cpu")
    return rank_device() if found.type == "cuda" or launched() else found


def _leave() -> None:
    """End the group. One that outlives this keeps its threads, which can abort Python's exit."""
    if dist.is_initialized():
        dist.destroy_process_group()


def join() -> tuple[int, int]:
    """Join the launcher's process group, or form a group of one. Returns rank and size."""
    if not dist.is_initialized():
        # Imported later, it would keep the group in its functions' default arguments.
        importlib.import_module("torch.distributed.nn")
        backend = "nccl" if rank_device().type == "cuda" else "gloo"
        if launched():
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave)
    return dist.get_rank(), dist.get_world_size()


@contextmanager
def working_apart() -> Iterator[None]:
    """Make each rank wait for the others after the block, however long they take.

    A barrier would time out, after ten minutes under NCCL, so the ranks count themselves off in the
    process group's store.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    store = default_store()
    key = f"mupkit/{gather(uuid.uuid4().hex)[0]}"
    yield
    store.add(key, 1)
    while store.add(key, 0) < dist.get_world_size():
        time.sleep(_POLL_SECONDS)
    gather(None)  # the store may live in rank 0, which must not leave first


def ranks() -> Ranks:
    """Return those of the process group, if there is one."""
    if not dist.is_initialized():
        return ALONE
    return Ranks(dist.get_rank(), dist.get_world_size(), gather, working_apart)
