"""The picture of a check: rows of curves, and a panel of exponents."""

import re
import textwrap
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mupkit import names
from mupkit.check.records import ROOT, Axis, module_of
from mupkit.check.render.table import along, axes_in

if TYPE_CHECKING:
    from mupkit.check.report import Report

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {
    "other": "#b5b5b5",
    "norm": "#56b4e9",
    "embedding": "#009e73",
    "hidden": "#0072b2",
    "attention": "#e69f00",
    "attention logits": "#cc79a7",
    "readout": "#000000",
}
_BLAMED = "#d7191c"
_MOST_COLUMNS = 6
_MOST_TENSORS = 40


def _over_blocks(name: str, report: "Report") -> str:
    """Across depths, the name with `*` for its block. The shares' names give the stacks."""
    for stack, star, _ in (share.tensor.partition("*") for share in report.shares):
        if star and name.startswith(stack) and not name.startswith(ROOT):
            return stack + re.sub(r"^[^.\[#:]+", "*", name.removeprefix(stack))
    return name


def _curves(axes: Axes, report: "Report", t: int, blamed: set[str]) -> None:
    axis, rows = report.settings["axis"], report.frame
    rows = rows[(rows["t"] == t) & np.isfinite(rows["l1"]) & (rows["l1"] > 0)]
    if axis == "depth":  # no one block exists at every depth, so average over blocks
        labels = {label: _over_blocks(label, report) for label in rows["module"].unique()}
        rows = rows.assign(module=rows["module"].map(labels))
        rows = rows.groupby(["kind", "module", axis, "seed"], as_index=False)["l1"].mean()
        blamed = {_over_blocks(module, report) for module in blamed}
    stats = rows.groupby(["kind", "module", axis])["l1"].agg(["mean", "min", "max"]).reset_index()
    thin = min(1.0, (40 / max(stats["module"].nunique(), 1)) ** 0.4)
    for kind, colour in _COLOURS.items():
        lines, bands, marked = [], [], []
        for label, curve in stats[stats["kind"] == kind].groupby("module"):
            lines.append(curve[[axis, "mean"]].to_numpy())
            low, high = curve[[axis, "min"]].to_numpy(), curve[[axis, "max"]].to_numpy()
            bands.append(np.concatenate([low, high[::-1]]))
            marked += [lines[-1]] if module_of(str(label)) in blamed else []
        axes.add_collection(PolyCollection(bands, fc=colour, alpha=0.18 * thin**2))
        axes.add_collection(LineCollection(marked, colors=_BLAMED, lw=5 * thin, alpha=0.45))
        axes.add_collection(LineCollection(lines, colors=colour, lw=1.4 * thin))


def _exponents(axes: Axes, report: "Report", axis: str) -> None:
    blamed = {tensor for finding in report.findings for tensor in finding.tensors}
    blamed |= {_over_blocks(tensor, report) for tensor in blamed}
    rows: dict[Any, list[Any]] = {}
    for share in report.shares:  # one row has one band
        rows.setdefault((names.abbreviate(share.tensor), share.low, share.high), []).append(share)
    worst = sorted(rows, key=lambda key: -max(s.excess for s in rows[key]))[:_MOST_TENSORS]
    shown = [key for key in rows if key in worst]
    for y, key in enumerate(shown):
        shares = rows[key]
        axes.barh(y, shares[0].high - shares[0].low, 0.8, shares[0].low, color="#d5ecd9")
        for off in (False, True):
            chosen = [s for s in shares if (s.tensor in blamed or s.excess > s.error) == off]
            x, errors = [s.exponent for s in chosen], [s.error for s in chosen]
            axes.errorbar(x, [y] * len(x), xerr=errors, fmt="o", ms=3, c=_BLAMED if off else "k")
    labels = [names.summarize(share.tensor for share in rows[key])[-44:] for key in shown]
    axes.set_yticks(range(len(shown)), labels, fontsize=7)
    axes.axvline(0, color="grey", lw=0.5)
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel(f"exponent against {axis}\n(green: accepted)")
    axes.set_title("Share of the loss change", fontsize=10)


def _along(report: "Report", axis: Axis) -> "Report":
    """The part of a report that one axis gave."""
    return replace(
        report,
        frame=along(report.frame, axis),
        shares=[share for share in report.shares if share.axis in (axis, None)],
        settings=report.settings | {"axis": axis},
        control=report.control and _along(report.control, axis),
    )


def _steps(report: "Report") -> list[int]:
    steps = sorted(report.frame["t"].unique())
    places = np.linspace(0, len(steps) - 1, _MOST_COLUMNS).round().astype(int)
    return [steps[at] for at in np.unique(places)]


def _draw_axis(figure: Any, report: "Report") -> None:
    axis, steps = report.settings["axis"], _steps(report)
    rows = {"muP" if report.control else "model": report}
    if report.control and not report.control.frame.empty:
        rows = {"SP" if axis == "width" else "no depth rule": report.control} | rows
    left, right = figure.subfigures(1, 2, width_ratios=[2.5 * len(steps) + 0.5, 5])
    grid = left.subplots(len(rows), len(steps), sharex=True, sharey=True, squeeze=False)
    sizes = sorted(report.frame[axis].unique())
    blamed = {module for finding in report.findings for module in finding.modules}
    for line, (title, shown) in zip(grid, rows.items(), strict=True):
        for axes, t in zip(line, steps, strict=True):
            axes.set(xscale="log", yscale="log")
            _curves(axes, shown, t, blamed if shown is report else set())
            axes.set_xticks(sizes, map(str, sizes), fontsize=8)
            axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
            axes.autoscale_view()
        line[0].set_ylabel(f"{title}: {shown.verdict}\nmean |activation|")
    for top, bottom, t in zip(grid[0], grid[-1], steps, strict=True):
        top.set_title("t = 1 (initialization)" if t == 1 else f"t = {t}", fontsize=10)
        bottom.set_xlabel(axis)
    present = set(report.frame["kind"])
    keys = [Line2D([], [], c=c, label=kind) for kind, c in _COLOURS.items() if kind in present]
    keys += [Line2D([], [], c=_BLAMED, lw=5, alpha=0.45, label="at fault")] if blamed else []
    left.legend(
        handles=keys, loc="outside lower center", ncols=2 * len(steps), frameon=False, fontsize=9
    )
    _exponents(right.subplots(), report, axis)


def _draw(report: "Report") -> Figure:
    parts = [_along(report, axis) for axis in axes_in(report.settings)]
    height = max(5.0, 2.7 * (2 if report.control else 1) + 1.2)
    size = 2.5 * len(_steps(report)) + 5.5, height * len(parts)
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    for panel, part in zip(figure.subfigures(len(parts), squeeze=False).flat, parts, strict=True):
        _draw_axis(panel, part)
    reason = report.findings[0].message if report.findings else next(iter(report.doubts), "")
    headline = textwrap.shorten(f"Coordinate check: {report.verdict}. {reason}", 330)
    figure.suptitle(textwrap.fill(headline, int(11 * size[0])), fontsize=11)
    return figure


def draw(report: "Report") -> Figure:
    # A dollar sign in a module's name is not mathematics.
    with rc_context({"text.usetex": False}):
        figure = _draw(report)
    labels = (label for axes in figure.axes if axes.containers for label in axes.get_yticklabels())
    for text in [*figure.texts, *labels]:
        text.set_parse_math(False)
    return figure
