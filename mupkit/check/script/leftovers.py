"""Clear away what a run wrote, and say what the runs of a check did to the files."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from mupkit.check.script.overlay.journal import Journal

_MOST_LISTED = 24


def short_path(path: str) -> Path:
    """Return a path from the working folder, or from home, if it lies in either."""
    for folder, name in ((Path.cwd(), ""), (Path(os.path.expanduser("~")), "~")):
        if Path(path).is_relative_to(folder):
            return name / Path(path).relative_to(folder)
    return Path(path)


def _listed(paths: Collection[str], scrub: Callable[[str], str]) -> str:
    """Name each path. Where there are many, the deepest are counted by their folders."""
    short = sorted(map(short_path, paths), key=lambda path: (len(path.parts), path))
    for depth in range(max(1, len(short[-1].parts)), 0, -1):
        groups = defaultdict(list)
        for path in short:
            groups[Path(*path.parts[:depth])].append(path)
        if len(groups) <= _MOST_LISTED:
            break
    names = [
        scrub(str(group[0])) if len(group) == 1 else f"{scrub(str(folder))}/ ({len(group)} files)"
        for folder, group in groups.items()
    ]
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


class Leftovers:
    """Follows the files through all the runs of one check."""

    def __init__(self) -> None:
        self._started = time.time_ns()
        self._kept: set[str] = set()
        self._removed: set[str] = set()
        self._held_back: set[str] = set()
        self.ran_shell = False

    @property
    def paths(self) -> set[str]:
        return self._kept | self._removed | self._held_back

    def begin_run(self, folder: Path) -> None:
        Journal.begin(str(folder), self._started, self._kept)

    def end_run(self, folder: Path) -> Journal:
        """Remove a run's outputs once all its processes are dead, and return its journal."""
        journal = Journal.load(str(folder))
        # A draft that the script renamed is known by its new name, though it never moved.
        removed = {journal.origins.get(path, path) for path in journal.remove_outputs()}
        self._removed |= removed - journal.held_back
        self._kept = set(filter(os.path.lexists, journal.made))
        self._held_back |= journal.held_back
        self.ran_shell |= journal.ran_shell
        return journal

    def notes(self, scrub: Callable[[str], str] = str) -> Iterator[str]:
        """Yield what the report says of the files. `scrub` takes secrets out of a path."""
        if self._held_back:
            yield (
                "Held back: the script tried to change or delete these, and they are as they "
                f"were: {_listed(self._held_back, scrub)}."
            )
        if self._removed:
            yield f"Created, and removed after each run: {_listed(self._removed, scrub)}."
        if kept := [path for path in self._kept if not os.path.isdir(path)]:
            yield f"Created, and left in place: {_listed(kept, scrub)}."
        if self.ran_shell:
            yield (
                "Not held back, and not listed: what the command's shell wrote with `>`, or with "
                "other programs than Python."
            )
