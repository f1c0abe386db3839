"""The processes of one run: starting them, finding them, and leaving none behind."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from mupkit.check.script.protocol import SERVER_VARIABLE, STARTED, VARIABLE, environment_with
from mupkit.errors import MupkitError

POLL_SECONDS = 0.05


class Job:
    """`poll` returns the first process's exit status, once it has one.

    `server` is the folder of the Python from which that process was forked, if it was.
    """

    def __init__(
        self, leader: int, poll: Callable[[], int | None], folder: Path, server: Path | None = None
    ) -> None:
        self.leader, self.poll, self.folder, self._server = leader, poll, folder, server
        self._known: set[psutil.Process] = set()

    def _is_member(self, process: psutil.Process) -> bool:
        """Whether a process is the job's, though a launcher gave it a session or it is orphaned."""
        if process in self._known or os.getsid(process.pid) == self.leader:
            return True
        return bool(process.environ().get(VARIABLE) == str(self.folder))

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
        """Kill every process of the job.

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

    def _has_loaded_torch(self, process: psutil.Process) -> bool:
        # A fork has its server's torch, and shows the environment that the server started with.
        if self._server and process.environ().get(VARIABLE) == str(self._server):
            return False
        return any("libtorch" in region.path for region in process.memory_maps())

    def runs_torch_unwatched(self) -> bool:
        """Whether a process has loaded torch, and no watcher has started."""
        started = self.folder / STARTED
        if started.exists():
            return False
        for process in self.members():
            with suppress(psutil.Error, AttributeError):  # macOS has no memory maps
                if self._has_loaded_torch(process):
                    # A watched script may have reached its import during this search.
                    return not started.exists()
        return False


def start_job(
    command: Sequence[str], folder: Path, log: IO[bytes], channel: int | None = None
) -> Job:
    """Start a command. Given a `channel`, its Python serves forks in place of running it."""
    # Buffered, a script that hangs would show none of its output.
    variables = {VARIABLE: str(folder), "PYTHONUNBUFFERED": "1"}
    if channel is not None:
        variables[SERVER_VARIABLE] = str(channel)
    try:
        # In a session of its own, Ctrl-C does not reach a handler that would save.
        leader = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=environment_with(variables),
            start_new_session=True,
            pass_fds=[] if channel is None else [channel],
        )
    except OSError as error:
        raise MupkitError(f"Cannot run {command[0]}: {error.strerror}.") from error
    return Job(leader.pid, leader.poll, folder)
