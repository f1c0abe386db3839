"""Output folders: one run at a time, which replaces or removes only what it has on record."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Annotated

from filelock import FileLock, Timeout
from pydantic import AfterValidator

from mupkit.errors import MupkitError
from mupkit.util import files
from mupkit.util.stored import Versioned

RUNS = Path("plots", "runs")
"""Where results go, unless the user says."""
Record = Mapping[str, Collection[str]]
"""By file name, the checksums that mupkit may have left there; with none, any content is ours."""


def _inside(name: str) -> str:
    """Return a file's name. Raise if it leads out of its folder."""
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise ValueError("the name leads out of the folder")
    return name


Name = Annotated[str, AfterValidator(_inside)]


@contextmanager
def locked(folder: Path, name: str = "mupkit", wait: float = 0) -> Iterator[None]:
    """Hold a folder's lock. The system frees it when its process dies, so a kill leaves none."""
    path = folder / f".{name}.lock"
    lock = FileLock(path)
    with files.writing(folder):
        try:
            lock.acquire(timeout=wait)
        except Timeout as error:
            raise MupkitError(
                f"{folder} is in use by another run. Wait for it, or choose another --out."
            ) from error
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


def content_checksum(name: str, content: bytes | Path) -> str:
    """Return a file's checksum. A table's ignores its line endings and its encoding."""
    if not name.endswith(".csv"):
        return files.checksum(content)
    text = content.decode() if isinstance(content, bytes) else files.read_text(content)
    return files.checksum("\n".join(text.strip().splitlines()).encode())


def checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Return the `content_checksum` of each of these files."""
    with ThreadPoolExecutor() as pool:
        values = pool.map(lambda name: content_checksum(name, folder / name), names)
        return dict(zip(names, values, strict=True))


def names_in(folder: Path, *patterns: str) -> list[str]:
    """Return the relative names of the files that match any of the globs."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def obstacle(folder: Path, name: str, record: Record) -> str | None:
    """Return why a file must not be replaced, or None if it may be."""
    if not os.path.lexists(folder / name):
        return None
    if name not in record:
        return f"mupkit has no record of writing its {name}"
    if record[name] and content_checksum(name, folder / name) not in record[name]:
        return f"its {name} was edited or damaged after mupkit wrote it"
    return None


def require_ours(folder: Path, names: Iterable[str], record: Record) -> None:
    """Raise if any of these files must not be replaced."""
    for name in names:
        if reason := obstacle(folder, name, record):
            raise MupkitError(
                f"Cannot write to {folder}: {reason}. Move that away, or choose another folder."
            )


class _RecordFile(Versioned):
    FORMAT = "files"

    checksums: dict[Name, list[str]]


class OutputFolder:
    """A folder, with the record of which files in it are mupkit's.

    A file goes on record before it is put in place, so a kill leaves none unaccounted for.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.draft = path / ".mupkit-draft"  # a fixed name, under which every rank can write
        self._file = path / "mupkit_files.json"
        self.record = _RecordFile.load(self._file).checksums if self._file.exists() else {}

    def _update(self, entries: Mapping[str, list[str]]) -> None:
        self.record |= entries
        _RecordFile(checksums=self.record).save(self._file)

    def require_ours(self, names: Iterable[str]) -> None:
        require_ours(self.path, names, self.record)

    def claim(self, names: Iterable[str]) -> None:
        """Record files that change in place."""
        self._update({name: [] for name in names})

    def adopt(self, names: Collection[str]) -> None:
        """Record files, as they are, that are known to be mupkit's."""
        self._update({name: [value] for name, value in checksums(self.path, names).items()})

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yield an empty `draft` folder, in which to lay files out for `publish`."""
        shutil.rmtree(self.draft, ignore_errors=True)
        try:
            with files.writing(self.path):
                self.draft.mkdir()
                yield self.draft
        finally:
            shutil.rmtree(self.draft, ignore_errors=True)

    def publish(self) -> dict[str, str]:
        """Move the draft's files into place, and return their checksums."""
        new = checksums(self.draft, names_in(self.draft, "**/*"))
        self.require_ours(new)
        files.flush(self.draft)
        self._update({name: [*self.record.get(name, ()), new[name]] for name in new})
        for name in new:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.draft / name, self.path / name)
        self._update({name: [value] for name, value in new.items()})
        return new

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Draft and publish small files."""
        with self.drafting() as draft:
            for name, content in contents.items():
                (draft / name).write_bytes(content)
            self.publish()

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of the files that are on record, and the folders that this empties."""
        for name in self.record.keys() & names:
            with files.writing(self.path):
                (self.path / name).unlink(missing_ok=True)
            del self.record[name]
            with suppress(OSError):
                for parent in PurePath(name).parents[:-1]:
                    (self.path / parent).rmdir()
        self._update({})


def replace_outputs(
    folder: Path, contents: Mapping[str, bytes], marker: str, alternatives: Iterable[str] = ()
) -> None:
    """Write a command's small files in place of those that the same command left there.

    Commands share file names, and a run may need its own plan.json to resume. `marker` is a file
    that only this command writes. `alternatives` are those that it writes for other input.
    """
    with locked(files.prepare_folder(folder)), files.reading(folder):
        output = OutputFolder(folder)
        earlier = output.record.keys() & {*contents, *alternatives}
        if earlier and marker not in earlier:
            raise MupkitError(
                f"{folder} holds the {', '.join(sorted(earlier))} of another command. Choose "
                "another --out."
            )
        stale = earlier - contents.keys()
        present = {name: (folder / name).read_bytes() for name in names_in(folder, *contents)}
        if stale or present != contents:
            output.require_ours(sorted({*stale, *contents}))
            output.write(contents)
            output.remove(stale)
