"""What a run has done to the files, in one log that all its processes share."""

from __future__ import annotations

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

WEIGHTS = "weights"
"""A file in the run's folder, made once any process has built a parameter."""

# What becomes of a new file when the run ends.
EARLIER = "earlier"  # an earlier run of this check made it, and it stays
KEPT = "kept"  # data, a cache or a log
OUTPUT = "output"  # removed, since it may be a checkpoint
TEMPORARY = "temporary"  # removed, since it may be a lock
FOLDER = "folder"  # removed if it is empty


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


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
        self.length = 0
        self._descriptor = -1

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
        unread = os.fstat(self._descriptor).st_size - self.length
        fields = os.pread(self._descriptor, unread, self.length).split(b"\0")[:-1]
        for start in range(0, len(fields) - 2, 3):
            entry = fields[start : start + 3]
            self._apply(*map(os.fsdecode, entry))
            self.length += sum(map(len, entry)) + 3

    def _apply(self, kind: str, path: str, detail: str) -> None:
        if kind == "started":
            self.started = int(detail)
        elif kind == "diverted":
            self.diverted[path], self.origins[detail] = detail, path
            self.children.setdefault(os.path.dirname(path), set()).add(path)
        elif kind == "restored":
            self.diverted.pop(path, None)
        elif kind == "made":
            self.made[path] = detail
        elif kind == "removed":
            self.made.pop(path, None)
        elif kind == "held back":
            self.held_back.add(path)
        elif kind == "read":
            self.read.add(path)


_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")
_CACHE_WORDS = ("cache", ".triton", "torchinductor")
_CHECKPOINT_WORDS = ("checkpoint", "ckpt")


def _is_cache(path: str) -> bool:
    """Whether a path's name says so. That of the working folder, and above it, does not count."""
    name = os.path.relpath(path).lower()
    if any(word in name for word in _CHECKPOINT_WORDS):
        return False
    folders = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    if any(is_within(path, os.path.realpath(folder)) for folder in folders):
        return True
    return any(word in name for word in _CACHE_WORDS)


def fate_of(path: str, flags: int, run_folder: str) -> str:
    """For a file that is being written with these flags of `os.open`.

    What is written before there are any weights cannot be a checkpoint.
    """
    if flags & os.O_EXCL:
        return TEMPORARY
    if flags & os.O_APPEND or not os.path.exists(os.path.join(run_folder, WEIGHTS)):
        return KEPT
    return KEPT if _is_cache(path) else OUTPUT
