"""How often a fit's intervals and verdicts are right on simulated runs, and how long it takes.

`python -m benchmarks.fit` runs all parts, and each can be named.
"""

import argparse
import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

import mupkit

Shape = Callable[[np.ndarray], np.ndarray]
SHAPES: dict[str, Shape] = {
    "parabola": lambda d: d**2,
    "one wall 3 times as curved": lambda d: np.where(d > 0, 3, 1) * d**2,
    "one wall 8 times as curved": lambda d: np.where(d > 0, 4, 0.5) * d**2,
    "exponential wall": lambda d: 2 * (np.expm1(d) - d),
    "straight walls": lambda d: np.where(d > 0, 4, 2) * (np.hypot(1, d) - 1),
    "cliff": lambda d: np.where(d > 1.2, 150, d**2),
}
"""By name, the rise of the loss at d octaves above the best rate."""
WIDTHS = (128, 256, 512, 1024)


@dataclass(frozen=True)
class Simulation:
    """A grid of learning rates at some widths, whose best rate goes as width^exponent."""

    shape: Shape = SHAPES["one wall 3 times as curved"]
    exponent: float = 0.0
    widths: Sequence[int] = WIDTHS
    points: int = 9
    step: float = 1.0
    seeds: int = 1
    noise: float = 0.003
    curvature: float = 0.03

    def runs(self, random: np.random.Generator) -> pd.DataFrame:
        """Return a table, with each width's true optimum in the column `truth`."""
        octaves = (np.arange(self.points) - self.points // 2) * self.step - 7
        grid = itertools.product(self.widths, 2.0**octaves, range(self.seeds))
        runs = pd.DataFrame(grid, columns=["width", "lr", "seed"])
        middle = 2 ** (random.uniform(-0.5, 0.5) * self.step - 7)
        ratios = runs["width"] / np.sqrt(self.widths[0] * self.widths[-1])
        runs["truth"] = middle * ratios**self.exponent
        rise = self.curvature * self.shape(np.log2(runs["lr"] / runs["truth"]))
        runs["loss"] = 2 + 8 / runs["width"] ** 0.5 + rise + random.normal(0, self.noise, len(runs))
        return runs

    def optima(self, count: int) -> pd.DataFrame:
        """Return the fitted optima of so many tables, each with its `truth`."""
        random, optima = np.random.default_rng(0), []
        for _ in range(count):
            runs = self.runs(random)
            truths = runs.groupby("width")["truth"].first()
            optima.append(mupkit.fit(runs, "width", "lr").optima.join(truths, on="width"))
        return pd.concat(optima, ignore_index=True)

    def verdicts(self, count: int) -> Counter[str]:
        random = np.random.default_rng(0)
        return Counter(mupkit.fit(self.runs(random), "width", "lr").verdict for _ in range(count))


def coverage(optima: pd.DataFrame) -> float:
    return optima["truth"].between(optima["low"], optima["high"]).mean()


def octaves_wide(optima: pd.DataFrame) -> float:
    return np.log2(optima["high"] / optima["low"]).median(skipna=False)


def show_intervals() -> None:
    grids = {
        "9 rates, 3 seeds": {"seeds": 3},
        "9 rates, 1 seed": {},
        "the same, noise 0.02": {"noise": 0.02},
        "5 rates, 2 octaves apart": {"points": 5, "step": 2},
        "5 rates, a decade apart": {"points": 5, "step": np.log2(10)},
    }
    print("Coverage of 300 intervals, and their median width in octaves:", *grids, sep=" | ")
    for name, shape in SHAPES.items():
        found = [
            Simulation(shape, widths=WIDTHS[:2], **grid).optima(150) for grid in grids.values()
        ]
        print(name, *(f"{coverage(o):.0%}, {octaves_wide(o):.1f}" for o in found), sep=" | ")


def show_verdicts() -> None:
    tables = {
        "4 widths": {},
        "4 widths, noise 0.02": {"noise": 0.02},
        "2 widths": {"widths": WIDTHS[:2]},
        "4 widths, noise alone": {"noise": 0.05, "curvature": 0},
    }
    print("Of 200 tables, transfers / inconclusive / drifts, at exponents 0, -0.3 and -1")
    for name, table in tables.items():
        counts = [Simulation(exponent=x, **table).verdicts(200) for x in (0, -0.3, -1)]
        cells = (f"{c['transfers']} / {c['inconclusive']} / {c['drifts']}" for c in counts)
        print(name, *cells, sep=" | ")


def show_speed() -> None:
    random = np.random.default_rng(0)
    for sizes, settings in ((4, 2), (4, 6), (100, 2)):
        octaves = random.uniform(-3, 3, (10_000, settings))
        runs = pd.DataFrame(2**octaves).add_prefix("x")
        names = [*runs.columns]
        runs["width"] = random.choice(np.geomspace(64, 8192, sizes).round(), len(runs))
        runs["loss"] = 2 + 0.03 * np.square(octaves).sum(1) + random.normal(0, 0.01, len(runs))
        began = time.perf_counter()
        mupkit.fit(runs, "width", names).predict(width=32768)
        print(
            f"10,000 runs, {sizes} sizes, {settings} settings: {time.perf_counter() - began:.1f} s"
        )


def main() -> None:
    parts = {"intervals": show_intervals, "verdicts": show_verdicts, "speed": show_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts])
    with warnings.catch_warnings(action="ignore", category=mupkit.MupkitWarning):
        for name in parser.parse_args().parts:
            parts[name]()


if __name__ == "__main__":
    main()
