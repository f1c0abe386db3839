"""Where each path leads, and what each change does to the journal in place of an old file."""

from __future__ import annotations

import errno
import os
import stat

from .journal import (
    DIVERTED,
    EARLIER,
    FOLDER,
    HELD_BACK,
    MADE,
    OUTPUT,
    READ,
    REMOVED,
    RESTORED,
    TEMPORARY,
    Journal,
    fate_of,
    is_within,
)

LARGEST_COPY = 1 << 30
"""In bytes, of an old file that is opened for an update in place."""
_MOST_LINKS = 40


def is_exempt(path: str) -> bool:
    """Whether a path is the kernel's or Python's bytecode, which hold nobody's work."""
    is_bytecode = path.endswith(".pyc") or ".pyc." in os.path.basename(path)
    return is_bytecode or path.startswith(("/proc/", "/sys/"))


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _translate(path: str, table: dict[str, str]) -> str:
    """Replace the longest start of a path that is a key of the table."""
    head = path
    while head and head not in table:
        head = head.rpartition("/")[0]
    return table[head] + path[len(head) :] if head else path


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


class Place:
    """A path as the script sees it, and where it really is."""

    def __init__(self, seen: str, actual: str, is_detour: bool) -> None:
        self.seen, self.actual = seen, actual
        self.is_detour = is_detour
        """Whether the system would take the script's own path to something else."""


class FileView:
    """The files as the script sees them.

    Its methods run under the journal's lock, and with the system's own file functions.
    """

    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def _as_seen(self, actual: str) -> str:
        """Return the name by which the script knows an actual path."""
        is_own_name = _translate(actual, self.journal.diverted) == actual
        if is_own_name and not self._is_scratch(actual):
            return actual
        return _translate(actual, self.journal.origins)

    def find(self, path: str, start: str, follow: bool) -> Place:
        """Resolve a path from the actual folder `start`. `follow` is for a link at its end."""
        seen = "" if path.startswith("/") else self._as_seen(start).rstrip("/")
        pending = _parts(path)
        links = 0
        is_detour = False
        while True:
            actual = _translate(seen, self.journal.diverted)
            is_detour |= actual != seen
            if (pending or follow) and os.path.islink(actual) and not is_exempt(actual):
                links += 1
                if links > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                target = os.readlink(actual)
                seen = "" if target.startswith("/") else seen.rpartition("/")[0]
                pending = _parts(target) + pending
            elif pending and os.path.isdir(actual or "/"):
                part = pending.pop(0)
                seen = seen.rpartition("/")[0] if part == ".." else f"{seen}/{part}"
            else:  # with parts left over, the path leads nowhere, and the system will say so
                rest = "".join(f"/{part}" for part in pending)
                return Place(seen + rest or "/", actual + rest or "/", is_detour)

    def _is_scratch(self, actual: str) -> bool:
        return is_within(actual, self.journal.folder)

    def is_old(self, actual: str) -> bool:
        """Whether something is there that may have been there before the check."""
        made = self.journal.made
        if actual in made or self._is_scratch(actual) or is_exempt(actual):
            return False
        if not os.path.lexists(actual):
            return False
        status = os.lstat(actual)
        if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return False
        # Another program, such as a compiler, may have written into a folder that Python made.
        return not (os.path.dirname(actual) in made and status.st_mtime_ns > self.journal.started)

    def names_in(self, place: Place) -> list[str] | None:
        """Return a folder's listing, or None if the system's own is right."""
        diverted = self.journal.diverted
        children = self.journal.children.get(place.seen, ())
        changed = {os.path.basename(seen): diverted[seen] for seen in children if seen in diverted}
        if not (changed or place.is_detour):
            return None
        unchanged = [name for name in os.listdir(place.actual) if name not in changed]
        return unchanged + [name for name in changed if os.path.lexists(changed[name])]

    def _require_empty(self, place: Place) -> None:
        names = self.names_in(place)
        if names is None:
            names = os.listdir(place.actual)
        if names:
            raise _error(errno.ENOTEMPTY, place.seen)

    def _divert(self, place: Place, actual: str | None = None) -> Place:
        """Make the path lead to `actual`, or else to a stand-in that is yet to be made."""
        if self.is_old(place.actual):
            self.journal.add(HELD_BACK, place.actual)
        if actual is None:
            slot = os.path.join(self.journal.folder, "stand-ins", str(self.journal.length))
            os.makedirs(slot, exist_ok=True)
            actual = os.path.join(slot, os.path.basename(place.seen))
        self.journal.add(DIVERTED, place.seen, actual)
        return Place(place.seen, actual, True)

    def _note_made(self, actual: str, fate: str) -> None:
        if not (self._is_scratch(actual) or is_exempt(actual)):
            self.journal.add(MADE, actual, fate)

    def create(self, place: Place, flags: int = 0, is_folder: bool = False) -> Place:
        """Put a file, link or folder on record before it is made, so that a kill misses none."""
        if os.path.isdir(os.path.dirname(place.actual)) and not os.path.lexists(place.actual):
            fate = FOLDER if is_folder else fate_of(place.actual, flags, self.journal.folder)
            self._note_made(place.actual, fate)
        return place

    def _copy_up(self, place: Place, keeps_content: bool) -> Place:
        """Divert an old file to a stand-in, which is a copy of it or empty."""
        if keeps_content and os.path.getsize(place.actual) > LARGEST_COPY:
            raise PermissionError(
                f"mupkit check lets a script update only a copy of {place.seen}, which is too "
                "large to copy. Open it for reading only."
            )
        stand_in = self._divert(place)
        with open(stand_in.actual, "wb") as copy:
            if keeps_content:
                with open(place.actual, "rb") as original:
                    copy.writelines(iter(lambda: original.read(1 << 20), b""))
        return stand_in

    def open(self, place: Place, flags: int) -> Place:
        """Return what to open in its place, with these flags of `os.open`."""
        journal = self.journal
        actual = place.actual
        if flags & os.O_EXCL or not os.path.isfile(actual):
            return self.create(place, flags) if flags & os.O_CREAT else place
        is_old = self.is_old(actual)
        fate = journal.made.get(actual)
        if flags & os.O_TRUNC:
            if is_old:
                return self._copy_up(place, keeps_content=False)
            if fate not in (OUTPUT, TEMPORARY):
                self._note_made(actual, fate_of(actual, flags, journal.folder))
            return place
        if (is_old or fate == EARLIER) and not flags & os.O_WRONLY and actual not in journal.read:
            journal.add(READ, actual)
        if is_old and flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
            return self._copy_up(place, keeps_content=True)
        return place

    def remove(self, place: Place, is_folder: bool) -> None:
        os.lstat(place.actual)
        if _is_folder(place.actual) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, place.seen)
        if is_folder:
            self._require_empty(place)
        # A folder that looks empty may hold what was only said to be removed or moved.
        if self.is_old(place.actual) or (is_folder and os.listdir(place.actual)):
            self._divert(place)
            return
        (os.rmdir if is_folder else os.remove)(place.actual)
        self.journal.add(REMOVED, place.actual)
        if place.seen in self.journal.diverted:
            self._divert(place)  # the actual path may have another use

    def _require_room(self, source: Place, target: Place) -> None:
        """Raise what the system's own rename would."""
        os.lstat(source.actual)
        os.stat(os.path.dirname(target.actual) + "/")
        if is_within(target.seen, source.seen):
            raise _error(errno.EINVAL, target.seen)
        if os.path.lexists(target.actual):
            if _is_folder(source.actual) != _is_folder(target.actual):
                number = errno.EISDIR if _is_folder(target.actual) else errno.ENOTDIR
                raise _error(number, target.seen)
            if _is_folder(target.actual):
                self._require_empty(target)

    def _may_really_move(self, source: Place, target: Place) -> bool:
        """Whether the system's own rename would touch no old file and no diverted path."""
        journal = self.journal
        if self.is_old(source.actual) or self.is_old(target.actual):
            return False
        if self._is_scratch(source.actual) != self._is_scratch(target.actual):
            return False  # the run's folder may be on another device
        return not any(
            is_within(seen, place.seen) or is_within(actual, place.actual)
            for seen, actual in journal.diverted.items()
            for place in (source, target)
        )

    def _made_within(self, place: Place) -> dict[str, str]:
        made = self.journal.made
        paths = made if _is_folder(place.actual) else made.keys() & {place.actual}
        return {path: made[path] for path in paths if is_within(path, place.actual)}

    def _really_move(self, source: Place, target: Place) -> None:
        moved = {source.actual, *self._made_within(source)}
        for path in moved:
            new = target.actual + path[len(source.actual) :]
            fate = FOLDER if _is_folder(path) else fate_of(new, 0, self.journal.folder)
            self._note_made(new, fate)
        os.replace(source.actual, target.actual)
        for path in moved:
            self.journal.add(REMOVED, path)

    def rename(self, source: Place, target: Place) -> None:
        if source.seen == target.seen:
            os.lstat(source.actual)
            return
        self._require_room(source, target)
        if self._may_really_move(source, target):
            self._really_move(source, target)
            return
        # New files stay under names that the script has given up, and so are not to be kept.
        for path, fate in {**self._made_within(source), **self._made_within(target)}.items():
            if fate not in (FOLDER, EARLIER):
                self._note_made(path, TEMPORARY)
        before = dict(self.journal.diverted)
        for seen in before:
            if is_within(seen, source.seen) or is_within(seen, target.seen):
                self.journal.add(RESTORED, seen)
        for seen, actual in before.items():
            if is_within(seen, source.seen):
                self.journal.add(DIVERTED, target.seen + seen[len(source.seen) :], actual)
        self._divert(target, source.actual)
        self._divert(source)

    def link(self, source: Place, target: Place) -> None:
        """Link a file. An old one gets no real link, through which a write would reach it."""
        if os.path.lexists(target.actual):
            raise _error(errno.EEXIST, target.seen)
        self._require_room(source, target)
        if self.is_old(source.actual):
            self._divert(target, source.actual)
        else:
            os.link(source.actual, self.create(target).actual)
