"""What a run has done to the files, and which new ones may stay: one log for all its processes."""

from __future__ import annotations

import fcntl
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

WEIGHTS = "weights"
"""A file in the run's folder, made once any process has built a parameter."""

# What becomes of a new file when the run ends.
EARLIER = "earlier"  # an earlier run of this check made it, and it stays
KEPT = "kept"  # data, a cache or a log
OUTPUT = "output"  # removed, since it may be a checkpoint
TEMPORARY = "temporary"  # removed, since it may be a lock
FOLDER = "folder"  # removed if it is empty


# The kinds of entry, each with its detail.
STARTED = "started"  # when the check began
DIVERTED = "diverted"  # where the path leads from now on
RESTORED = "restored"  # none: the path leads to itself again
MADE = "made"  # the new file's fate
REMOVED = "removed"  # none
HELD_BACK = "held back"  # none: the script tried to change this old file
READ = "read"  # none
SHELL = "shell"  # none, and no path: a shell was started

_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")
_CACHE_WORDS = ("cache", ".triton", "torchinductor")
_CHECKPOINT_WORDS = ("checkpoint", "ckpt")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def is_cache(path: str) -> bool:
    """Whether a path's name says that it is a cache. The working folder's name does not count."""
    name = os.path.relpath(path).lower()
    if any(word in name for word in _CHECKPOINT_WORDS):
        return False
    folders = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    if any(is_within(path, os.path.realpath(folder)) for folder in folders):
        return True
    return any(word in name for word in _CACHE_WORDS)


def fate_of(path: str, flags: int, run_folder: str) -> str:
    """Return the fate of a file that is being written with these flags of `os.open`.

    What is written before there are any weights cannot be a checkpoint.
    """
    if flags & os.O_EXCL:
        return TEMPORARY
    if flags & os.O_APPEND or not os.path.exists(os.path.join(run_folder, WEIGHTS)):
        return KEPT
    return KEPT if is_cache(path) else OUTPUT


class Journal:
    """Entries are a kind, a path and a detail. Paths are absolute, and hold no symbolic link."""

    def __init__(self, folder: str) -> None:
        self.folder = os.path.realpath(folder)
        self.started = 0
        """When the check began, in nanoseconds."""
        self.diverted: dict[str, str] = {}
        """By the path that the script uses, the actual one. If nothing is there, it is deleted."""
        self.origins: dict[str, str] = {}
        """The reverse of `diverted`."""
        self.children: dict[str, set[str]] = {}
        """By folder, the paths in it that are or were diverted."""
        self.made: dict[str, str] = {}
        """New files and folders, each with its fate."""
        self.held_back: set[str] = set()
        self.read: set[str] = set()
        """Files that were opened for reading, and that this run did not write."""
        self.ran_shell = False
        self.length = 0
        self._descriptor = -1

    @classmethod
    def begin(cls, folder: str, started: int, earlier: Iterable[str]) -> None:
        """Start a run's journal. What `earlier` runs of the check made is no file of the user's."""
        journal = cls(folder)
        with journal.locked():
            journal.add(STARTED, detail=str(started))
            for path in earlier:
                journal.add(MADE, path, FOLDER if os.path.isdir(path) else EARLIER)

    @classmethod
    def load(cls, folder: str) -> Journal:
        journal = cls(folder)
        with journal.locked():
            return journal

    def remove_outputs(self) -> set[str]:
        """Delete, one by one, the new files that the next run must not see. Return their paths."""
        removed = set()
        for path in sorted(self.made, reverse=True):  # a folder's files come before the folder
            with suppress(OSError):
                if self.made[path] == FOLDER:
                    os.rmdir(path)
                elif self.made[path] in (OUTPUT, TEMPORARY):
                    os.remove(path)
                    removed.add(path)
        return removed

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out, and catch up with their entries."""
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        descriptor = os.open(os.path.join(self.folder, "journal"), flags, 0o600)
        try:
            if not sys.is_finalizing():  # by then, a daemon thread may have died with the lock
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._descriptor = descriptor
            self._catch_up()
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child would keep it open
            os.close(descriptor)

    def add(self, kind: str, path: str = "", detail: str = "") -> None:
        """Append an entry, inside `locked`."""
        entry = os.fsencode(f"{kind}\0{path}\0{detail}\0")
        if os.write(self._descriptor, entry) < len(entry):
            raise OSError(f"mupkit cannot write to {self.folder}. Is the disk full?")
        self._catch_up()

    def _catch_up(self) -> None:
        """Apply the whole entries that were written since the last look."""
        unread = os.fstat(self._descriptor).st_size - self.length
        fields = os.pread(self._descriptor, unread, self.length).split(b"\0")[:-1]
        for start in range(0, len(fields) - 2, 3):
            entry = fields[start : start + 3]
            self._apply(*map(os.fsdecode, entry))
            self.length += sum(map(len, entry)) + 3

    def _apply(self, kind: str, path: str, detail: str) -> None:
        if kind == STARTED:
            self.started = int(detail)
        elif kind == DIVERTED:
            self.diverted[path] = detail
            self.origins[detail] = path
            self.children.setdefault(os.path.dirname(path), set()).add(path)
        elif kind == RESTORED:
            self.diverted.pop(path, None)
        elif kind == MADE:
            self.made[path] = detail
        elif kind == REMOVED:
            self.made.pop(path, None)
        elif kind == HELD_BACK:
            self.held_back.add(path)
        elif kind == READ:
            self.read.add(path)
        elif kind == SHELL:
            self.ran_shell = True
