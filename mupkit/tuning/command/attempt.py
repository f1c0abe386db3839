"""Run a trial's command once, to its end, and read its loss."""

import io
import math
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from mupkit.errors import MupkitError
from mupkit.jobs import processes
from mupkit.jobs.cluster import JOBS
from mupkit.jobs.masking import shown_command
from mupkit.jobs.placeholders import fill
from mupkit.jobs.pools import Failure
from mupkit.jobs.templates import Invocation
from mupkit.tuning.command.metric import FileEntry, Metric, NoLoss, Pattern
from mupkit.tuning.source import Measurement, ReportLoss
from mupkit.util import files
from mupkit.util.redaction import without_credentials

PER_ATTEMPT = ("out", "port")
"""The placeholders that are filled only as a command starts."""
_SCRATCH = "trial-"
_MARK = "MUPKIT_TRIAL"
_LONGEST_LINE = 1 << 20
_REPORT_SPACING = 1.1
"""A script may print a loss at each of a million steps, of which a search needs few."""


class Setup(Protocol):
    """The file of `mupkit fix`, under which the trials run."""

    path: Path
    content: bytes
    base_width: int
    constants: tuple[str, ...]

    def options(self, values: Mapping[str, str]) -> list[str]:
        """Return the file's options for those of the values that it takes."""

    def prefix(self, folder: Path, values: Mapping[str, str]) -> list[str]:
        """Put a copy of the file in a folder, and return the words that run a command under it."""

    def is_receipt(self, line: str) -> bool:
        """Return whether a line of output says that the file was at work."""


class Inputs(NamedTuple):
    key: str
    values: dict[str, str]
    """By placeholder."""


def log_file(folder: Path, key: str) -> Path:
    return folder / "logs" / f"{key}.log"


def clear_scratch(folder: Path) -> None:
    """Remove the filled templates that killed trials left, once none is running."""
    for path in (folder / JOBS).glob(f"{_SCRATCH}*"):
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        (folder / JOBS).rmdir()


def shown_words(
    command: Invocation, values: Mapping[str, str], unfilled: Sequence[str] = PER_ATTEMPT
) -> str:
    """Return a command with these values in it, and with all that could be a secret masked."""
    shown = shown_command(command.words, [*values, *unfilled])
    return shlex.join(map(without_credentials, fill(shown, values)))


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


class _Reader(threading.Thread):
    """Copies a command's output to its log, and finds the losses in it on the way."""

    def __init__(self, run: "CommandRun", output: IO[bytes], log: IO[bytes], report: ReportLoss):
        super().__init__(daemon=True)
        self._run, self._log, self._report = run, log, report
        self._lines = io.TextIOWrapper(output, "utf-8", errors="replace")
        self.loss: float | None = None
        self.is_pruned = self.has_receipt = False
        self.error: Exception | None = None
        self.matches = self._reported = 0

    def _read(self, line: str) -> None:
        self._log.write(self._run.scrub(line).encode())
        self._log.flush()
        if self._run.setup and self._run.setup.is_receipt(line):
            self.has_receipt = True
        if isinstance(self._run.metric, Pattern):
            for loss in self._run.metric.losses_in(line):
                self.loss, self.matches = loss, self.matches + 1
                if self.matches >= _REPORT_SPACING * self._reported:
                    self._reported = self.matches
                    self.is_pruned |= not self._report(self.matches, loss)

    def run(self) -> None:
        try:
            with self._lines:
                while not self.is_pruned and (line := self._lines.readline(_LONGEST_LINE)):
                    self._read(line)
        except Exception as error:
            self.error = error


@dataclass(frozen=True, kw_only=True)
class CommandRun:
    """Trains a trial. It is sent to other processes, so it holds no more than that takes."""

    command: Invocation
    metric: Metric
    setup: Setup | None
    scrub: Callable[[str], str]
    timeout: float | None
    folder: Path
    """The sweep's."""

    def _new_out(self, key: str) -> Path:
        """Return an empty folder. An earlier attempt's checkpoint would be resumed from."""
        runs = files.prepare_folder(self.folder.absolute() / "runs")
        number = 1
        while os.path.lexists(runs / f"{key}-{number}"):
            number += 1
        return files.prepare_folder(runs / f"{key}-{number}")

    def _wait(self, leader: "subprocess.Popen[bytes]", reader: _Reader) -> str | None:
        """Return what went wrong, or None. What the command left in the background counts too."""
        deadline = time.monotonic() + (self.timeout or math.inf)
        while not (reader.is_pruned or reader.error):
            if reader.is_alive():
                reader.join(processes.POLL_SECONDS)
            else:
                with suppress(subprocess.TimeoutExpired):
                    leader.wait(processes.POLL_SECONDS)
            if status := leader.poll():
                return processes.describe_status(status)
            if status == 0 and not reader.is_alive():
                break
            if time.monotonic() > deadline:
                return f"It did not finish in {self.timeout:g} s (--timeout)."
        return None

    def _run(
        self, words: Sequence[str], mark: str, port: str, log: IO[bytes], report: ReportLoss
    ) -> tuple[_Reader, str | None]:
        # Each torchrun would otherwise take the same port, and join another trial's ranks.
        variables = {_MARK: mark, "PET_MASTER_PORT": port}
        leader = processes.start(words, os.environ | variables, subprocess.PIPE)
        assert leader.stdout
        reader = _Reader(self, leader.stdout, log, report)
        try:
            reader.start()
            problem = self._wait(leader, reader)
        finally:
            processes.ProcessTree(leader.pid, leader.poll, (_MARK, mark)).kill()
        reader.join(timeout=10)  # another user's process, as a container's, may hold the pipe
        return reader, problem

    def _loss(self, reader: _Reader, out: Path) -> tuple[float | None, int]:
        """Return the last loss, and the number of them."""
        if reader.error:
            raise reader.error
        if isinstance(self.metric, FileEntry):
            return self.metric.loss_in(out)
        if reader.loss is None:
            raise NoLoss("It ended, and printed no line in which --metric finds a number.")
        return reader.loss, reader.matches

    def _outcome(self, reader: _Reader, problem: str | None, out: Path) -> Measurement | Failure:
        if reader.is_pruned:
            return Measurement(math.nan)
        try:
            loss, count = self._loss(reader, out)
        except NoLoss as error:
            return Failure(problem or self.scrub(str(error)), is_final=problem is None)
        # Many scripts raise once their loss is NaN. But some log inf or a blank before any step.
        if problem and not (loss is not None and math.isnan(loss)):
            return Failure(problem)
        if loss is None or not math.isfinite(loss):
            return Measurement(math.nan)
        if self.setup and not reader.has_receipt:
            return Failure(
                f"Its output lacks the line in which {self.setup.path.name} confirms the first "
                "update, so it had no muP, or its stderr went elsewhere.",
                is_final=True,
            )
        return Measurement(loss, losses_given=count)

    def _attempt(self, inputs: Inputs, report: ReportLoss) -> Measurement | Failure:
        path, out = log_file(self.folder, inputs.key), self._new_out(inputs.key)
        files.prepare_folder(path.parent)
        port = str(_free_port())
        # Filled templates may hold secrets, and other nodes must see them.
        private = files.private_folder(self.folder.absolute() / JOBS)
        with (
            tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=private) as scratch,
            files.open_private(path, "ab") as log,
        ):
            words = self.command.write(
                Path(scratch), inputs.values | {"out": str(out), "port": port}
            )
            if self.setup:
                words = self.setup.prefix(Path(scratch), inputs.values) + words
            start = log.tell()
            log.write(f"mupkit: {out.name}: {shown_words(self.command, inputs.values)}\n".encode())
            outcome = self._outcome(*self._run(words, scratch, port, log, report), out)
            if isinstance(outcome, Failure):
                log.write(f"mupkit: {outcome.problem}\n".encode())
        with suppress(OSError):
            out.rmdir()  # if the command left it empty
        if isinstance(outcome, Failure):
            return Failure(outcome.problem, files.tail(path, start), outcome.is_final)
        return outcome

    def __call__(self, inputs: Inputs, report: ReportLoss) -> Measurement | Failure:
        try:
            return self._attempt(inputs, report)
        except MupkitError as error:
            # One node that lacks the program, or the disk, must not end the whole sweep.
            return Failure(str(error))
