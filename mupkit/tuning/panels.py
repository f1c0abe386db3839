"""The loss against each setting, for each stage of a sweep. The picture and the page draw these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mupkit.tuning import doubts
from mupkit.tuning.curves import Curve
from mupkit.tuning.fits import Fit, Floats, Space, is_numeric, loss_table
from mupkit.tuning.search import search_ranges
from mupkit.tuning.stages import Findings
from mupkit.tuning.trials import TrialResult, Value


@dataclass(frozen=True)
class Profile:
    """The loss at the best of the other settings."""

    label: str
    places: list[float]
    losses: Floats
    """By place and seed. NaN where a trial diverged."""
    best: tuple[float, float]
    """The optimum's place and loss."""
    interval: tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class Panel:
    title: str
    setting: str
    values: Sequence[Value]
    """What the axis must hold. Values that are no numbers are placed at 0, 1, 2 and so on."""
    loss_limits: tuple[float, float] | None
    group: str
    """The parametrization or the stage."""
    profiles: list[Profile] = field(default_factory=list)
    trials: list[tuple[float, TrialResult]] = field(default_factory=list)
    """A search's, each at its place."""
    carried: float | None = None

    @property
    def label(self) -> str:
        return "learning rate" if self.setting == "lr" else self.setting

    @property
    def is_log(self) -> bool:
        numbers: Any = self.values
        return is_numeric(self.values) and min(numbers) > 0


def _loss_limits(results: Sequence[TrialResult]) -> tuple[float, float] | None:
    """Return the range of losses to show, less a near-divergence that would flatten the rest."""
    finite = [result.loss for result in results if math.isfinite(result.loss)]
    if not (finite and min(finite) < max(finite)):
        return None
    low = min(finite)
    high = min(max(finite), 2 * low) if low > 0 else max(finite)
    return low - 0.06 * (high - low), high + 0.06 * (high - low)


def _profile(
    label: str, name: str, space: Space, results: Sequence[TrialResult], fit: Fit
) -> Profile:
    values, table = space[name], loss_table(results, space)
    table = np.moveaxis(table, [*space].index(name), 0).reshape(len(values), -1, table.shape[-1])
    losses = table[range(len(values)), table.mean(-1).argmin(1)]
    losses[np.isinf(losses)] = math.nan
    best: Any = fit.estimates[name]
    if not is_numeric(values):
        place = values.index(best.value)
        return Profile(label, [*range(len(values))], losses, (place, fit.loss), None)
    places: Any = [*values]
    return Profile(label, places, losses, (best.value, fit.loss), (best.low, best.high))


def _grid_panel(found: Findings, parametrization: str, name: str) -> Panel:
    grid, fits = found.design.grid, found.fits[parametrization]
    finding = name
    if not any(math.isfinite(fit.loss) for fit in fits.values()):
        finding = "every trial diverged"
    elif name == found.design.lr_name and len(fits) > 1:
        finding = f"the optimum drifts {doubts.drift(fits, name):.1f} octaves"
    trials = {size: found.on_grid(parametrization, size) for size in fits}
    return Panel(
        title=f"{grid.label(parametrization)}: {finding}" if grid.control else finding,
        setting=name,
        values=grid.space[name],
        loss_limits=_loss_limits(found.grid),
        group=grid.label(parametrization) if grid.control else "grid",
        profiles=[
            _profile(f"{grid.axis} {size}", name, grid.space, trials[size], fit)
            for size, fit in fits.items()
        ],
    )


def _search_panel(found: Findings, name: str) -> Panel:
    tried: list[Any] = [(found.design.defaults | r.settings)[name] for r in found.search]
    carried: Any = found.best[name].value if found.best else None
    ends = search_ranges(found.design)[name]
    return Panel(
        title="Search",
        setting=name,
        values=[value for value in (*tried, carried, *ends) if value is not None],
        loss_limits=_loss_limits(found.search),
        group="search",
        trials=[*zip(tried, found.search, strict=True)],
        carried=carried,
    )


def _curves_panel(curves: Sequence[Curve], labels: Sequence[str], title: str) -> Panel:
    name, results = curves[0].name, [result for curve in curves for result in curve.results]
    return Panel(
        title=title,
        setting=name,
        values=[result.settings[name] for result in results],
        loss_limits=_loss_limits(results),
        group="follow-ups",
        profiles=[
            _profile(label, name, {name: curve.values}, curve.results, curve.fit)
            for label, curve in zip(labels, curves, strict=True)
        ],
    )


def varied_settings(found: Findings) -> list[str]:
    space = found.design.grid.space
    return [name for name, values in space.items() if len(values) > 1] or [*space][:1]


def read_panels(found: Findings) -> list[Panel]:
    design, grid = found.design, found.design.grid
    panels = [
        _grid_panel(found, parametrization, name)
        for parametrization in reversed(grid.parametrizations)
        for name in varied_settings(found)
    ]
    if curves := found.winner_curves:
        labels = [f"{grid.axis} {getattr(curve.size, grid.axis)}" for curve in curves]
        panels.append(_curves_panel(curves, labels, "The winner, on fresh seeds"))
    if found.search:
        panels += [_search_panel(found, name) for name in search_ranges(design)]
    for name in dict.fromkeys(curve.name for curve in found.size_curves):
        curves = [curve for curve in found.size_curves if curve.name == name]
        labels = [
            f"batch {c.size.batch_size or design.batch_size}, {c.size.steps or design.steps} steps"
            for c in curves
        ]
        panels.append(_curves_panel(curves, labels, "Other batch sizes and lengths"))
    return panels
