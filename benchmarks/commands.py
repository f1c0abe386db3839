"""Two commands beside an earlier commit's: `python -m benchmarks.commands [COMMIT]`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.timing import median_and_range

ROOT = Path(__file__).parent.parent
SWEEP = ["sweep", "--widths", "32", "64"]
COMMANDS = {"check": (["check"], 5), "sweep": (SWEEP, 3)}
"""Each with its number of rounds."""


def seconds(source: Path, words: list[str], out: Path, **variables: str) -> float:
    """From the start of Python to its exit."""
    out.mkdir()
    command = [sys.executable, "-m", "mupkit", *words, "--out", "."]
    if source == ROOT:
        command.append("--no-fold")  # the form that the earlier commit has
    environment = os.environ | {"PYTHONPATH": str(source)} | variables
    began = time.perf_counter()
    subprocess.run(command, cwd=out, env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


def _losses(folder: Path) -> pd.Series:
    return pd.read_csv(folder / "trials.csv").set_index(["parametrization", "width", "lr"])["loss"]


def main(commit: str, scratch: Path) -> None:
    earlier = scratch / "earlier"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, earlier], check=True)
    subprocess.run(["git", "-C", earlier, "checkout", "--quiet", commit], check=True)
    sources = {"then": earlier, "now": ROOT}
    subprocess.run([sys.executable, "-m", "compileall", "-q", earlier / "mupkit"], check=True)
    for name, (words, rounds) in COMMANDS.items():
        times = [
            [seconds(path, words, scratch / f"{name}-{key}-{n}") for key, path in sources.items()]
            for n in range(rounds)
        ]
        then, now = map(median_and_range, zip(*times, strict=True))
        ratio = median_and_range(before / after for before, after in times)
        print(f"{name}: {then} s at {commit}, and {now} s now: {ratio} times as fast", flush=True)
    # The number of threads changes how sums are rounded, and a high learning rate magnifies that.
    seconds(earlier, [*SWEEP, "--lrs", "2^-8", "2^-6"], scratch / "one thread", OMP_NUM_THREADS="1")
    for name in ("one thread", "sweep-then-0"):
        gaps = (_losses(scratch / name) - _losses(scratch / "sweep-now-0")).abs()
        threads = "one thread" if name == "one thread" else "all threads"
        print(
            f"Loss gap to {commit} on {threads}: median {gaps.median():.1e}, most {gaps.max():.1e}"
        )


if __name__ == "__main__":
    commit = sys.argv[1] if sys.argv[1:] else "572a90d"
    with tempfile.TemporaryDirectory() as folder:
        main(commit, Path(folder))
