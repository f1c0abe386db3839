"""Runs first in each Python process of a checked command, and starts the watcher with torch.

It may run in a Python that lacks mupkit's requirements, and so imports the standard library only.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # `typing` would slow down every helper that a script starts
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_FOLDER = os.environ.get("MUPKIT_WATCH", "")
_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _note_opened_files() -> None:
    """A record is reused only while every file that went into it is unchanged."""
    log, noted = os.path.join(_FOLDER, "opened"), set()

    def append(entry: bytes) -> None:
        try:
            with open(log, "ab", buffering=0) as file:
                file.write(entry)
        except OSError:
            pass  # the run is over, and its folder gone

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(args[0], (str, bytes)) and args[0] != log:
            mode = b"w" if args[2] & (os.O_WRONLY | os.O_RDWR) else b"r"
            entry = mode + os.fsencode(os.path.abspath(args[0])) + b"\0"
            if entry not in noted:
                noted.add(entry)
                append(entry)

    sys.addaudithook(hook)


def _run(spec: Any) -> None:
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _start_watcher() -> None:
    try:
        if "mupkit" not in sys.modules:  # the script's environment need not have it installed
            _run(importlib.util.spec_from_file_location("mupkit", f"{_PACKAGE}/__init__.py"))
        importlib.import_module("mupkit.check.script.inside").start(_FOLDER)
    except Exception as error:
        with open(os.path.join(_FOLDER, "error.txt"), "w", encoding="utf-8") as file:
            file.write(
                f"The watcher cannot run in {sys.executable} ({type(error).__name__}: {error}). "
                "Install mupkit in the script's environment."
            )
        os._exit(1)


class _AfterTorch:
    """An import finder. The script imports torch when it likes, after its own settings."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            del loader.exec_module
            sys.meta_path.remove(self)
            open(os.path.join(_FOLDER, "started"), "wb").close()
            execute(module)
            _start_watcher()

        loader.exec_module = execute_and_watch
        return spec


def _run_hidden_sitecustomize() -> None:
    """The environment may have one of its own, which this file stands in front of."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        _run(spec)


if _FOLDER and __name__ == "sitecustomize":
    _note_opened_files()
    sys.meta_path.insert(0, _AfterTorch())
    _run_hidden_sitecustomize()
