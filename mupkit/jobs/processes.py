"""The processes of one run of a command: starting them, finding them, and leaving none behind."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil

from mupkit.errors import MupkitError

POLL_SECONDS = 0.05


def start(
    command: Sequence[str],
    environment: Mapping[str, str],
    output: IO[bytes] | int,
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Start a command, with no shell and no input."""
    try:
        # In a session of its own, Ctrl-C does not reach a handler that would save.
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            # Buffered, a script that hangs would show none of its output.
            env={**environment, "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
            pass_fds=pass_fds,
        )
    except OSError as error:
        name, equals, _ = command[0].partition("=")
        advice = f" To set a variable, begin with `env {name}=...`." if equals else ""
        raise MupkitError(f"Cannot run {name}: {error.strerror}.{advice}") from error


def describe_status(status: int) -> str:
    """Say how a process ended, from an exit status other than 0."""
    if status < 0:
        return f"It was killed by signal {-status} ({signal.strsignal(-status)})."
    return f"It crashed with exit status {status}."


class ProcessTree:
    """A command's first process, and all that it started.

    `poll` returns that process's exit status, once it has one. `mark` is the name and the value of
    a variable that no other run has in its environment.
    """

    def __init__(self, leader: int, poll: Callable[[], int | None], mark: tuple[str, str]) -> None:
        self.leader, self.poll, self._mark = leader, poll, mark
        self._known: set[psutil.Process] = set()

    def _is_member(self, process: psutil.Process) -> bool:
        """Whether a process is the run's, though a launcher gave it a session or it is orphaned."""
        if process in self._known or os.getsid(process.pid) == self.leader:
            return True
        return self._mark in process.environ().items()

    def members(self) -> list[psutil.Process]:
        if self.poll() is None:
            with suppress(psutil.Error):
                self._known.update(psutil.Process(self.leader).children(recursive=True))
        alive = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if self._is_member(process) and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def kill(self) -> None:
        """Kill every process of the run.

        All stop before any dies, so that no launcher restarts a rank and no shell goes on. A polite
        signal would set off the handlers that save a checkpoint on preemption.
        """
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and ((members := self.members()) or self.poll() is None):
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in members:
                    with suppress(psutil.Error):
                        process.send_signal(number)
            time.sleep(POLL_SECONDS / 5)
