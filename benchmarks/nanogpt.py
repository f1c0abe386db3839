"""nanoGPT's loss against the learning rate, with and without the file of `mupkit fix`.

python -m benchmarks.nanogpt CHECKOUT    # of karpathy/nanoGPT, which stays unedited
"""

import argparse
import functools
import pickle
import re
import subprocess
import sys
import sysconfig
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

WIDTHS, OCTAVES, STEPS = (32, 128, 512), range(-12, -3), 200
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


def write_file(checkout, folder):
    write_corpus(folder)
    fix = [sys.executable, "-m", "mupkit", "fix", "--widths", "32", "64", "128", "--out", folder]
    flags = [f"--dataset={folder}", "--n_embd={width}", "--out_dir={out}"]
    subprocess.run([*fix, "--", *TRAIN, *flags], cwd=checkout, check=True)


def loss_of(checkout, folder, constants, width, octave):
    """The final validation loss. `constants` are the file's options, or None for no file."""
    prefix = (
        [] if constants is None else [sys.executable, folder / "mup_setup.py", *constants, "--"]
    )
    flags = [f"--n_embd={width}", f"--learning_rate={2.0**octave}"]
    command = [*prefix, *TRAIN, *flags, f"--dataset={folder}", f"--out_dir={folder}"]
    output = subprocess.run(command, cwd=checkout, check=True, capture_output=True, text=True)
    loss = float(re.findall(r"val loss (\S+)", output.stdout)[-1])
    print(constants, width, octave, loss, flush=True)
    return loss


def tuned_constants(loss):
    """The best on a coarse grid, at the base width alone."""
    choices = [
        (f"--init-scale={init}", f"--output-mult={output}")
        for init, output in product((1, 4), (1, 4, 16))
    ]
    return min(choices, key=lambda c: min(loss(c, WIDTHS[0], octave) for octave in (-9, -7, -5)))


def measure(checkout, folder):
    write_file(checkout, folder)
    loss = functools.partial(loss_of, checkout, folder)
    tuned = tuned_constants(loss)
    panels = {"without the file": None, "with the file": (), f"with {' '.join(tuned)}": tuned}
    for (panel, constants), width, octave in product(panels.items(), WIDTHS, OCTAVES):
        row = {"panel": panel, "width": width, "lr": 2.0**octave}
        yield row | {"loss": loss(constants, width, octave)}


def draw(runs):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (title, panel) in zip(panels, runs.groupby("panel", sort=False), strict=True):
        for width, rows in panel.groupby("width"):
            (line,) = axes.plot(rows["lr"], rows["loss"], ".-", label=f"width {width}")
            best = rows.loc[rows["loss"].idxmin()]
            axes.plot(best["lr"], best["loss"], "*", color=line.get_color(), markersize=13)
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="--learning_rate")
    panels[0].set_ylabel("validation loss")
    panels[2].legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    with tempfile.TemporaryDirectory() as scratch:
        table = pd.DataFrame(measure(parser.parse_args().checkout, Path(scratch)))
    RESULTS.mkdir(exist_ok=True)
    table.to_csv(RESULTS / "runs.csv", index=False)
    draw(table).savefig(RESULTS / "loss.png", dpi=110)
    print(table.loc[table.groupby(["panel", "width"])["loss"].idxmin()].to_string(index=False))
