import shlex
from pathlib import Path

from tests.cli.helpers import run

SMALL = "--seq-length 8 --batch-size 2"


def train(capsys, flags="", out="o"):
    """The status, and all that was printed."""
    line = f"train --width 16 --steps 4 {SMALL} {flags} {f'--out {out}' if out else ''}"
    status, printed, errors = run(capsys, *shlex.split(line))
    return status, printed + errors


def sweep(capsys, flags="", out="o"):
    line = f"sweep --widths 16 --lrs 0.01 --steps 2 {SMALL} {flags} {f'--out {out}' if out else ''}"
    status, printed, errors = run(capsys, *shlex.split(line))
    return status, printed + errors


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
