"""Keep a script's records, and reuse each for as long as nothing that went into it has changed."""

import importlib.util
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mupkit import __version__, files
from mupkit.check.record_files import record_name, require_record_or_nothing
from mupkit.check.records import RunRecord
from mupkit.check.script.process import Outcome
from mupkit.check.script.protocol import Request
from mupkit.errors import MupkitError
from mupkit.folders import Name
from mupkit.stored import Data, Versioned

_INDEX = "runs.json"
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_SHELL_VARIABLES = {"_", "OLDPWD", "SHLVL", "COLUMNS", "LINES"}

Stamp = tuple[int, int]
"""A file's size, and the time of its last change."""


def _stamp(path: str) -> Stamp | None:
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns
    return None


def _files_named(command: Sequence[str]) -> Iterator[str]:
    yield shutil.which(command[0]) or command[0]
    for word in command[1:]:
        yield from map(os.path.abspath, {word, word.partition("=")[2] or word})


def _inputs(command: Sequence[str], outcome: Outcome) -> dict[str, Stamp]:
    """The files that a run read and did not write."""
    # One that the command names, and that changed as it ran, is a shell's output.
    named = {path: _stamp(path) for path in _files_named(command)}
    read = {path for path, stamp in named.items() if stamp and stamp[1] < outcome.started}
    written: set[str] = set()
    for entry in map(os.fsdecode, filter(None, outcome.opened.split(b"\0"))):
        path = entry[1:]
        with suppress(ValueError):
            path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
        (read if entry[0] == "r" else written).add(path)
    stamps = {path: _stamp(path) for path in read - written if not path.startswith(_SYSTEM)}
    return {path: stamp for path, stamp in sorted(stamps.items()) if stamp}


def _digest(value: object) -> str:
    return files.checksum(files.to_json(value))


def _boosted_alike(record: RunRecord, request: Request) -> bool:
    """A check that now starts at another size may skip its warm-up by other factors."""
    stored = record.watched.lr_boosts if record.watched else ()
    return all(ours == theirs for ours, theirs in zip(stored, request.lr_boosts, strict=False))


class _Run(Data):
    request: str
    """A digest of the command, where it ran, the steps, and mupkit's version."""
    environment: str
    """A digest, since the variables may hold secrets."""
    checksum: str
    """Of the record."""


class _Index(Versioned):
    FORMAT = "script-runs"

    runs: dict[Name, _Run] = {}
    inputs: dict[str, Stamp] = {}
    """The files that any of the runs read."""
    finished: bool = False


class Store:
    """An unfinished check is taken up in any environment, as from another login or job."""

    def __init__(self, folder: Path) -> None:
        self.folder, path = files.prepare_folder(folder), folder / _INDEX
        index = _Index.load(path) if path.exists() else _Index()
        variables = sorted(item for item in os.environ.items() if item[0] not in _SHELL_VARIABLES)
        self._environment = _digest(variables)
        self._stored, self._inputs = dict(index.runs), dict(index.inputs)
        self._reusable = dict(index.runs)
        if any(_stamp(path) != stamp for path, stamp in index.inputs.items()):
            self._reusable, self._inputs = {}, {}
        elif index.finished:
            runs = index.runs.items()
            self._reusable = {k: run for k, run in runs if run.environment == self._environment}
        self._current: dict[str, _Run] = {}
        self.reused: list[_Run] = []

    @staticmethod
    def _keys(command: Sequence[str], request: Request) -> tuple[str, str]:
        name = record_name(request.width, request.depth, request.seed)
        return name, _digest([command, os.getcwd(), request.steps, __version__])

    def find(self, command: Sequence[str], request: Request) -> RunRecord | None:
        name, key = self._keys(command, request)
        run, path = self._reusable.get(name), self.folder / name
        is_intact = run and path.exists() and files.checksum(path) == run.checksum
        record = RunRecord.load(path) if is_intact else None
        if run and record and run.request == key and _boosted_alike(record, request):
            self._current[name] = run
            self.reused.append(run)
            return record
        if name not in self._stored:
            require_record_or_nothing(path)
            if path.exists():
                raise MupkitError(f"{path} is not from this command. Choose another --out.")
        return None

    def add(self, command: Sequence[str], request: Request, outcome: Outcome) -> None:
        name, key = self._keys(command, request)
        content = outcome.record.to_json()
        run = _Run(request=key, environment=self._environment, checksum=files.checksum(content))
        # An input's first stamp stays, so that an edit in the middle of a check shows.
        self._inputs = _inputs(command, outcome) | self._inputs
        self._current[name] = self._reusable[name] = run
        self._save({name: content}, finished=False)

    def _save(self, contents: dict[str, bytes], finished: bool) -> None:
        index = _Index(runs=self._reusable, inputs=self._inputs, finished=finished)
        files.write_files(self.folder, {_INDEX: index.to_json()} | contents)
        for name in self._stored.keys() - self._reusable.keys():
            (self.folder / name).unlink(missing_ok=True)
        self._stored = dict(self._reusable)

    def finish(self) -> None:
        """Leave only the records of this check, so that `--records` gives its verdict again."""
        current = {"environment": self._environment}
        self._reusable = {key: run.model_copy(update=current) for key, run in self._current.items()}
        self._save({}, finished=True)

    def notes(self) -> Iterator[str]:
        if self.reused:
            yield (
                f"{len(self.reused)} runs were not repeated, since the command and the files that "
                f"Python read are unchanged. To repeat them, remove {self.folder}."
            )
        if any(run.environment != self._environment for run in self.reused):
            yield "Some of those ran with other environment variables than are set now."
