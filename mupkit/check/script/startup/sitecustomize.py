"""Runs first in each Python process of a checked command. Starts the overlay, and the watcher.

It may run in a Python that lacks mupkit's requirements, and so imports the standard library only.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # `typing` would slow down every helper that a script starts
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, NoReturn

_FOLDER = os.environ.get("MUPKIT_WATCH", "")
_HERE = os.path.dirname(os.path.abspath(__file__))
_OVERLAY = os.path.join(os.path.dirname(_HERE), "overlay")
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _run(spec: Any) -> None:
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _load_package(name: str, folder: str) -> None:
    """Import a package by its path. The script's environment need not have mupkit installed."""
    if name not in sys.modules:
        _run(importlib.util.spec_from_file_location(name, f"{folder}/__init__.py"))


def _stop(what: str, error: Exception, advice: str) -> NoReturn:
    """End the process, which must not go on unguarded. Python ignores an exception from here."""
    try:
        with open(os.path.join(_FOLDER, "error.txt"), "w", encoding="utf-8") as file:
            cause = f"{type(error).__name__}: {error}"
            file.write(f"{what} cannot run in {sys.executable} ({cause}). {advice}")
    finally:
        os._exit(1)


def _start_watcher(torch: ModuleType) -> None:
    try:
        _load_package("mupkit", _PACKAGE)
        importlib.import_module("mupkit.check.script.script_watcher").start(_FOLDER)
    except Exception as error:
        _stop("The watcher", error, "Install mupkit in the script's environment.")


class _AfterImport:
    """An import finder that acts on a module once the script has imported it, in its own time."""

    def __init__(self, actions: dict[str, list[Callable[[ModuleType], None]]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions:
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            del loader.exec_module
            actions = self.actions.pop(name, [])
            if name == "torch":
                open(os.path.join(_FOLDER, "started"), "wb").close()
            execute(module)
            for action in actions:
                action(module)

        loader.exec_module = execute_and_act
        return spec


def _start_overlay() -> None:
    try:
        _load_package("_mupkit_overlay", _OVERLAY)
        router = importlib.import_module("_mupkit_overlay.router").Router(_FOLDER)
        actions = importlib.import_module("_mupkit_overlay.native").after_imports(router)
        router.install()
    except Exception as error:
        _stop("The guard of your files", error, "It needs Python 3.8 or later.")
    actions["torch"].append(_start_watcher)
    sys.meta_path.insert(0, _AfterImport(actions))


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which this file stands in front of."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        _run(spec)


if _FOLDER and __name__ == "sitecustomize":
    _start_overlay()
    _run_hidden_sitecustomize()
