"""The check of examples/train.py beside one start of torch: `python -m benchmarks.script_check`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import median_and_range

ROUNDS = 5
EXAMPLE = Path(__file__).parent.parent / "examples/train.py"
TRAIN = [sys.executable, EXAMPLE, "--width={width}", "--seed={seed}"]
CHECK = [sys.executable, "-m", "mupkit", "check", "--widths", "64", "128", "256"]
FAILS = 1  # the example has a fault
JOBS = {
    "one start": ([sys.executable, "-c", "import torch; torch.optim.AdamW([torch.zeros(1)])"], 0),
    "the default check": ([*CHECK, "--", *TRAIN], FAILS),
    "three seeds": ([*CHECK, "--seeds", "3", "--", *TRAIN], FAILS),
    "three seeds, not forked": ([*CHECK, "--seeds", "3", "--", "nice", "-n0", *TRAIN], FAILS),
}


def seconds(command: list, status: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return time.perf_counter() - began


if __name__ == "__main__":
    rounds = [{name: seconds(*job) for name, job in JOBS.items()} for _ in range(ROUNDS)]
    for name in JOBS:
        ratio = median_and_range(times[name] / times["one start"] for times in rounds)
        print(f"{name}: {median_and_range(times[name] for times in rounds)} s; {ratio} starts")
