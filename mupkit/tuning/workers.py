"""Give each core a trial of its own. A narrow model cannot keep two threads busy."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from mupkit.engines import world
from mupkit.errors import MupkitError

_MEMORY_MARGIN = 3  # the estimate of a trial's memory errs low
_PROCESS_BYTES = 1 << 28
_inherited: Callable[..., Any]
"""In a worker, the function that it got with the fork."""


def worker_count(jobs: int | None, bytes_each: float) -> int:
    """Return `jobs`, or else one for each of torch's threads, if memory holds that many trials."""
    # A forked process cannot use a GPU, a process group, or macOS's libraries.
    if sys.platform != "linux" or torch.accelerator.is_available() or world.launched():
        if (jobs or 1) > 1:
            raise MupkitError(
                "--jobs needs Linux, with no GPU and no launcher. Under a launcher, each rank "
                "takes trials of its own."
            )
        return 1
    if jobs:
        return jobs
    room = psutil.virtual_memory().available // (_MEMORY_MARGIN * bytes_each + _PROCESS_BYTES)
    # A worker has one thread, so with few workers most cores would stand idle.
    threads = torch.get_num_threads()
    return threads if room >= threads else 1


def _end_with_parent(lifeline: Connection) -> None:
    with suppress(EOFError):
        lifeline.recv()
    os._exit(1)


def _start_worker(
    function: Callable[..., Any], lifeline: Connection, parents_end: Connection
) -> None:
    global _inherited
    _inherited = function
    parents_end.close()
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    # A progress bar stands in for these, and its lock may have been held at the fork.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    torch.set_num_threads(1)


def _call_inherited(*args: Any) -> Any:
    return _inherited(*args)


class _ForkedPool(ProcessPoolExecutor):
    """Sends `function`, as a call's argument, by reference: the workers have it from the fork."""

    def __init__(
        self, count: int, function: Callable[..., Any], lifeline: Connection, our_end: Connection
    ) -> None:
        fork = multiprocessing.get_context("fork")
        super().__init__(count, fork, _start_worker, (function, lifeline, our_end))
        self._function = function

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        sent = [_call_inherited if arg is self._function else arg for arg in args]
        return super().submit(fn, *sent, **kwargs)


@contextmanager
def forked_pool(count: int, function: Callable[..., Any]) -> Iterator[Executor]:
    """Yield a pool of workers, which end at once when the block ends or this process is killed.

    `function` may be passed to a submitted call though it does not pickle, as a model's builder
    may not.
    """
    lifeline, our_end = multiprocessing.Pipe(duplex=False)
    try:
        # The pipe closes first, so that the pool does not wait for running trials.
        with _ForkedPool(count, function, lifeline, our_end) as pool, lifeline, our_end:
            yield pool
    except BrokenProcessPool as error:
        raise MupkitError(
            "A trial's process was killed, perhaps for want of memory. Run the same command to go "
            "on, with --jobs 1 to train one trial at a time."
        ) from error
