"""Run a command until its watcher has a record, or say why it has none."""

import shlex
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, NamedTuple

from mupkit.check.record_files import load_record
from mupkit.check.records import RunRecord
from mupkit.check.script.forks import Forks, may_fork
from mupkit.check.script.job import Job, start_job
from mupkit.check.script.leftovers import Leftovers
from mupkit.check.script.overlay.journal import Journal
from mupkit.check.script.overlay.programs import is_shell
from mupkit.check.script.protocol import (
    ERROR,
    LAST_RECORD,
    NEEDS_NEW_PROCESS,
    OUT,
    RECORD,
    REQUEST,
    SIGNS,
    STARTED,
    WatchRequest,
)
from mupkit.check.script.weight_search import find_loaded
from mupkit.errors import MupkitError
from mupkit.jobs.processes import POLL_SECONDS, describe_status
from mupkit.jobs.templates import Invocation
from mupkit.util import files

_UNWATCHED = (
    "mupkit saw no Python import torch. It gets in through PYTHONPATH, so a shell script must add "
    "to that and not replace it (PYTHONPATH=src:$PYTHONPATH), and Python must run without -I, -E "
    "or -S. In a container or a queue's job, use python -m mupkit.record."
)
_OWN_FOLDER = (
    "If it tried to resume, or needs an empty folder, put {out} where it takes its output folder."
)


class WatchedRun(NamedTuple):
    record: RunRecord
    sources: dict[str, str | None]
    """For each trained matrix that could be looked for, the old file that holds its start."""
    output: str
    """The end of what the command printed."""


def failure(command: Invocation, problem: str, output: str) -> MupkitError:
    """Return the error for a problem with a run, which shows its command and its output."""
    shown = f"The end of its output:\n{output}" if output else "It printed nothing."
    return MupkitError(f"{problem}\nThe command: {shlex.join(command.words)}\n{shown}")


def _ending(folder: Path, status: int) -> str | None:
    """Return what went wrong with a job that ended by itself, or None if it left a record."""
    if status < 0:
        return describe_status(status)
    if status:
        return f"{describe_status(status)} {_OWN_FOLDER}"
    if (last := folder / LAST_RECORD).exists():
        last.rename(folder / RECORD)
        return None
    if not (folder / STARTED).exists():
        return f"It ended, and never trained a model. {_UNWATCHED}"
    return (
        "It ended, and never updated a weight after a backward pass from the scalar loss of an "
        f"nn.Module. {_OWN_FOLDER}"
    )


def _wait(job: Job, timeout: float) -> str | None:
    """Return what went wrong, or None once there is a record or a fork has given up."""
    deadline = time.monotonic() + timeout
    while True:
        status = job.poll()
        # A shell script may leave its job in the background.
        has_ended = status is not None and (status != 0 or not job.members())
        if (job.folder / RECORD).exists() or (job.folder / NEEDS_NEW_PROCESS).exists():
            return None
        if (error := job.folder / ERROR).exists() and error.stat().st_size:
            return files.read_text(error)
        if has_ended:
            return _ending(job.folder, status or 0)
        if job.runs_torch_unwatched():
            return _UNWATCHED
        if time.monotonic() > deadline:
            return (
                f"It did not finish its steps in {timeout:g} s. If it is slow and does not "
                "hang, raise --timeout, or cut its evaluation and data preparation short."
            )
        time.sleep(POLL_SECONDS)


class Runner:
    """Makes the runs of one check, each behind the `wrapper`'s words. Close it afterwards."""

    def __init__(self, timeout: float, wrapper: Sequence[str] = ()) -> None:
        self.timeout, self.wrapper = timeout, wrapper
        self.leftovers = Leftovers()
        self._forks = Forks()
        self._is_first = True

    def close(self) -> None:
        self._forks.close()

    def _start(self, command: Sequence[str], folder: Path, log: IO[bytes]) -> Job:
        if self._is_first and may_fork(command):
            self._forks.start(command, self.timeout, self.leftovers)
        self._is_first = False
        self.leftovers.ran_shell |= any(map(is_shell, command))
        self.leftovers.begin_run(folder)
        return self._forks.fork(command, folder, log) or start_job(command, folder, log)

    def _run_to_its_end(self, job: Job) -> tuple[str | None, Journal]:
        """Return what went wrong, and the journal. However it ends, processes and outputs go."""

        def clear() -> Journal:
            job.kill()
            return self.leftovers.end_run(job.folder)

        try:
            problem = _wait(job, self.timeout)
        finally:
            try:
                journal = clear()
            except KeyboardInterrupt:  # a second one must not leave processes stopped, or a lock
                clear()
                raise
        return problem, journal

    def run(self, command: Invocation, request: WatchRequest) -> WatchedRun:
        """Run a command, and return what it showed. Its numbers are filled in, but not `{out}`."""
        # The output has no name on disk, since a script may print its secrets.
        with tempfile.TemporaryDirectory(prefix="mupkit-") as name, tempfile.TemporaryFile() as log:
            folder = Path(name).resolve()
            files.write_files(folder, {REQUEST: files.to_json(asdict(request))})
            out = files.prepare_folder(folder / OUT)
            words = [*self.wrapper, *command.write(folder, {"out": str(out)})]
            problem, journal = self._run_to_its_end(self._start(words, folder, log))
            if (folder / NEEDS_NEW_PROCESS).exists():
                self._forks.close()
                return self.run(command, request)
            output = files.last_lines(log)
            if problem:
                size = f"depth {request.depth}" if request.depth else f"width {request.width}"
                problem = f"The script gave no record at {size}. {problem}"
                raise failure(command, "\n".join([problem, *self.leftovers.notes()]), output)
            record = load_record(folder / RECORD)
            signs = files.read_json(folder / SIGNS)
            weights = sum(tensor.size for tensor in record.structure.tensors.values())
            return WatchedRun(record, find_loaded(signs, journal.read, weights), output)
