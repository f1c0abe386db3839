"""Keep a script's records, and reuse them when the user says that nothing has changed."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mupkit.check.record_files import load_record
from mupkit.check.record_writer import record_json, record_name, require_record_or_nothing
from mupkit.check.records import RunRecord
from mupkit.check.script.protocol import WatchRequest
from mupkit.errors import MupkitError
from mupkit.util import files
from mupkit.util.folders import Name
from mupkit.util.stored import Data, Versioned
from mupkit.version import __version__

_INDEX = "runs.json"


def _boosted_alike(record: RunRecord, request: WatchRequest) -> bool:
    """Whether a record skipped its warm-up by the factors that this check has settled on."""
    stored = record.watched.lr_boosts if record.watched else ()
    return all(ours == theirs for ours, theirs in zip(stored, request.lr_boosts, strict=False))


class _Run(Data):
    request: str
    """A digest of the command, where it ran, the steps, and mupkit's version."""
    checksum: str
    """The record's checksum."""


class _Index(Versioned):
    FORMAT = "script-runs"
    VERSION = 2

    runs: dict[Name, _Run] = {}


class Store:
    """A check's records. Without `resume`, the first new one removes an earlier check's."""

    def __init__(self, folder: Path, *, resume: bool) -> None:
        self.folder = files.prepare_folder(folder)
        path = folder / _INDEX
        self._stored = dict(_Index.load(path).runs) if path.exists() else {}
        self._reusable = dict(self._stored) if resume else {}
        self._current: dict[str, _Run] = {}
        self._reused = 0

    @staticmethod
    def _keys(command: Sequence[str], request: WatchRequest) -> tuple[str, str]:
        """Return a run's file name, and the digest that a stored run must match."""
        name = record_name(request.width, request.depth, request.seed)
        facts = [command, os.getcwd(), request.steps, __version__]
        if request.schedule_steps:
            facts.append(request.schedule_steps)
        return name, files.checksum(files.to_json(facts))

    def find(self, command: Sequence[str], request: WatchRequest) -> RunRecord | None:
        """Return a record to reuse, if any. Raise if another's file stands in this run's place."""
        name, key = self._keys(command, request)
        run = self._reusable.get(name)
        path = self.folder / name
        is_intact = run and path.exists() and files.checksum(path) == run.checksum
        record = load_record(path) if is_intact else None
        if run and record and run.request == key and _boosted_alike(record, request):
            self._current[name] = run
            self._reused += 1
            return record
        if name not in self._stored:
            require_record_or_nothing(path)
            if path.exists():
                raise MupkitError(f"{path} is not from this command. Choose another --out.")
        return None

    def add(self, command: Sequence[str], request: WatchRequest, record: RunRecord) -> None:
        name, key = self._keys(command, request)
        content = record_json(record)
        run = _Run(request=key, checksum=files.checksum(content))
        self._current[name] = self._reusable[name] = run
        self._save({name: content})

    def _save(self, contents: dict[str, bytes]) -> None:
        index = _Index(runs=self._reusable).to_json()
        stale = self._stored.keys() - self._reusable.keys()
        files.write_files(self.folder, {_INDEX: index} | contents, stale)
        self._stored = dict(self._reusable)

    def finish(self) -> None:
        """Leave only the records of this check, so that `--records` gives its verdict again."""
        self._reusable = dict(self._current)
        self._save({})

    def notes(self) -> Iterator[str]:
        if self._reused:
            yield (
                f"{self._reused} runs were not repeated, since --resume takes the script and all "
                "that it reads to be unchanged."
            )
