import multiprocessing
import shlex
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from mupkit.tuning.display.page import Display
from tests.cli.helpers import run
from tests.helpers import ALL_TESTS

SMALL = "--seq-length 8 --batch-size 2"


def train(capsys, flags="", out="o"):
    """The status, and all that was printed."""
    line = f"train --width 16 --steps 4 {SMALL} {flags} {f'--out {out}' if out else ''}"
    status, printed, errors = run(capsys, *shlex.split(line))
    return status, printed + errors


def sweep(capsys, flags="", out="o"):
    """As `train`. The picture takes a third of so small a sweep, and is left to `make test-all`."""
    line = f"sweep --widths 16 --lrs 0.01 --steps 2 {SMALL} {flags} {f'--out {out}' if out else ''}"
    with nullcontext() if ALL_TESTS else mock.patch.object(Display, "as_png", lambda _: b""):
        status, printed, errors = run(capsys, *shlex.split(line))
    return status, printed + errors


@contextmanager
def until_killed(function, *args):
    """Yield a process that makes this call, and kill it. A fork is spared the imports."""
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
