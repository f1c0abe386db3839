"""Give each core a trial of its own. A narrow model cannot keep two threads busy."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil
import torch

from mupkit.engines import world
from mupkit.errors import MupkitError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MEMORY_MARGIN = 3  # the estimate of a trial's memory errs low
_PROCESS_BYTES = 1 << 28
_work: Callable[[Any], Any]
"""In a worker, the function that it inherited. A model's builder need not be picklable."""


def worker_count(jobs: int | None, bytes_each: float) -> int:
    """`jobs`, or else one for each of torch's threads, if memory holds that many trials."""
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


def _start(work: Callable[[Any], Any], lifeline: Connection, parents_end: Connection) -> None:
    global _work
    _work = work
    parents_end.close()
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    # A progress bar stands in for these, and its lock may have been held at the fork.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    torch.set_num_threads(1)


def _call(item: Any) -> Any:
    return _work(item)


def in_workers(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Generator[Result, None, None]:
    """Yield `work(item)` for each item, as they finish. Workers end when this process does."""
    # A lone item goes to a worker too: the number of threads changes how sums are rounded.
    if workers == 1 or not items:
        yield from map(work, items)
        return
    context = multiprocessing.get_context("fork")
    lifeline, our_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(min(workers, len(items)), context, _start, (work, lifeline, our_end))
    try:
        for future in as_completed([pool.submit(_call, item) for item in items]):
            yield future.result()
    except BrokenProcessPool as error:
        raise MupkitError(
            "A trial's process was killed, perhaps for want of memory. Run the same command to go "
            "on, with --jobs 1 to train one trial at a time."
        ) from error
    finally:
        our_end.close()
        lifeline.close()
        pool.shutdown()
