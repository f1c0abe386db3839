"""Time two whole commands, alone or beside a commit's: `python -m benchmarks.commands [COMMIT]`."""

import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import pandas as pd

from benchmarks.timing import median_and_range

ROOT = Path(__file__).parent.parent
SWEEP = ["sweep", "--widths", "32", "64"]
COMMANDS = {"check": (["check"], 5), "sweep": (SWEEP, 3)}
"""Each with its number of rounds."""


def seconds(source: Path, words: list[str], out: Path) -> float:
    """Time a command from the start of Python to its exit."""
    out.mkdir()
    command = [sys.executable, "-m", "mupkit", *words, "--out", "."]
    environment = os.environ | {"PYTHONPATH": str(source)}
    began = time.perf_counter()
    subprocess.run(command, cwd=out, env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


def check_out(commit: str, folder: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
    subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    return folder


def losses(folder: Path) -> pd.Series:
    return pd.read_csv(folder / "trials.csv").set_index(["parametrization", "width", "lr"])["loss"]


def main(commit: str | None, scratch: Path) -> None:
    sources = {"ours": ROOT}
    if commit:
        sources["theirs"] = check_out(commit, scratch / "source")
    for source in sources.values():
        subprocess.run([sys.executable, "-m", "compileall", "-q", source / "mupkit"], check=True)
    for name, (words, rounds) in COMMANDS.items():
        times = pd.DataFrame(index=range(rounds), columns=list(sources), dtype=float)
        for turn, key in product(range(rounds), sources):
            times.loc[turn, key] = seconds(sources[key], words, scratch / f"{name}-{key}-{turn}")
        print(f"{name}: {median_and_range(times['ours'])} s", flush=True)
        if commit:
            ratio = median_and_range(times["ours"] / times["theirs"])
            print(f"{name}: {ratio} times as long as at {commit}", flush=True)
    if commit:
        ours, theirs = losses(scratch / "sweep-ours-0").align(losses(scratch / "sweep-theirs-0"))
        gaps = (ours - theirs).abs().mask(ours == theirs, 0.0)  # diverged in both: infinite
        gap = gaps.max(skipna=False)
        print(f"The sweep's losses differ from those at {commit} by at most {gap:.1e}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else None, Path(folder))
