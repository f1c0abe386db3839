"""Inside the script's Python: import torch once, and fork for each run.

This runs from `sitecustomize`, before Python has looked at the script. A fork returns from there,
and Python goes on to run the script as it would in a new process.
"""

import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from itertools import takewhile
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from types import ModuleType
from typing import Any

from mupkit.check.script import protocol

_HARMLESS_DEVICES = ("/dev/null", "/dev/random", "/dev/urandom")


def _preload() -> None:
    # Asked in this way, CUDA's driver does not start.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch = importlib.import_module("torch")
    torch.optim.SGD([torch.zeros(1)], lr=1.0)  # the first optimizer imports half of torch
    importlib.import_module("mupkit.check.script.script_watcher")
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def _can_fork() -> bool:
    """Whether no thread runs, and no GPU's driver has started: neither would work in a fork."""
    files = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    devices = [file for file in files if file.startswith("/dev/") and file not in _HARMLESS_DEVICES]
    return threading.active_count() == 1 and not devices


def _surroundings() -> tuple[Any, ...]:
    """Return what importing torch depends on, beside the import path."""
    finders = list(takewhile(lambda finder: finder is not PathFinder, sys.meta_path))
    return dict(os.environ), os.sched_getaffinity(0), finders


def _is_shadowed(module: ModuleType) -> bool:
    """Whether the script's import path leads to another module of that name."""
    own = module.__spec__
    found = PathFinder.find_spec(own.name) if own and own.has_location else None
    return bool(own and found and found.origin and found.origin != own.origin)


def _package(name: str) -> str:
    return name.partition(".")[0]


class _Preloaded:
    """An import finder that keeps modules out of `sys.modules` until the script imports them.

    If the script has by then changed what the import would have found, the run is given up.
    """

    def __init__(
        self,
        names: list[str],
        variables: dict[str, str],
        folder: Path,
        on_import: Callable[[ModuleType], None],
    ) -> None:
        self.folder, self.on_import = folder, on_import
        self.variables = variables
        """Those that importing torch has set."""
        self.packages = {
            name: sys.modules[name]
            for name in names
            if "." not in name and name != "mupkit" and getattr(sys.modules[name], "__spec__", None)
        }
        self.hidden = {n: sys.modules.pop(n) for n in names if _package(n) in self.packages}
        sys.meta_path.insert(0, self)
        self.surroundings = _surroundings()

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self.packages or name not in self.hidden:
            return None
        own: Any = self.packages[name].__spec__
        spec = ModuleSpec(name, self, origin=own.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = own.submodule_search_locations
        return spec

    def create_module(self, spec: Any) -> None:
        """Let Python make a placeholder, which `exec_module` replaces."""

    def _give_up_if(self, differs: bool) -> None:
        if differs:
            (self.folder / protocol.NEEDS_NEW_PROCESS).touch()
            os._exit(1)

    def _reveal(self, package: str) -> None:
        self._give_up_if(package in sys.modules or _is_shadowed(self.packages[package]))
        for name in [name for name in self.hidden if _package(name) == package]:
            sys.modules[name] = self.hidden.pop(name)

    def exec_module(self, placeholder: ModuleType) -> None:
        package = placeholder.__name__
        del sys.modules[package]
        self._reveal(package)
        if package == "torch":
            self._give_up_if(_surroundings() != self.surroundings)
            for other in self.packages.keys() & self.hidden.keys():
                self._reveal(other)
            os.environ.update(self.variables)
            self.on_import(sys.modules["torch"])


def _become_run(channel: Connection, arguments: list[str], log: int) -> None:
    os.setsid()
    channel.send(os.getpid())
    channel.close()
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] = arguments
    sys.argv[1:] = arguments
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Python's own generator does this after a fork


def _fork_on_request(channel: Connection) -> str:
    """Return only in a fork, with the folder of its run."""
    while True:
        try:
            folder, arguments = channel.recv()
            log = recv_handle(channel)
            if not (run := os.fork()):
                _become_run(channel, arguments, log)
                return str(folder)
            os.close(log)
            channel.send(os.waitstatus_to_exitcode(os.waitpid(run, 0)[1]))
        except (EOFError, OSError):  # mupkit is gone
            os._exit(0)


def serve(descriptor: int, earlier: set[str], on_import: Callable[[ModuleType], None]) -> str:
    """Tell mupkit how many arguments the script has, and serve runs. Return only in a run.

    `earlier` has the modules that a new process would have too.
    """
    channel = Connection(descriptor)
    environment = dict(os.environ)
    _preload()
    if "torch" in earlier or not _can_fork():
        os._exit(0)
    variables = dict(os.environ.items() - environment.items())
    preloaded = [name for name in sys.modules if name not in earlier]
    gc.freeze()
    channel.send(len(sys.argv) - 1)
    folder = _fork_on_request(channel)
    os.environ.clear()
    os.environ.update(environment | {protocol.VARIABLE: folder})
    _Preloaded(preloaded, variables, Path(folder), on_import)
    return folder
