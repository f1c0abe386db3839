"""Time a job in a process of its own, and print the spread of repeated rounds."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from mupkit.engines.world import local_device


def clock() -> float:
    """Seconds, once the device has done what it was given."""
    if local_device().type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def _timed(job: Callable[..., Any], *args: Any) -> tuple[float, float]:
    # Both sides pay beforehand for torch's lazy imports, and for starting the device.
    torch.optim.AdamW([torch.zeros(1, device=local_device())])
    began = clock()
    job(*args)
    return clock() - began, resource.getrusage(0).ru_maxrss / 1024


def isolated(job: Callable[..., Any], *args: Any) -> tuple[float, float]:
    """Seconds and peak megabytes, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, job, *args).result()


def median_and_range(values: Iterable[float]) -> str:
    values = sorted(values)
    return f"{statistics.median(values):.2f} ({values[0]:.2f} to {values[-1]:.2f})"
