"""The curves of a check as a table, and their steepest slopes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mupkit.check.records import LOGITS, Axis, RunRecord, Structure, module_of
from mupkit.check.sizes import OTHER_AXIS, ladders


def _module_kinds(smallest: Structure, largest: Structure, axis: Axis) -> dict[str, str]:
    """What each module is, for the figure's colours."""
    attention = tuple(f"{site.module}." for site in largest.attention.values())
    narrower = smallest if axis == "width" and smallest != largest else None
    kinds = {}
    for name, tensor in largest.tensors.items():
        for use in tensor.uses:
            if use.kind == "matmul":
                inner = "attention" if f"{use.module}.".startswith(attention) else "hidden"
                kinds[use.module] = "readout" if use.is_last(name, narrower) else inner
            elif use.kind in ("lookup", "gain"):
                kinds[use.module] = "embedding" if use.kind == "lookup" else "norm"
    return kinds


def curves(records: Sequence[RunRecord], axes: Sequence[Axis]) -> pd.DataFrame:
    """One row for each run, step and output. The records are in order of size."""
    kinds: dict[str, str] = {}
    for axis in reversed(axes):
        if runs := ladders(records, axis)[0]:
            kinds |= _module_kinds(runs[0].structure, runs[-1].structure, axis)

    def kind(label: str) -> str:
        return "attention logits" if LOGITS in label else kinds.get(module_of(label), "other")

    rows = [
        (run.width, run.depth, run.seed, t, label, l1, kind(label))
        for run in records
        for t, values in enumerate(run.activations, 1)
        for label, l1 in values.items()
    ]
    frame = pd.DataFrame(rows, columns=["width", "depth", "seed", "t", "module", "l1", "kind"])
    return frame if "depth" in axes else frame.drop(columns="depth")


def axes_in(settings: dict[str, Any]) -> list[Axis]:
    """Empty for the doctor's report."""
    axes: list[Axis] = settings["axis"].split(" and ") if "axis" in settings else []
    return axes


def along(frame: pd.DataFrame, axis: Axis) -> pd.DataFrame:
    """The rows of the runs that differ along one axis alone, where that has most sizes."""
    other = OTHER_AXIS[axis]
    if other not in frame or frame.empty:
        return frame
    return frame[frame[other] == frame.groupby(other)[axis].nunique().idxmax()]


def steepest_slopes(frame: pd.DataFrame, axis: Axis) -> dict[Any, float]:
    """By kind of layer and step, the log-log slope that is furthest from 0."""
    rows = along(frame, axis)
    if rows.empty:
        return {}
    rows = rows[np.isfinite(rows["l1"]) & (rows["l1"] > 0)]
    x, y = np.log(rows[axis]), np.log(rows["l1"])
    terms = rows[["kind", "t", "module"]].assign(x=x, y=y, xx=x * x, xy=x * y)
    by_curve = terms.groupby(["kind", "t", "module"])
    means = by_curve.mean()[by_curve["x"].nunique() > 1]
    slopes = (means["xy"] - means["x"] * means["y"]) / (means["xx"] - means["x"] ** 2)
    return {key: max(group, key=abs) for key, group in slopes.groupby(level=["kind", "t"])}
