"""A pool of processes on this machine, which end with the process that made them."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue
from typing import Any

from mupkit.jobs.pools import Failure, OnExecutor, Result, Stopped, stop

_GRACE_SECONDS = 10
_function: Callable[..., Any]
"""In a worker, what it calls."""


def _end_with_parent(lifeline: Connection) -> None:
    with suppress(EOFError):
        lifeline.recv()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _start_worker(
    function: Callable[..., Any],
    shares: "Queue[Mapping[str, str]]",
    lifeline: Connection,
    parents_end: Connection,
) -> None:
    global _function
    _function = function
    os.environ.update(shares.get())
    # A signal to the parent's whole group must leave this alive, to end the command that it runs.
    os.setsid()
    signal.signal(signal.SIGTERM, stop)
    parents_end.close()
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    # A progress bar stands in for these, and its lock may have been held at the fork.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


def _call(*arguments: Any) -> Any:
    try:
        return _function(*arguments)
    except Stopped:
        os._exit(1)  # the executor would catch it, and go on to the next call


class LocalPool(OnExecutor[Result]):
    """Has a worker for each of `shares`, the variables that give it its part of the machine.

    Forked workers inherit the function, so it need not pickle. They cannot use a GPU themselves.
    """

    def __init__(
        self,
        function: Callable[..., Result | Failure],
        shares: Sequence[Mapping[str, str]],
        *,
        forks: bool = sys.platform == "linux",
    ) -> None:
        self.room = len(shares)
        self._work, self._shares = function, shares
        self._context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self._lifeline, self._our_end = multiprocessing.Pipe(duplex=False)
        super().__init__(_call, self._new_executor())

    def _new_executor(self) -> ProcessPoolExecutor:
        shares = self._context.Queue()
        for share in self._shares:
            shares.put(share)
        arguments = self._work, shares, self._lifeline, self._our_end
        return ProcessPoolExecutor(self.room, self._context, _start_worker, arguments)

    def _submit(self, arguments: tuple[Any, ...]) -> Future[Result | Failure]:
        try:
            return self._executor.submit(_call, *arguments)
        except BrokenProcessPool:
            self._executor.shutdown()
            self._executor = self._new_executor()
            return self._executor.submit(_call, *arguments)

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, BrokenProcessPool):
            return Failure("A worker was killed, perhaps for want of memory. Lower --jobs.")
        return super()._failure(error)

    def close(self) -> None:
        self._our_end.close()  # first, so that the executor does not wait for running calls
        self._executor.shutdown()
        self._lifeline.close()
