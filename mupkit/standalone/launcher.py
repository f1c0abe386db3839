"""The command line: run a command so that each of its Pythons installs this file."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from mupkit.errors import MupkitError
from mupkit.standalone.plan import CONSTANTS

OPTIONS = ("width", "init_scale", "embedding_mult", "attention_mult", "output_mult")
# It waits for the script's own import of torch, before which a script may set variables.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys

def run(spec):
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

def install():
    try:
        os.remove(os.path.join(FOLDER, "waiting"))
    except OSError:  # another process came first
        pass
    if "mup_setup" not in sys.modules:
        run(importlib.util.spec_from_file_location("mup_setup", FILE))

class AfterTorch:
    is_asking = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.is_asking:
            return None
        self.is_asking = True
        spec = importlib.util.find_spec(name)
        self.is_asking = False
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), install())
        return spec

os.environ.update(VARIABLES)
sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
own = importlib.machinery.PathFinder.find_spec("sitecustomize")
if own:
    run(own)
if "torch" in sys.modules:
    install()
else:
    sys.meta_path.insert(0, AfterTorch())
"""
_NEVER_ENTERED = (
    "mup_setup: no Python imported torch under this file, so whatever trained has no muP. It gets "
    "in through PYTHONPATH, which the command must keep. Start it inside the container or the "
    "queue's job, or put `import mup_setup; mup_setup.install()` into the script."
)


def read_options(given: dict[str, float | None]) -> dict[str, float]:
    """Return the options that are set: as given, or else by a variable such as MUP_OUTPUT_MULT."""
    options = {}
    for name in dict.fromkeys([*given, *OPTIONS]):
        value = given.get(name)
        text = os.environ.get(f"MUP_{name.upper()}") if value is None else str(value)
        if name not in OPTIONS:
            raise MupkitError(f"There is no option {name}. There are {', '.join(OPTIONS)}.")
        if not text:
            continue
        number = math.nan
        with contextlib.suppress(ValueError):
            number = float(text)
        if not 0 < number < math.inf:
            raise MupkitError(f"{name} must be a number above zero, not {text!r}.")
        if name == "width" or name in CONSTANTS:
            options[name] = number
        elif number != 1:
            raise MupkitError(f"This plan cannot take {name}. The top of its file says why.")
    return options


def _write_startup(file: Path, options: dict[str, float]) -> Path:
    """Return a new folder for PYTHONPATH. Other nodes must see it, so it is beside the file.

    It holds the options too, since DeepSpeed passes few variables on to other nodes.
    """
    parent = file.parent if os.access(file.parent, os.W_OK) else os.environ.get("TMPDIR")
    if not parent:
        raise MupkitError(f"Cannot write to {file.parent}. Set TMPDIR to a folder on all nodes.")
    folder = Path(tempfile.mkdtemp(prefix=".mup_startup-", dir=parent)).resolve()
    if os.pathsep in str(folder):
        folder.rmdir()
        raise MupkitError(f"PYTHONPATH cannot hold {parent}. Move this file to another folder.")
    variables = {f"MUP_{name.upper()}": repr(value) for name, value in options.items()}
    values = str(folder), str(file), {**variables, "MUP_INSTALL": "1"}
    text = f"FOLDER, FILE, VARIABLES = {values!a}\n{_SITECUSTOMIZE}"
    (folder / "sitecustomize.py").write_text(text)
    return folder


def _run(command: list[str], folder: Path) -> int:
    """Run the command as a child that gets this process's signals, and dies with it."""

    def die_with_parent() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(1, signal.SIGKILL)

    (folder / "waiting").touch()
    child = subprocess.Popen(command, preexec_fn=die_with_parent, close_fds=False)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: child.send_signal(number))
    if os.isatty(0):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to both
    status = child.wait()
    if status == 0 and (folder / "waiting").exists():
        sys.exit(_NEVER_ENTERED)  # the folder stays, since a queued job may yet need it
    shutil.rmtree(folder, ignore_errors=True)
    return status if status >= 0 else 128 - status


def launch(file: str, words: list[str]) -> int:
    """Run `[options] -- COMMAND`, and return the command's exit status."""
    parser = argparse.ArgumentParser(usage="%(prog)s [options] -- COMMAND", allow_abbrev=False)
    for name in OPTIONS:
        default = "that of the model's tensors" if name == "width" else 1
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="X", help=f"default: {default}")
    parser.add_argument("--exec", action="store_true", help="become the command, and do not stay")
    dashes = words.index("--") if "--" in words else len(words)
    given, command = vars(parser.parse_args(words[:dashes])), words[dashes + 1 :]
    if not command:
        parser.error("Give the training command after --.")
    if not shutil.which(command[0]):
        parser.error(f"Cannot run {command[0]}: there is no such program.")
    becomes_command = given.pop("exec")
    try:
        folder = _write_startup(Path(file).resolve(), read_options(given))
        paths = [str(folder), os.environ.get("PYTHONPATH", "")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if becomes_command:
            os.execvp(command[0], command)
        return _run(command, folder)
    except (MupkitError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(launch(__file__, sys.argv[1:]))
