"""Runs first in each Python process of a checked command. Starts the overlay, and the watcher.

It may run in any Python from 3.8, and so imports the standard library only.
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

    Actions = dict[str, list[Callable[[ModuleType], None]]]

_HERE = os.path.dirname(os.path.abspath(__file__))
_OVERLAY = os.path.join(os.path.dirname(_HERE), "overlay")
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_folder = os.environ.get("MUPKIT_WATCH", "")


def _run(spec: Any) -> None:
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _load_package(name: str, folder: str) -> None:
    """Import a package by its path. The script's environment need not have mupkit installed."""
    if name not in sys.modules:
        _run(importlib.util.spec_from_file_location(name, f"{folder}/__init__.py"))


def _stop(what: str, error: Exception, advice: str) -> NoReturn:
    """End the process, which must not go on unguarded. Python ignores an exception from here."""
    message = f"{what} cannot run in {sys.executable} ({type(error).__name__}: {error}). {advice}"
    try:
        print(message, file=sys.stderr, flush=True)
        if _folder:
            with open(os.path.join(_folder, "error.txt"), "w", encoding="utf-8") as file:
                file.write(message)
    finally:
        os._exit(1)


def _call(module: str, function: str, *args: Any) -> Any:
    """Call a function of mupkit's."""
    try:
        _load_package("mupkit", _PACKAGE)
        return getattr(importlib.import_module(f"mupkit.check.{module}"), function)(*args)
    except Exception as error:
        _stop("The watcher", error, "It needs Python 3.10 and torch 2.3, or later ones.")


def _note_import() -> None:
    if _folder:
        open(os.path.join(_folder, "started"), "wb").close()


def _start_watcher(torch: ModuleType) -> None:
    _note_import()
    _call("script.script_watcher", "start", _folder)


class _AfterImport:
    """An import finder that acts on a module once the script has imported it, in its own time."""

    def __init__(self, actions: Actions) -> None:
        self.actions = actions
        self.asked: set[str] = set()
        """The modules for which it is asking the other finders."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions or name in self.asked:
            return None
        self.asked.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.asked.remove(name)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            loader.exec_module = execute
            actions = self.actions.pop(name, [])
            if name == "torch":
                _note_import()
            execute(module)
            for action in actions:
                action(module)

        loader.exec_module = execute_and_act
        return spec


def _act_after_imports(actions: Actions) -> None:
    # The environment's .pth files have run, and may have imported torch.
    for name in [name for name in actions if name in sys.modules]:
        for action in actions.pop(name):
            action(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(actions))


def _start_overlay() -> tuple[Any, Actions]:
    """Return the overlay's router, and what it needs done after imports."""
    try:
        _load_package("_mupkit_overlay", _OVERLAY)
        router = importlib.import_module("_mupkit_overlay.router").Router(_folder)
        actions = importlib.import_module("_mupkit_overlay.native").after_imports(router)
        router.install()
    except Exception as error:
        _stop("The guard of your files", error, "It needs Python 3.8 or later.")
    return router, actions


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which this file stands in front of."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        _run(spec)


def _serve_forks(channel: int) -> None:
    """Return only in a fork, whose Python then runs the script."""
    global _folder
    router, actions = _start_overlay()
    _act_after_imports(actions)
    _folder = _call("script.fork_server", "serve", channel, set(sys.modules), _start_watcher)
    router.begin_run(_folder)


def _main() -> None:
    if channel := os.environ.pop("MUPKIT_SERVE_FORKS", None):
        _serve_forks(int(channel))
    elif _folder:
        _, actions = _start_overlay()
        actions["torch"].append(_start_watcher)
        _act_after_imports(actions)
    elif request := os.environ.get("MUPKIT_OBSERVE"):
        _act_after_imports({"torch": [lambda _: _call("watch.api", "observe_process", request)]})
    _run_hidden_sitecustomize()


if __name__ == "sitecustomize":
    _main()
