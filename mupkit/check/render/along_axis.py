"""The part of a report that belongs to one axis, the width or the depth."""

import re
from collections import defaultdict
from collections.abc import Callable

import pandas as pd

from mupkit.check.diagnose.fit_summary import Summary
from mupkit.check.diagnose.shares import Share
from mupkit.check.records import ROOT, Axis
from mupkit.check.report_data import ReportData
from mupkit.check.sizes import OTHER_AXIS
from mupkit.util.power_law import slope


def axes_in(report: ReportData) -> list[Axis]:
    """Return the axes that were checked. The doctor's report has none."""
    if "axis" not in report.settings:
        return []
    axes: list[Axis] = report.settings["axis"].split(" and ")
    return axes


def frame_along(report: ReportData, axis: Axis) -> pd.DataFrame:
    """Return the rows of the runs that differ along one axis alone, where that has most sizes."""
    frame, other = report.frame, OTHER_AXIS[axis]
    if other not in frame or frame.empty:
        return frame
    return frame[frame[other] == frame.groupby(other)[axis].nunique().idxmax()]


def shares_along(report: ReportData, axis: Axis) -> list[Share]:
    return [share for share in report.shares if share.axis in (axis, None)]


def summary_along(report: ReportData, axis: Axis) -> Summary | None:
    if report.evidence and axis != axes_in(report)[0]:
        return report.evidence.across_depths
    return report.evidence


def over_blocks(report: ReportData, axis: Axis) -> Callable[[str], str]:
    """Return a function that puts `*` in a block's place in a name, if the axis is the depth.

    Across depths, no one block exists at every size.
    """
    stacks: list[str] = []
    if axis == "depth":
        labels = (share.tensor for share in report.shares if "*" in share.tensor)
        stacks = list(dict.fromkeys(label.partition("*")[0] for label in labels))

    def rename(name: str) -> str:
        for stack in stacks:
            if name.startswith(stack) and not name.startswith(ROOT):
                return stack + re.sub(r"^[^.\[#:]+", "*", name.removeprefix(stack))
        return name

    return rename


def steepest_slopes(report: ReportData, axis: Axis) -> dict[tuple[str, int], float]:
    """Return the curves' log-log slope that is furthest from 0, by kind of layer and step."""
    rows = frame_along(report, axis)
    if rows.empty:
        return {}
    curves = defaultdict(list)
    columns = (rows[key].tolist() for key in ("kind", "t", "module", axis, "l1"))
    for kind, t, module, size, l1 in zip(*columns, strict=True):
        curves[kind, t, module].append((size, l1))
    slopes = defaultdict(list)
    for (kind, t, _), points in sorted(curves.items()):
        if (value := slope(points)) is not None:
            slopes[kind, t].append(value)
    return {key: max(values, key=abs) for key, values in slopes.items()}
