"""Other programs than Python, whose changes to files no view can hold back.

`rm` and `mv` are found by way of PATH, so they can be stopped before they take an old file. A
shell's `>` cannot, and the report says so.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator

from .copy_on_write import FileView
from .journal import Journal, is_cache

GUARDED = ("rm", "mv")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_SECONDS_UNTIL_KILLED = 60


def is_shell(program: str) -> bool:
    return os.path.basename(program) in _SHELLS or program.endswith(".sh")


def _paths_taken(program: str, words: list[str]) -> list[str]:
    """Return the paths that a call would delete, move or replace."""
    end = words.index("--") if "--" in words else len(words)
    paths = [word for word in words[:end] if not word.startswith("-")] + words[end + 1 :]
    if program == "mv" and paths and os.path.isdir(paths[-1]):
        folder = paths.pop()
        paths += [os.path.join(folder, os.path.basename(path.rstrip("/"))) for path in paths]
    return paths


def _files_at(path: str) -> Iterator[str]:
    """Yield the real paths of the files at or under a path. A link leads to none."""
    if os.path.islink(path):
        return
    path = os.path.realpath(path)
    yield path
    for folder, _, names in os.walk(path):
        yield from (os.path.join(folder, name) for name in names)


def _is_earlier_work(path: str, view: FileView) -> bool:
    if os.path.islink(path) or not os.path.isfile(path) or is_cache(path):
        return False
    # What a shell has made during the check is in no journal.
    return view.is_old(path) and os.stat(path).st_ctime_ns < view.journal.started


def guard() -> None:
    """End the run if a call would take a file that is older than the check.

    The arguments are the run's folder, its file for errors, the program, and the program's own.
    """
    folder, error_file, program, *words = sys.argv[1:]
    view = FileView(Journal.load(folder))
    files = (file for path in _paths_taken(program, words) for file in _files_at(path))
    old = next((file for file in files if _is_earlier_work(file, view)), None)
    if old is None:
        return
    with open(os.path.join(folder, error_file), "w", encoding="utf-8", errors="replace") as file:
        file.write(
            f"It was stopped as it called {program} on {os.path.relpath(old)}, which existed "
            "before the check, and is as it was. Have the script work under {out}."
        )
    time.sleep(_SECONDS_UNTIL_KILLED)  # a shell would go on to its next line
    sys.exit(1)
