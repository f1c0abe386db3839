"""Time a job in a process of its own, and print the spread of repeated rounds."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch


def _timed(job: Callable[..., Any], *args: Any) -> tuple[float, float]:
    torch.optim.AdamW([torch.zeros(1)])  # both sides pay for torch's lazy imports beforehand
    began = time.perf_counter()
    job(*args)
    return time.perf_counter() - began, resource.getrusage(0).ru_maxrss / 1024


def isolated(job: Callable[..., Any], *args: Any) -> tuple[float, float]:
    """Seconds and peak megabytes, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, job, *args).result()


def median_and_range(values: Iterable[float]) -> str:
    values = sorted(values)
    return f"{statistics.median(values):.2f} ({values[0]:.2f} to {values[-1]:.2f})"
