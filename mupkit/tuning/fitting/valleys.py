"""Each size's best settings, with their intervals."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from mupkit.tuning.fitting.landscapes import Landscape, fit_landscapes, usual_noise
from mupkit.tuning.fitting.locating import fitted_optima, held_optimum
from mupkit.tuning.fitting.optimum import CLEARLY, Optimum
from mupkit.tuning.fitting.points import Points, gather
from mupkit.tuning.fitting.runs import Runs, Sizes
from mupkit.tuning.fitting.scales import Floats

_USUAL_DIP = 0.01
"""As a share of the loss. Between level points, a valley may go this far below them all."""


@dataclass(frozen=True, kw_only=True)
class Valley:
    """All that is known of one size."""

    size: Sizes
    landscape: Landscape
    optima: dict[str, Optimum]
    noise: float
    """The standard deviation of one run's loss."""

    @property
    def points(self) -> Points:
        return self.landscape.points

    @property
    def places(self) -> Floats:
        return np.array([optimum.place for optimum in self.optima.values()])

    @property
    def noise_between_points(self) -> float:
        """The standard error of the difference between two points' losses."""
        return self.points.gap_error(self.noise)

    @cached_property
    def loss(self) -> float:
        """The expected loss at the optimum."""
        surface = self.landscape.surface
        if surface is None:
            return float(self.points.losses.min())
        expected = surface.losses(self.places[None, self.landscape.is_fitted])[0]
        # A parabola through a very high point dips too far. The next best points bound the dip.
        best, _, third, *_ = np.sort(self.points.losses[self.landscape.rows])
        return float(max(expected, best - max(third - best, _USUAL_DIP * abs(best))))

    def places_of(self, name: str) -> Floats:
        """Return each point's place in one setting."""
        return self.points.places[:, [*self.optima].index(name)]

    def clear_sides(self, name: str) -> list[bool]:
        """Return whether the loss is clearly higher at a setting's least place, and at its most."""
        ends = self.optima[name].ends
        losses = self.profile(name, np.array([end.last for end in ends]))
        if losses is None:
            return [not end.is_open for end in ends]
        is_higher = losses - self.loss > CLEARLY * self.noise_between_points
        return [end.wall is not None or bool(up) for end, up in zip(ends, is_higher, strict=True)]

    def profile(self, name: str, places: Floats) -> Floats | None:
        """Return the loss at a setting's places, with the others at their best, if fitted."""
        optimum, surface = self.optima[name], self.landscape.surface
        if surface is None or optimum.path is None:
            return None
        is_fitted = self.landscape.is_fitted
        ends = np.array([[end.last for end in o.ends] for o in self.optima.values()])[is_fitted]
        is_own = np.array([other == name for other in self.optima])[is_fitted]
        losses = []
        for follow in (0, 0.5, 1, 1.5):  # far from the optimum, the floor bends away from the path
            path = np.where(is_own, 1, follow * optimum.path)
            moved = self.places[is_fitted] + np.outer(places - optimum.place, path)
            losses.append(surface.losses(np.clip(moved, *ends.T)))
        return np.min(losses, axis=0)


def _noise(landscape: Landscape, elsewhere: float) -> float:
    if landscape.surface:
        return landscape.surface.noise
    points = landscape.points
    freedom = points.freedom.sum()
    return math.sqrt((points.squares.sum() + elsewhere**2) / (freedom + 1))


def find_valleys(runs: Runs) -> dict[Sizes, Valley]:
    """Return the valley of each size at which some point trained, from the smallest size up."""
    seeds = np.zeros(len(runs.losses), np.intp)
    if runs.seeds is not None:
        seeds = pd.factorize(pd.Series(runs.seeds), use_na_sentinel=False)[0]
    by_size = {
        size: gather(runs.places[rows], runs.losses[rows], seeds[rows])
        for size, rows in runs.by_size.items()
    }
    by_size = {size: points for size, points in by_size.items() if points.finished.any()}
    if not by_size:
        return {}
    scales = [runs.scales[name] for name in runs.settings]
    is_choice = np.array([scale.kind == "choice" for scale in scales], bool)
    landscapes = fit_landscapes([*by_size.values()], is_choice)
    measured = [landscape.surface.noise for landscape in landscapes if landscape.surface]
    typical = float(np.median(measured)) if measured else usual_noise([*by_size.values()])
    valleys = {}
    for size, landscape in zip(by_size, landscapes, strict=True):
        noise, fitted = _noise(landscape, typical), fitted_optima(landscape, scales)
        optima = {
            name: fitted.get(axis) or held_optimum(landscape.points, axis, scales[axis], noise)
            for axis, name in enumerate(runs.settings)
        }
        valleys[size] = Valley(size=size, landscape=landscape, optima=optima, noise=noise)
    return valleys
