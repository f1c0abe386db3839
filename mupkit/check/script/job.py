"""One run of a command, with a watcher inside."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from mupkit.check.script.protocol import SERVER_VARIABLE, STARTED, VARIABLE, environment_with
from mupkit.jobs import processes


class Job(processes.ProcessTree):
    """`server` is the folder of the Python from which the first process was forked, if it was."""

    def __init__(
        self, leader: int, poll: Callable[[], int | None], folder: Path, server: Path | None = None
    ) -> None:
        super().__init__(leader, poll, (VARIABLE, str(folder)))
        self.folder, self._server = folder, server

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
    variables = {VARIABLE: str(folder)}
    if channel is not None:
        variables[SERVER_VARIABLE] = str(channel)
    inherited = [] if channel is None else [channel]
    leader = processes.start(command, environment_with(variables), log, inherited)
    return Job(leader.pid, leader.poll, folder)
