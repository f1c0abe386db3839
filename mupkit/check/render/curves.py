"""A check's curves along one axis, and which of them show a fault. Both views draw these."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mupkit.check.findings import Finding
from mupkit.check.records import ROOT, Axis
from mupkit.check.render.along_axis import frame_along, over_blocks, shares_along, summary_along
from mupkit.check.report_data import ReportData
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names as dotted
from mupkit.util.power_law import slope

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
    """One model's curves. The arrays' axes are output, step and size, as far as they have them."""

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
        """Return the outputs from bottom to top. A container must not hide its last layer."""
        ranks = {kind: rank for rank, kind in enumerate(COLOURS)}
        return sorted(range(len(self.kinds)), key=lambda output: ranks.get(self.kinds[output], 0))


def _modules_of(label: str) -> list[str]:
    """Return the modules whose output a label may be, with or without a suffix.

    A module's own name may hold the characters that open a suffix.
    """
    return [label[: suffix.start()] for suffix in re.finditer(r"[\[#:]|$", label)]


def _slopes(sizes: Sequence[int], values: Floats) -> Floats:
    """Return the log-log slopes by output and step. NaN where under two values are positive."""
    slopes = [
        [slope(zip(sizes, curve, strict=True)) for curve in by_step] for by_step in values.tolist()
    ]
    return np.array(slopes, dtype=float)


def _least_slope(name: str, kind: str, axis: Axis) -> float:
    """Return the lowest slope that is right.

    Under muP, logits start as width^-1/2, and a branch's output falls as 1/depth.
    """
    if axis == "depth":
        return -1.0
    return -0.5 if kind in _START_SMALL or name.startswith(ROOT) else 0.0


def _by_seed(rows: pd.DataFrame, axis: Axis, outputs: NDArray[np.intp]) -> tuple[Floats, Flags]:
    """Return the values by output, step, size and seed, and where any seed was not finite.

    Outputs that share an index, as those of like blocks do, are averaged.
    """
    places = outputs, *(pd.factorize(rows[key], sort=True)[0] for key in ("t", axis, "seed"))
    shape = tuple(place.max() + 1 for place in places)
    totals = np.zeros(shape)
    counts = np.zeros(shape)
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
    """Return one model's curves from its rows of the frame."""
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
        named = np.array([not modules.isdisjoint(_modules_of(name)) for name in names])
        has_acted = (np.array(steps) > 1) | (finding.cause in _CAUSES_AT_INIT)
        shows_fault |= named[:, None] & steep & has_acted
        for output in np.flatnonzero(named).tolist():
            blamed.setdefault(output, index)
    return Curves(
        title, names, kinds, sizes, steps, mean, low, high, broken, slopes, blamed, shows_fault
    )


def tensors_by_output(report: ReportData, axis: Axis, model: Curves) -> dict[str, list[str]]:
    """Return the tensors of each output's module, by which findings name it."""
    summary, rename = summary_along(report, axis), over_blocks(report, axis)
    tensors = [share.tensor for share in shares_along(report, axis)]
    tensors += [tensor for finding in report.findings for tensor in finding.tensors]
    uses = {name: [*fits.multiplier] for name, fits in summary.tensors.items()} if summary else {}
    by_module = defaultdict(list)
    for tensor in dict.fromkeys([*uses, *tensors]):
        for module in {dotted.layer(tensor), *uses.get(tensor, ())}:
            by_module[rename(module or ROOT)].append(tensor)
    return {
        name: [tensor for module in _modules_of(name) for tensor in by_module[module]]
        for name in model.names
    }


def undrawn(model: Curves) -> str:
    """Name the outputs that are zero in some step, which a logarithmic axis cannot show."""
    is_zero = (model.mean == 0).all(-1).any(-1)
    return dotted.summarize(np.array(model.names, dtype=object)[is_zero], model.names)


def read_curves(report: ReportData, axis: Axis, most_steps: int) -> list[Curves]:
    """Return the model's curves, and then its control's. Empty if the report has none."""
    if report.frame.empty:
        return []
    rename = over_blocks(report, axis)
    control = report.control
    steps = np.unique(frame_along(report, axis)["t"])
    steps = steps[np.linspace(0, len(steps) - 1, most_steps).astype(int)]

    def read(name: str, shown: ReportData, findings: Sequence[Finding]) -> Curves:
        rows = frame_along(shown, axis)
        return _read(
            f"{name}: {shown.verdict}", rows[rows["t"].isin(steps)], axis, findings, rename
        )

    titles = "muP", "SP" if axis == "width" else "no depth rule"
    if report.settings.get("fixed"):
        titles = "after", "before"
    models = [read(titles[0] if control else "model", report, report.findings)]
    if control and not control.frame.empty:
        models.append(read(titles[1], control, []))
    return models
