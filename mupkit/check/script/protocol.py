"""How mupkit and the watcher inside a script talk: through files in a folder of the run's own."""

from mupkit.util.stored import Data

VARIABLE = "MUPKIT_WATCH"
"""In the script's environment: the folder. `startup/sitecustomize.py` knows it, and two names."""

REQUEST = "request.json"
RECORD = "record.json"
LAST_RECORD = "last-record.json"
"""Of a script that ended by itself. It stands only if the script did not crash."""
ERROR = "error.txt"
SIGNS = "signs.json"
"""By matrix, some of its signs before the first update."""
STARTED = "started"
"""Made as torch is imported."""
OUT = "out"
"""The folder that `{out}` stands for."""


class Request(Data):
    width: int
    depth: int | None
    seed: int
    steps: int
    shift_seeds: bool
    """The command takes no seed, so the watcher adds its own to the script's."""
    audit: bool
    lr_boosts: tuple[float, ...]
    """Those of the check's first run, which every other run must share."""
    parent: int
    """mupkit's process id."""
