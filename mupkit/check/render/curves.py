"""A check's curves along one axis, and which of them show a fault. Both views draw these."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mupkit.check.findings import Finding
from mupkit.check.records import ROOT, Axis
from mupkit.check.render.table import along
from mupkit.check.thresholds import THRESHOLDS

if TYPE_CHECKING:
    from mupkit.check.report import Report

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "other": "#a6a6a6",
    "norm": "#56b4e9",
    "embedding": "#009e73",
    "hidden": "#0072b2",
    "attention": "#e69f00",
    "attention logits": "#cc79a7",
    "readout": "#000000",
}
_CAUSES_AT_INIT = ("multiplier", "init", "attention-scale")
"""The others act through updates, so no curve shows them at t = 1."""
_START_SMALL = ("readout", "attention logits")


@dataclass(frozen=True)
class Curves:
    """One model's. The arrays' axes are output, step and size, as far as they have them."""

    title: str
    names: list[str]
    kinds: list[str]
    sizes: list[int]
    steps: list[int]
    mean: Floats
    """Over the seeds that stayed finite, as are `low` and `high`. NaN if there are none."""
    low: Floats
    high: Floats
    broken: Flags
    """A run gave NaN or infinity there."""
    slopes: Floats
    blamed: dict[int, int]
    """By output, the index of the first finding that names its module."""
    shows_fault: Flags
    """It is blamed, and its slope at that step is not muP's."""

    def drawing_order(self) -> list[int]:
        """The outputs from bottom to top. A container's curve must not hide its last layer's."""
        ranks = {kind: rank for rank, kind in enumerate(COLOURS)}
        return sorted(range(len(self.kinds)), key=lambda output: ranks.get(self.kinds[output], 0))


def step_title(t: int) -> str:
    return "t = 1 (initialization)" if t == 1 else f"t = {t}"


def over_blocks(report: "Report", axis: Axis) -> Callable[[str], str]:
    """Across depths no one block exists at every size, so `*` takes a block's place in names."""
    parts = (share.tensor.partition("*") for share in report.shares)
    stacks = dict.fromkeys(stack for stack, star, _ in parts if star and axis == "depth")

    def rename(name: str) -> str:
        for stack in stacks:
            if name.startswith(stack) and not name.startswith(ROOT):
                return stack + re.sub(r"^[^.\[#:]+", "*", name.removeprefix(stack))
        return name

    return rename


def _is_output_of(label: str, modules: set[str]) -> bool:
    """A module's own name may hold the characters that open a label's suffix."""
    cuts = (suffix.start() for suffix in re.finditer(r"[\[#:]|$", label))
    return any(label[:cut] in modules for cut in cuts)


def _slopes(sizes: Sequence[int], values: Floats) -> Floats:
    """Least squares of log value on log size, over the positive values. NaN with under two."""
    usable = values > 0
    with np.errstate(invalid="ignore", divide="ignore"):
        x = np.log(sizes) * usable
        x = (x - x.sum(-1, keepdims=True) / usable.sum(-1, keepdims=True)) * usable
        slopes: Floats = (x * np.log(np.where(usable, values, 1))).sum(-1) / (x * x).sum(-1)
    return slopes


def _least_slope(name: str, kind: str, axis: Axis) -> float:
    """Under muP, logits start as width^-1/2, and a branch's output falls as 1/depth."""
    if axis == "depth":
        return -1.0
    return -0.5 if kind in _START_SMALL or name.startswith(ROOT) else 0.0


def _by_seed(rows: pd.DataFrame, axis: Axis, outputs: NDArray[np.intp]) -> tuple[Floats, Flags]:
    """Values by output, step, size and seed, and where any was not finite. Blocks are averaged."""
    places = outputs, *(pd.factorize(rows[key], sort=True)[0] for key in ("t", axis, "seed"))
    shape = tuple(place.max() + 1 for place in places)
    totals, counts = np.zeros(shape), np.zeros(shape)
    np.add.at(totals, places, rows["l1"].to_numpy(float))
    np.add.at(counts, places, 1)
    finite = np.isfinite(totals)
    values = np.divide(totals, counts, out=np.full(shape, np.nan), where=finite & (counts > 0))
    return values, np.asarray(~finite.all(-1))


def _read(
    title: str,
    rows: pd.DataFrame,
    axis: Axis,
    findings: Sequence[Finding],
    rename: Callable[[str], str],
) -> Curves:
    steps, sizes = (sorted(map(int, rows[key].unique())) for key in ("t", axis))
    renamed = rows["module"].map({label: rename(label) for label in rows["module"].unique()})
    outputs, keys = pd.MultiIndex.from_arrays([renamed, rows["kind"]]).factorize()
    names, kinds = [name for name, _ in keys], [kind for _, kind in keys]
    values, broken = _by_seed(rows, axis, outputs)
    with np.errstate(invalid="ignore"):
        mean = np.nansum(values, -1) / np.isfinite(values).sum(-1)
    low, high = np.fmin.reduce(values, -1), np.fmax.reduce(values, -1)

    least = np.array([_least_slope(name, kind, axis) for name, kind in keys])
    slopes = _slopes(sizes, mean)
    steep = np.maximum(slopes, least[:, None] - slopes) > THRESHOLDS.exponent_tolerance
    blamed: dict[int, int] = {}
    shows_fault = np.zeros_like(steep)
    for index, finding in enumerate(findings):
        modules = {rename(module or ROOT) for module in finding.modules}
        named = np.array([_is_output_of(name, modules) for name in names])
        has_acted = (np.array(steps) > 1) | (finding.cause in _CAUSES_AT_INIT)
        shows_fault |= named[:, None] & steep & has_acted
        for output in np.flatnonzero(named).tolist():
            blamed.setdefault(output, index)
    return Curves(
        title, names, kinds, sizes, steps, mean, low, high, broken, slopes, blamed, shows_fault
    )


def read_curves(report: "Report", axis: Axis, most_steps: int) -> list[Curves]:
    """The model's curves, and then its control's. Empty if the report has none."""
    if report.frame.empty:
        return []
    rename, control = over_blocks(report, axis), report.control
    steps = np.unique(along(report.frame, axis)["t"])
    steps = steps[np.linspace(0, len(steps) - 1, most_steps).astype(int)]

    def read(name: str, shown: "Report", findings: Sequence[Finding]) -> Curves:
        rows = along(shown.frame, axis)
        return _read(
            f"{name}: {shown.verdict}", rows[rows["t"].isin(steps)], axis, findings, rename
        )

    models = [read("muP" if control else "model", report, report.findings)]
    if control and not control.frame.empty:
        models.append(read("SP" if axis == "width" else "no depth rule", control, []))
    return models
