import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import psutil

from tests.cli.helpers import run
from tests.helpers import ROOT

TRAINER = [sys.executable, "-S", str(Path(__file__).with_name("trainer.py"))]
WORDS = "width={width} lr={lr} out={out}"
GRID = "--widths 64 256 --set lr=0.001,0.002,0.004,0.008,0.016"
METRIC = r"--metric 'val loss (\S+)'"
SECRET = "hf_Zq81kWv0secretXy"


def line(flags=GRID, words=WORDS):
    metric = "" if "--metric" in flags else METRIC
    return ["sweep", *shlex.split(f"--out o {metric} {flags}"), "--", *TRAINER, *shlex.split(words)]


def sweep(capsys, flags=GRID, words=WORDS):
    """The status, and all that was printed."""
    status, printed, errors = run(capsys, *line(flags, words))
    return status, errors + printed


@contextmanager
def started(words):
    """Yield mupkit as a process of its own, and kill it afterwards."""
    command = [sys.executable, "-m", "mupkit", *words]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A suite that runs in the background ignores Ctrl-C, and would pass that on.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def plan(acts):
    Path("plan.json").write_text(json.dumps(acts))


def calls(name=None):
    text = Path("calls.jsonl").read_text() if Path("calls.jsonl").exists() else ""
    return [call for call in map(json.loads, text.splitlines()) if name in (None, call["name"])]


def process_of(name):
    """Return the process of a trial's last attempt, once it has printed a loss and so is ready."""
    width, lr = name.split()
    logs = [log.read_text() for log in Path("o/logs").glob("*")]
    own = [text for text in logs if f"width={width} lr={lr} " in text]
    if own and own[0].count("val loss 9.0") == len(calls(name)) > 0:
        return psutil.Process(calls(name)[-1]["pid"])
    return None


def table(name="trials"):
    return pd.read_csv(f"o/{name}.csv")


def files_with(secret):
    paths = [path for path in Path("o").rglob("*") if path.is_file()]
    return [path for path in paths if secret.encode() in path.read_bytes()]
