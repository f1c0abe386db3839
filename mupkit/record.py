"""`python -m mupkit.record`: `mupkit.observe` around a whole command, where only torch is at hand.

It serves in a container or a queue's job, on a copy of this package that need not be installed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from mupkit.check.defaults import STEPS
from mupkit.check.script.protocol import OBSERVE_VARIABLE, environment_with
from mupkit.cli.flag_values import count
from mupkit.cli.status import BAD_INPUT, INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mupkit.record",
        description="Run a training command to its end, and record its first steps for "
        "`mupkit check --records`.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="the folder of records")
    add("--width", required=True, type=count, metavar="W", help="the one that the command trains")
    add("--depth", type=count, metavar="L", help="for a check across depths")
    add("--seed", type=int, help="tells runs of one size apart (default: torch's seed)")
    add("--steps", type=count, default=STEPS, metavar="N", help=f"to record (default: {STEPS})")
    add("command", nargs="+", help="the training command, after --")
    return parser


def _error(message: str) -> int:
    print(f"mupkit: error: {message}", file=sys.stderr)
    return BAD_INPUT


def main() -> int:
    settings = vars(_parser().parse_args())
    command, folder = settings.pop("command"), Path(settings.pop("out")).absolute()
    request = json.dumps(settings | {"folder": str(folder)})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        pattern = f"width-{settings['width']}-*.json"
        earlier = {(path, path.stat().st_mtime_ns) for path in folder.glob(pattern)}
        status = subprocess.call(command, env=environment_with({OBSERVE_VARIABLE: request}))
    except OSError as error:
        return _error(f"Cannot use {error.filename}: {error.strerror}.")
    except KeyboardInterrupt:
        return INTERRUPTED
    if status or any((p, p.stat().st_mtime_ns) not in earlier for p in folder.glob(pattern)):
        return status
    return _error(
        "The command ended, and left no record. It must update an nn.Module, in a Python that "
        "keeps PYTHONPATH. On several machines, only the first rank's writes one."
    )


if __name__ == "__main__":
    sys.exit(main())
