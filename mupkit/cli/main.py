"""Parse the command line, run one command, and turn errors into exit statuses."""

import atexit
import gc
import importlib
import os
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence
from types import ModuleType

from mupkit.cli.arguments import build_parser
from mupkit.cli.status import BAD_INPUT, INTERRUPTED
from mupkit.errors import MupkitError, describe


def _explain(error: Exception) -> str:
    """Return an error's message, with its place if mupkit did not raise it on purpose."""
    if isinstance(error, MupkitError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{describe(error)} (in {os.path.basename(place.filename)}, line {place.lineno}). "
        "Set MUPKIT_DEBUG=1 for the full trace."
    )


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _import_command(name: str, *, owns_process: bool) -> ModuleType:
    """Import a command's module, with garbage collection off if the process is mupkit's own.

    Collecting while torch is imported, and again at exit, takes a second for nothing.
    """
    if not owns_process:
        return importlib.import_module(f"mupkit.cli.{name}")
    atexit.register(gc.freeze)
    gc.disable()
    try:
        return importlib.import_module(f"mupkit.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()


def _module_for(args: Namespace) -> str:
    """Return the name of the module that runs a command line."""
    if args.command == "sweep":
        return "sweep" if args.script is None else "sweep_command"
    if vars(args).get("slurm") is not None:
        return "as_job"
    if args.command == "check" and (args.script is not None or args.records is not None):
        return "check_own_loop"
    return str(args.command)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    given, script = list(words), None
    if words[:1] in (["check"], ["fix"], ["sweep"]) and "--" in words:
        dashes = words.index("--")
        script = words[dashes + 1 :]
        words = words[:dashes]
    # The DeepSpeed launcher puts --local_rank ahead of the command's name.
    words.sort(key=lambda word: word.startswith(("--local_rank=", "--local-rank=")))
    args = build_parser().parse_args(words)
    args.script, args.words = script, given
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = _import_command(_module_for(args), owns_process=argv is None).run(args)
        return status
    except KeyboardInterrupt:
        print("mupkit: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if os.environ.get("MUPKIT_DEBUG"):
            raise
        several = int(os.environ.get("WORLD_SIZE", 1)) > 1
        where = f"rank {os.environ.get('RANK')}: " if several else ""
        print(f"mupkit: error: {where}{_explain(error)}", file=sys.stderr, flush=True)
        if several:
            # A tidy shutdown would wait for ranks that are themselves waiting for this one.
            os._exit(BAD_INPUT)
        return BAD_INPUT
