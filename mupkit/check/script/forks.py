"""Start the runs of a Python command as forks of one Python, which has imported torch."""

import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import dropwhile
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path, PurePath
from typing import IO

from mupkit.check.script.job import Job, start_job
from mupkit.check.script.leftovers import Leftovers
from mupkit.jobs.processes import POLL_SECONDS

_PYTHON = re.compile(r"python[\d.]*")
_WITHOUT_STARTUP = re.compile(r"-[A-Za-z]*[IES]")


def may_fork(command: Sequence[str]) -> bool:
    """Whether a command is Python itself, perhaps after `env`, and will run `startup/`."""
    words = list(command)
    if words[0] == "env":
        words = list(dropwhile(lambda word: re.match(r"(?!PYTHONPATH=)\w+=", word), words[1:]))
    if not (sys.platform == "linux" and words and _PYTHON.fullmatch(PurePath(words[0]).name)):
        return False
    flags = words[1 : next((i for i, w in enumerate(words) if i and w[:1] != "-"), len(words))]
    return not any(map(_WITHOUT_STARTUP.match, flags))


class Forks:
    """A Python that has started as the command's would, and waits before it reads the script."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._program: list[str] | None = None
        """The words before the script's own arguments, while runs can be forked."""
        self._status: int | None = None

    def start(self, command: Sequence[str], timeout: float, leftovers: Leftovers) -> None:
        """Try to start. Whatever goes wrong here, a run in a new process will show."""
        enter = self._resources.enter_context
        self._folder = Path(enter(tempfile.TemporaryDirectory(prefix="mupkit-"))).resolve()
        self._channel, theirs = Pipe()
        enter(self._channel)
        leftovers.begin_run(self._folder)
        with theirs, tempfile.TemporaryFile() as log:
            server = start_job(command, self._folder, log, theirs.fileno())
        self._resources.callback(server.kill)
        deadline = time.monotonic() + timeout
        while not self._channel.poll(POLL_SECONDS):
            if time.monotonic() > deadline or server.runs_torch_unwatched():
                break
        with suppress(EOFError, OSError):
            if self._channel.poll():
                self._program = list(command[: len(command) - self._channel.recv()])
        if self._program is None:
            server.kill()
        leftovers.end_run(self._folder)

    def close(self) -> None:
        self._program = None
        self._resources.close()

    def _poll(self) -> int | None:
        try:
            if self._status is None and self._channel.poll():
                self._status = self._channel.recv()
        except (EOFError, OSError):
            self._status, self._program = -signal.SIGKILL, None
        return self._status

    def fork(self, command: Sequence[str], folder: Path, log: IO[bytes]) -> Job | None:
        """Start a run, unless it needs a new process."""
        program = self._program
        if program is None or list(command[: len(program)]) != program:
            return None
        try:
            self._channel.send((str(folder), list(command[len(program) :])))
            send_handle(self._channel, log.fileno(), None)
            leader = self._channel.recv()
        except (EOFError, OSError):
            self.close()
            return None
        self._status = None
        return Job(leader, self._poll, folder, server=self._folder)
