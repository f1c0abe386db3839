"""What a sweep says: where each size's best lr lies, and what carrying one over costs."""

import math

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from mupkit.experiment.trials import TrialResult
from mupkit.stored import Data, Measured, Versioned


class Optimum(Data):
    lr: float
    """The best lr on the grid."""
    loss: Measured
    octave: float
    """log2 of the best lr, from a parabola through that point and its neighbours."""
    on_edge: bool


class Outcome(Data):
    """One parametrization's result."""

    optima: dict[int, Optimum]
    drift: Measured
    """Octaves between the highest and the lowest optimum."""
    carried: dict[int, Measured]
    """Each size's loss at the smallest size's best lr."""
    bigger_is_better: bool
    carried_flops: float
    """Tuning the smallest size, and one run of the largest; per seed."""
    retuned_flops: float
    """Tuning the largest size; per seed."""
    warnings: list[str]


class SweepSummary(Versioned):
    FORMAT = "sweep-summary"

    sp: Outcome
    mup: Outcome


def as_frame(results: list[TrialResult]) -> pd.DataFrame:
    """One row for each result. A trial that diverged has an infinite loss."""
    frame = pd.DataFrame([result.to_dict() for result in results])
    frame = frame.astype({"search": "Int64", "depth": "Int64"}).fillna({"loss": math.inf})
    return frame.sort_values(["parametrization", "width", "depth", "lr", "seed"], ignore_index=True)


def label(parametrization: str, axis: str) -> str:
    control = "SP" if axis == "width" else "no depth rule"
    return "muP" if parametrization == "mup" else control


def _optimum(losses: pd.Series) -> Optimum:
    octaves, values = np.log2(losses.index.to_numpy(float)), losses.to_numpy()
    at = int(values.argmin())
    on_edge, octave = at in (0, len(values) - 1), octaves[at]
    near = slice(at - 1, at + 2)
    if not on_edge and np.isfinite(values[near]).all():
        curvature, tilt, _ = np.polyfit(octaves[near], values[near], 2)
        octave = -tilt / (2 * curvature) if curvature > 0 else octave
    return Optimum(lr=losses.index[at], loss=values[at], octave=octave, on_edge=on_edge)


def _mean_losses(trials: pd.DataFrame, axis: str) -> dict[int, pd.Series]:
    """A learning rate at which any seed diverged has an infinite mean."""
    return {
        int(size): rows.groupby("lr")["loss"].agg(lambda losses: np.mean(losses.to_numpy()))
        for size, rows in trials.groupby(axis)
    }


def summarize(trials: pd.DataFrame, axis: str) -> Outcome:
    curves = _mean_losses(trials, axis)
    optima = {size: _optimum(losses) for size, losses in curves.items()}
    small, large = min(curves), max(curves)
    lr, seeds = optima[small].lr, trials["seed"].nunique()
    carried = {size: float(losses[lr]) for size, losses in curves.items()}
    flops = trials.groupby([axis, "lr"])["flops"].sum() / seeds
    octaves = [best.octave for best in optima.values() if math.isfinite(best.loss)] or [math.nan]
    warnings = []
    for size, best in optima.items():
        if not math.isfinite(best.loss):
            warnings.append(f"every trial of {axis} {size} diverged; lower --lrs.")
        elif best.on_edge:
            warnings.append(f"the optimum of {axis} {size} is on the grid's edge; widen --lrs.")
    return Outcome(
        optima=optima,
        drift=max(octaves) - min(octaves),
        carried=carried,
        bigger_is_better=bool((np.diff(np.minimum(list(carried.values()), 1e30)) < 0).all()),
        carried_flops=flops[small].sum() + flops[large, lr],
        retuned_flops=flops[large].sum(),
        warnings=warnings,
    )


def draw(trials: pd.DataFrame, outcomes: dict[str, Outcome], axis: str) -> Figure:
    figure = Figure(figsize=(5.2 * len(outcomes), 4.2), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(outcomes), sharey=True, squeeze=False)[0]
    for axes, (name, outcome) in zip(panels, outcomes.items(), strict=True):
        shown = trials[trials["parametrization"] == name]
        curves = _mean_losses(shown, axis)
        colours = colormaps["viridis"](np.linspace(0.85, 0, len(curves)))
        for colour, (size, losses) in zip(colours, curves.items(), strict=True):
            rows = shown[shown[axis] == size].replace(math.inf, math.nan).groupby("lr")["loss"]
            axes.plot(losses.replace(math.inf, math.nan), "o-", c=colour, ms=3, label=str(size))
            axes.fill_between(losses.index, rows.min(), rows.max(), color=colour, alpha=0.15, lw=0)
            best = outcome.optima[size]
            axes.plot(2**best.octave, best.loss, "*", c=colour, ms=14, mec="k", zorder=5)
        axes.set_xscale("log", base=2)
        axes.set_xlim(shown["lr"].min() / 1.3, shown["lr"].max() * 1.3)
        finding = f"the optimum drifts {outcome.drift:.1f} octaves"
        finding = "every trial diverged" if shown["diverged"].all() else finding
        axes.set_title(f"{label(name, axis)}: {finding}")
        axes.set_xlabel("learning rate")
        axes.legend(title=axis, frameon=False)
    panels[0].set_ylabel("validation loss")
    finite = trials["loss"][np.isfinite(trials["loss"])]
    if len(finite) > 1 and finite.min() < finite.max():  # a near-divergence would flatten the rest
        panels[0].set_ylim(0.97 * finite.min(), min(1.03 * finite.max(), 2 * finite.min()))
    return figure
