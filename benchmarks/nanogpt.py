"""nanoGPT through check, fix, sweep and fit, with and without the file of `mupkit fix`.

python -m benchmarks.nanogpt CHECKOUT FOLDER              # karpathy/nanoGPT, which stays unedited
python -m benchmarks.nanogpt CHECKOUT FOLDER --slurm ...  # other flags go to mupkit's commands
"""

import argparse
import pickle
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

WIDTHS, RATES, STEPS = (32, 128, 512), "lr=2^-12..2^-4", 200
RESULTS = Path(__file__).parents[1] / "plots" / "nanogpt"
FLAGS = (
    "--device=cpu --compile=False --dtype=float32 --n_layer=2 --n_head=4 --block_size=64 "
    f"--batch_size=16 --gradient_accumulation_steps=1 --max_iters={STEPS} --warmup_iters=20 "
    f"--lr_decay_iters={STEPS} --min_lr=0.0 --eval_interval={STEPS} --eval_iters=20"
).split()
TRAIN = [sys.executable, "train.py", *FLAGS]


def write_corpus(folder):
    """The bytes of the standard library's top-level modules, with every tenth held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for split, is_held_out in (("train", False), ("val", True)):
        chosen = (file for i, file in enumerate(files) if (i % 10 == 0) == is_held_out)
        text = b"".join(file.read_bytes() for file in chosen)
        np.frombuffer(text, np.uint8).astype(np.uint16).tofile(folder / f"{split}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 256}))


def mupkit(checkout, *words):
    command = [sys.executable, "-m", "mupkit", *map(str, words)]
    return subprocess.run(command, cwd=checkout, check=False).returncode


def measure(checkout, folder, where):
    """Return the trials of three sweeps. `where` are the flags that say where all of it runs."""
    write_corpus(folder)
    train = ["--", *TRAIN, f"--dataset={folder}", "--n_embd={width}", "--out_dir={out}"]
    narrow = ["--widths", 32, 64, 128, *where]
    assert mupkit(checkout, "check", *narrow, "--out", folder / "check", *train) == 1
    assert mupkit(checkout, "fix", *narrow, "--out", folder / "fix", *train) == 0

    def sweep(name, widths, *flags):
        out, lr = folder / name, "--learning_rate={lr}"
        flags = "--widths", *widths, *flags, "--metric", r"val loss (\S+)", "--resume", *where
        assert mupkit(checkout, "sweep", *flags, "--out", out, *train, lr) == 0
        return pd.read_csv(out / "trials.csv")

    fixed = "--fix", folder / "fix"
    constants = "init_scale=1,4", "output_mult=1,4,16"
    at_base = sweep("constants", WIDTHS[:1], *fixed, "--set", "lr=2^-9,2^-7,2^-5", *constants)
    best = at_base.loc[at_base["loss"].idxmin()]
    tuned = [f"{name}={best[name]:g}" for name in ("init_scale", "output_mult")]
    panels = {
        "without the file": ("plain", "--set", RATES),
        f"with the file, {', '.join(tuned)}": ("tuned", *fixed, "--set", RATES, *tuned),
        "with the file alone": ("fixed", *fixed, "--set", RATES),
    }
    tables = []
    for panel, (name, *flags) in panels.items():
        tables.append(sweep(name, WIDTHS, *flags).assign(panel=panel))
        fit = folder / name / "trials.csv", "--sizes", "width", "--settings", "lr"
        assert mupkit(checkout, "fit", *fit, "--out", folder / name / "fit") == 0
    columns = ["panel", "width", "lr", "loss"]
    return pd.concat(tables, ignore_index=True)[columns]


def draw(runs):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, (title, panel) in zip(panels, runs.groupby("panel", sort=False), strict=True):
        for width, rows in panel.sort_values("lr").groupby("width"):
            (line,) = axes.plot(rows["lr"], rows["loss"], ".-", label=f"width {width}")
            best = rows.loc[rows["loss"].idxmin()]
            axes.plot(best["lr"], best["loss"], "*", color=line.get_color(), markersize=13)
        axes.set_xscale("log", base=2)
        axes.set_title(title, fontsize=11)
        axes.set_xlabel("--learning_rate")
    panels[0].set_ylabel("validation loss")
    panels[2].legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("folder", type=Path, help="for the corpus and all results")
    args, where = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    table = measure(args.checkout, args.folder.absolute(), where)
    RESULTS.mkdir(exist_ok=True)
    table.to_csv(RESULTS / "runs.csv", index=False)
    draw(table).savefig(RESULTS / "loss.png", dpi=110)
