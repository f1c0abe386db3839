"""What mupkit and the watcher inside a script tell each other, in a folder of the run's own.

`startup/sitecustomize.py` cannot import this, and repeats the variables and two files' names.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VARIABLE = "MUPKIT_WATCH"
"""In the script's environment: the folder."""
SERVER_VARIABLE = "MUPKIT_SERVE_FORKS"
"""Beside it, for a Python that is to serve forks: the descriptor on which mupkit asks for them."""
OBSERVE_VARIABLE = "MUPKIT_OBSERVE"
"""In their place, under `python -m mupkit.record`: the arguments of `mupkit.observe`, as JSON."""

# The files in the folder.
REQUEST = "request.json"
RECORD = "record.json"
LAST_RECORD = "last-record.json"
"""Of a script that ended by itself. It stands only if the script did not crash."""
ERROR = "error.txt"
SIGNS = "signs.json"
"""By matrix, some of its signs before the first update."""
STARTED = "started"
"""Made as torch is imported."""
NEEDS_NEW_PROCESS = "needs-new-process"
"""Made by a fork whose script has changed what importing torch depends on."""
OUT = "out"
"""The folder that `{out}` stands for."""

_SIGNS = 512  # of each matrix; any 127 in a row are enough for a match


@dataclass(frozen=True, kw_only=True)
class WatchRequest:
    """What the watcher inside the script is to record."""

    width: int
    depth: int | None
    seed: int
    steps: int
    shift_seeds: bool
    """The command takes no seed, so the watcher adds its own to the script's."""
    audit: bool
    schedule_steps: int | None = None
    """The length to audit. A loop that writes its own rates is let run for so many steps."""
    lr_boosts: tuple[float, ...]
    """Those of the check's first run, which every other run must share."""
    parent: int
    """mupkit's process id."""


def environment_with(variables: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment, changed so that each Python first runs `startup/`."""
    paths = str(Path(__file__).absolute().with_name("startup")), os.environ.get("PYTHONPATH")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}


def signs_of(weight: Any) -> str:
    """Return the signs of a matrix's middle, as its first row may be padding; "" for a vector.

    They come row by row, and then column by column, as a file with its transpose has them.
    """
    if weight.ndim < 2 or not weight.is_floating_point():
        return ""
    start = max(0, (weight.numel() - _SIGNS) // 2)
    is_whole_word = weight.numel() >= _SIGNS // 4  # else the two together would pass for one
    orders = [weight, weight.transpose(-1, -2)] if is_whole_word else [weight]
    entries = [x for w in orders for x in w.detach().flatten()[start : start + _SIGNS].tolist()]
    return "".join("-" if math.copysign(1, entry) < 0 else "+" for entry in entries)
