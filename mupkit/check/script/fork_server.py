"""Inside the script's Python: import torch once, and fork for each run.

This runs from `sitecustomize`, before Python has looked at the script. A fork returns from there,
and Python goes on to run the script as it would in a new process.
"""

import copy
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import PathFinder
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


def _surroundings() -> tuple[dict[str, str], set[int]]:
    """Return what torch reads as it is imported."""
    return dict(os.environ), os.sched_getaffinity(0)


def _is_shadowed(name: str, module: ModuleType) -> bool:
    """Whether the script's import path leads to another module of that name."""
    own = getattr(module, "__spec__", None)
    if "." in name or name == "mupkit" or not (own and own.has_location):
        return False
    found = PathFinder.find_spec(name)
    return bool(found and found.origin and not os.path.samefile(found.origin, own.origin))


class _LateTorch:
    """Keeps torch out of `sys.modules` until the script imports it.

    If the script has by then changed what that import depends on, the run is given up.
    """

    def __init__(
        self,
        preloaded: dict[str, ModuleType],
        variables: dict[str, str],
        folder: Path,
        on_import: Callable[[ModuleType], None],
    ) -> None:
        self.preloaded, self.folder, self.on_import = preloaded, folder, on_import
        self.variables = variables
        """Those that importing torch has set."""
        self.surroundings = _surroundings()
        self.hidden = {n: sys.modules.pop(n) for n in preloaded if n.partition(".")[0] == "torch"}

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "torch":
            return None
        spec: Any = copy.copy(self.hidden["torch"].__spec__)
        spec.loader = self
        return spec

    def create_module(self, spec: Any) -> None:
        """Let Python make a placeholder, which `exec_module` replaces."""

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.meta_path.remove(self)
        sys.modules.update(self.hidden)
        modules = self.preloaded.items()
        is_replaced = any(sys.modules.get(n) is not m or _is_shadowed(n, m) for n, m in modules)
        if is_replaced or _surroundings() != self.surroundings:
            (self.folder / protocol.NEEDS_NEW_PROCESS).touch()
            os._exit(1)
        os.environ.update(self.variables)
        self.on_import(self.hidden["torch"])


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


def serve(descriptor: int, on_import: Callable[[ModuleType], None]) -> str:
    """Tell mupkit how many arguments the script has, and serve runs. Return only in a run."""
    channel = Connection(descriptor)
    environment, earlier = dict(os.environ), set(sys.modules)
    _preload()
    if "torch" in earlier or not _can_fork():
        os._exit(0)
    variables = dict(os.environ.items() - environment.items())
    preloaded = {name: module for name, module in sys.modules.items() if name not in earlier}
    gc.freeze()
    channel.send(len(sys.argv) - 1)
    folder = _fork_on_request(channel)
    os.environ.clear()
    os.environ.update(environment | {protocol.VARIABLE: folder})
    sys.meta_path.insert(0, _LateTorch(preloaded, variables, Path(folder), on_import))
    return folder
