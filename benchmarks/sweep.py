"""What a range saves against the full grid, and what the runner itself costs.

`python -m benchmarks.sweep` runs all parts, and each can be named.
"""

import argparse
import itertools
import math
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import mupkit
from benchmarks.fit import SHAPES, WIDTHS

OCTAVES = range(-12, -3)
RECORDED = Path(__file__).parents[1] / "plots" / "width_study" / "trials.csv"


def compare(train, widths, octaves=OCTAVES, seeds=1):
    """One sweep over a range, beside one over its full grid."""
    rates = [2.0**octave for octave in octaves]
    full = mupkit.sweep(train, widths, {"lr": rates}, seeds=seeds)
    few = mupkit.sweep(train, widths, ranges={"lr": (rates[0], rates[-1])}, seeds=seeds)
    return {
        "grid's verdict": full.verdict,
        "verdict": few.verdict,
        "octaves apart": abs(math.log2(few.best["lr"] / full.best["lr"])),
        "share of trials": len(few.frame) / len(full.frame),
    }


def simulated(shape, exponent, noise, draw):
    """A training function. Each point has the same noise in both sweeps."""
    middle = np.random.default_rng(draw).uniform(-9, -7)

    def train(width, lr, seed):
        best = middle + exponent * math.log2(width / math.sqrt(WIDTHS[0] * WIDTHS[-1]))
        random = np.random.default_rng([draw, width, seed, round(-8 * math.log2(lr)) % 1000])
        rise = 0.03 * shape(np.array(math.log2(lr) - best))
        return 2 + 8 / width**0.5 + float(rise) + random.normal(0, noise)

    return train


def simulations(draws=10):
    rows = []
    for noise, exponent, name in itertools.product((0.003, 0.015), (0, -1), SHAPES):
        for draw in range(draws):
            found = compare(simulated(SHAPES[name], exponent, noise, draw), WIDTHS)
            truth = "drifts" if exponent else "transfers"
            rows.append({"noise": noise, "truth": truth, "shape": name} | found)
    table = pd.DataFrame(rows)
    table = table.assign(
        decided=table["grid's verdict"] != "inconclusive",
        same=table["verdict"] == table["grid's verdict"],
        right=table["verdict"] == table["truth"],
        wrong=~table["verdict"].isin(["inconclusive"]) & (table["verdict"] != table["truth"]),
        near=table["octaves apart"] <= 0.25,
        half=table["share of trials"] <= 0.5,
    )
    table["target"] = table["same"] & table["near"] & table["half"]
    columns = ["decided", "same", "right", "wrong", "near", "half", "target", "share of trials"]
    for keys in (["noise", "truth", "shape"], ["noise", "truth"], ["noise"]):
        print(table.groupby(keys)[columns].mean().round(2).to_string(), end="\n\n")


def recorded():
    """Real losses of the built-in model. Between its rates, they are interpolated."""
    runs, rows = pd.read_csv(RECORDED), []
    octaves = sorted({round(math.log2(lr)) for lr in runs["lr"]})
    for (name, own), first in itertools.product(runs.groupby("parametrization"), range(3)):

        def train(width, lr, seed, own=own, first=first):
            curve = own[(own["width"] == width) & (own["seed"] == (first + seed) % 3)]
            return np.interp(math.log2(lr), np.log2(curve["lr"]), curve["loss"])

        found = compare(train, sorted({*runs["width"]}), octaves)
        rows.append({"parametrization": name, "first seed": first} | found)
    print(pd.DataFrame(rows).round(2).to_string(index=False), end="\n\n")


def valley(width, lr, seed):
    return 2 + 8 / width + math.log2(lr / 0.004) ** 2 / 30 + math.sin(seed + lr) / 1000


def cost():
    """CPU and wall time for each trial, where a trial itself takes next to none."""
    rates = [2.0**octave for octave in np.linspace(-12, -4, 25).tolist()]
    for count in (1_000, 10_000):
        seeds = count // (len(rates) * len(WIDTHS))
        flags = f"--seeds={seeds}", f"--set=lr={','.join(map(repr, rates))}", r"--metric=(\S+)"
        script = "BEGIN { print 2 + 8 / {width} + log({lr} / 0.004) ^ 2 / 15 + sin({seed}) / 1000 }"

        def command(out, flags=flags, script=script):
            sweep = [sys.executable, "-m", "mupkit", "sweep", "--widths", *map(str, WIDTHS)]
            words = [*sweep, *flags, "--out", out, "--", "awk", script]
            subprocess.run(words, check=True, capture_output=True)

        def function(out, seeds=seeds):
            with ProcessPoolExecutor(2) as pool:
                mupkit.sweep(valley, WIDTHS, {"lr": rates}, seeds=seeds, out=out, executor=pool)

        for sweep in (command, function):
            began, spent = time.perf_counter(), cpu_seconds()
            with tempfile.TemporaryDirectory() as out:
                sweep(out)
            wall, cpu = time.perf_counter() - began, cpu_seconds() - spent
            each = f"{1e3 * wall / count:.1f} ms, {1e3 * cpu / count:.1f} ms of CPU"
            print(f"{sweep.__name__}, {count:,} trials: {each} for each")


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


PARTS = {"simulations": simulations, "recorded": recorded, "cost": cost}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    warnings.simplefilter("ignore", mupkit.MupkitWarning)
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
