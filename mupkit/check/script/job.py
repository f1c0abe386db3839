"""One run of a command, with a watcher inside."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from mupkit.check.script.overlay.programs import GUARDED
from mupkit.check.script.protocol import ERROR, SERVER_VARIABLE, STARTED, VARIABLE, environment_with
from mupkit.jobs import processes

# The overlay is imported by itself, since a script may call `rm` many times.
_GUARD = (
    f"import sys; sys.path.append({str(Path(__file__).absolute().parent)!r}); "
    "from overlay.programs import guard; guard()"
)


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


def _guarded_path(folder: Path) -> str:
    """Return a PATH on which `rm` and `mv` first ask the guard whether they may run."""
    programs = folder / "bin"
    programs.mkdir()
    guard = shlex.join([sys.executable, "-I", "-S", "-c", _GUARD])
    for name in GUARDED:
        if real := shutil.which(name):
            # A fork has its server's PATH, and a folder of its own.
            ask = f'[ -z "${VARIABLE}" ] || {guard} "${VARIABLE}" {ERROR} {name} "$@" || exit'
            script = f'#!/bin/sh\n{ask}\nexec {shlex.quote(real)} "$@"\n'
            (programs / name).write_bytes(os.fsencode(script))
            (programs / name).chmod(0o700)
    return os.pathsep.join([str(programs), *os.get_exec_path()])


def start_job(
    command: Sequence[str], folder: Path, log: IO[bytes], channel: int | None = None
) -> Job:
    """Start a command. Given a `channel`, its Python serves forks in place of running it."""
    variables = {VARIABLE: str(folder), "PATH": _guarded_path(folder)}
    if channel is not None:
        variables[SERVER_VARIABLE] = str(channel)
    inherited = [] if channel is None else [channel]
    leader = processes.start(command, environment_with(variables), log, inherited)
    return Job(leader.pid, leader.poll, folder)
