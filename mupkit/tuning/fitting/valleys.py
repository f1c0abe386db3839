"""Each size's best settings, with their intervals."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import optimize, special

from mupkit.tuning.fitting.landscapes import Landscape, fit_landscapes, usual_noise
from mupkit.tuning.fitting.points import Points, gather, steps_of
from mupkit.tuning.fitting.runs import Runs, Sizes
from mupkit.tuning.fitting.scales import Floats, Scale
from mupkit.tuning.fitting.surface import Surface

COVERAGE = 0.9
DEVIATE = float(special.ndtri((1 + COVERAGE) / 2))
"""The standard errors from the middle of an interval to its end."""
CLEARLY = 3.0
"""In standard errors."""
_MARGIN = 0.12
"""In steps, at a roughness of 1: for a floor that is sharper than any parabola's."""
_NODES = 41
_LEAST_REACH = 0.004
"""Of an interval, in the grid's steps."""


@dataclass(frozen=True)
class End:
    """One end of an optimum's interval."""

    place: float
    last: float
    """The furthest value on this side that trained."""
    is_open: bool = False
    """Whether the runs leave the optimum free to lie further out."""
    wall: float | None = None
    """The value beyond that which diverged, if there is one."""


@dataclass(frozen=True, kw_only=True)
class Optimum:
    """One setting's optimum at one size, in places."""

    place: float
    tried: float
    """At the point with the least loss."""
    ends: tuple[End, End]
    step: float
    noise_share: float = 1.0
    """The part of its variance that more seeds would remove."""
    off_grid: float = 0.0
    """The distance to the nearest value that was tried."""
    path: Floats | None = None
    """How each fitted setting's best value moves for one octave of this one."""

    @property
    def is_varied(self) -> bool:
        return any(end.last != self.place or end.wall is not None for end in self.ends)

    @property
    def on_edge(self) -> bool:
        """Whether the best value is the last of the grid, with nothing to stop it there."""
        return self.is_varied and any(end.is_open and end.last == self.place for end in self.ends)

    @property
    def is_bracketed(self) -> bool:
        return not any(end.is_open for end in self.ends)

    @property
    def is_walled(self) -> bool:
        """Whether the interval reaches up to a value that diverged."""
        return any(end.place == end.wall for end in self.ends)

    @property
    def is_beside_wall(self) -> bool:
        """Whether it is walled, or the best value that was tried is next to one that diverged."""
        return self.is_walled or any(e.wall is not None and e.last == self.tried for e in self.ends)

    @property
    def error(self) -> float:
        """The standard error."""
        return math.hypot(*(end.place - self.place for end in self.ends)) / math.sqrt(2) / DEVIATE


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
        return self.noise * math.sqrt(2 / self.points.counts.max())

    @cached_property
    def loss(self) -> float:
        """The expected loss at the optimum."""
        surface = self.landscape.surface
        if surface is None:
            return float(self.points.losses.min())
        return float(surface.losses(self.places[None, self.landscape.is_fitted])[0])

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


def _limits(points: Points, axis: int, scale: Scale) -> tuple[End, End]:
    """Return how far a setting's optimum can lie on each side, whatever the losses."""
    steps = steps_of(points.places)
    column, finished = points.places[:, axis], points.finished
    distances = np.abs(points.places - points.best) / steps
    in_line = (np.delete(distances, axis, 1) <= 0.5).all(1)
    ends = []
    for side in (-1, 1):
        # A cliff may run askew, so the points in line with the best one count first.
        for rows in (in_line, np.ones_like(in_line)):
            last = side * (side * column[rows & finished]).max()
            walls = side * column[rows & (side * column > side * last)]
            if len(walls):
                break
        if len(walls):
            ends.append(End(side * walls.min(), last, wall=side * walls.min()))
        elif last == scale.zero and side == (1 if scale.kind == "1-x" else -1):
            ends.append(End(last, last))
        else:
            ends.append(End(last + side * steps[axis], last, is_open=True))
    return ends[0], ends[1]


def _held_optimum(points: Points, axis: int, scale: Scale, noise: float) -> Optimum:
    """Return the best of too few values for a fit. It lies between those that are clearly worse."""
    column, place = points.places[:, axis], points.best[axis]
    level = points.losses.min() + CLEARLY * noise * math.sqrt(2 / points.counts.max())
    ends = []
    for side, limit in zip((-1, 1), _limits(points, axis, scale), strict=True):
        as_good = (side * column[points.losses <= level]).max()
        worse = side * column[points.finished & (side * column > as_good)]
        nearest = worse.min(initial=math.inf)
        is_inside = nearest <= side * limit.last
        ends.append(End(side * nearest, limit.last, wall=limit.wall) if is_inside else limit)
    step = steps_of(points.places)[axis]
    return Optimum(place=place, tried=place, ends=(ends[0], ends[1]), step=step)


def _lowest(surface: Surface, starts: Floats, bounds: Floats) -> Floats:
    """Return the surface's minimum within bounds, from the best of some starting places."""
    starts = np.clip(starts, *bounds.T)
    losses = surface.losses(starts)
    nudges = 1e-3 * np.diag(surface.steps)

    def height_and_slope(place: Floats) -> tuple[float, Floats]:
        around = surface.losses(np.vstack([place, place + nudges, place - nudges]))
        heights = (around - losses.min()) / surface.rise
        above, below = heights[1:].reshape(2, -1)
        return heights[0], (above - below) / (2 * nudges.diagonal())

    start = starts[losses.argmin()]
    found = optimize.minimize(height_and_slope, start, jac=True, bounds=bounds, method="L-BFGS-B")
    return np.asarray(found.x)


def _paths(surface: Surface, place: Floats, bounds: Floats) -> Floats:
    """Return, for each setting, the direction of the valley's floor as that setting grows by 1."""
    count, nudges = len(place), np.diag(surface.steps / 2)
    hessian = np.zeros((count, count))
    for first, second in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        corners = place + first * nudges[:, None] + second * nudges[None]
        hessian += first * second * surface.losses(corners.reshape(-1, count)).reshape(count, count)
    hessian /= np.outer(surface.steps, surface.steps)
    is_free = (bounds[:, 0] < place) & (place < bounds[:, 1]) & (hessian.diagonal() > 0)
    paths = np.eye(count)
    for axis in range(count):
        others = np.flatnonzero(is_free & (np.arange(count) != axis))
        block = hessian[np.ix_(others, others)]
        if len(others) and np.linalg.eigvalsh(block).min() > 0:
            paths[axis, others] = -np.linalg.solve(block, hessian[others, axis])
    return paths


def _crossing(places: Floats, chances: Floats, start: float, side: int, level: float) -> float:
    """Return where the chance passes a level, to one side of a start. Infinite if it never does."""
    beyond = np.flatnonzero((side * (places - start) > 0) & (side * (chances - level) >= 0))
    if not len(beyond):
        return side * math.inf
    after = beyond[::side][0]
    around = sorted([after, np.clip(after - side, 0, len(places) - 1)])
    return float(np.interp(level, chances[around], places[around]))


def _root(places: Floats, chances: Floats, start: float) -> tuple[float, float, float]:
    """Return where the slope is likeliest to be 0, and how far to each side it may be."""
    downhill = -1 if np.interp(start, places, chances) > 0.5 else 1
    middle = float(np.clip(_crossing(places, chances, start, downhill, 0.5), places[0], places[-1]))
    low, high = (_crossing(places, chances, middle, s, (1 + s * COVERAGE) / 2) for s in (-1, 1))
    return middle, low, high


def _end(limit: End, place: float, crossing: float, side: int, step: float) -> End:
    """Return one end of an interval, given where the loss is sure to rise."""
    end = place + side * max(side * (crossing - place), _LEAST_REACH * step)
    # Nothing is known beyond the grid's edge, and the loss may fall right up to a cliff.
    meets_wall = limit.wall is not None and side * end > side * limit.last
    if place == limit.last or meets_wall or side * end >= side * limit.place:
        return limit
    return End(end, limit.last, wall=limit.wall)


def _follow_floor(
    surface: Surface, lowest: Floats, axis: int, path: Floats, limits: list[tuple[End, End]]
) -> tuple[float, tuple[End, End], float]:
    """Return a setting's optimum, the ends of its interval, and the noise's share in that.

    The interval holds the places at which the slope cannot be told from 0. The other settings
    follow the valley's floor, so their uncertainty is in it too.
    """
    (low, high), start, step = limits[axis], lowest[axis], surface.steps[axis]
    near = step * np.sinh(np.linspace(-5, 5, _NODES)) / np.sinh(5)
    far = np.linspace(low.place, high.place, _NODES)
    nodes = np.unique(np.clip([*(start + near), *far], low.place, high.place))
    bounds = np.array([[end.last for end in pair] for pair in limits])
    places = np.clip(lowest + np.outer(nodes - start, path), *bounds.T)
    places[:, axis] = nodes
    slopes = surface.chances_of_rising(places, axis, path)
    # Runs seldom tell a smooth valley from a kinked one, so the interval holds the answers of both.
    middles, lows, highs = np.transpose([_root(nodes, c, start) for c in slopes[:2]])
    middles = np.clip(middles, *bounds[axis])
    place = float(middles.mean())
    margin = _MARGIN * step * min(surface.roughness, 1)
    least, most = lows.min() - margin, highs.max() + margin
    if place in bounds[axis]:  # the slope at the grid's end says little of the gap beside it
        least, most = min(least, place - step / 2), max(most, place + step / 2)
    ends = _end(low, place, least, -1, step), _end(high, place, most, 1, step)
    of_shape = min(1, (np.ptp(middles) + 2 * margin) / (ends[1].place - ends[0].place))
    return place, ends, float(np.interp(place, nodes, slopes.noise_shares) * (1 - of_shape) ** 2)


def _fitted_optima(landscape: Landscape, scales: list[Scale]) -> dict[int, Optimum]:
    """Return the optima of the settings that have a surface, by their index."""
    surface, points = landscape.surface, landscape.points[landscape.rows]
    if surface is None:
        return {}
    axes = np.flatnonzero(landscape.is_fitted).tolist()
    limits = [_limits(points, axis, scales[axis]) for axis in axes]
    bounds = np.array([[end.last for end in pair] for pair in limits])
    lowest = _lowest(surface, points.places[points.finished][surface.used][:, axes], bounds)
    optima = {}
    for index, path in enumerate(_paths(surface, lowest, bounds)):
        axis = axes[index]
        place, ends, noise_share = _follow_floor(surface, lowest, index, path, limits)
        zero = scales[axis].zero
        if zero == points.best[axis] and any(end.place == zero for end in ends):
            place = points.best[axis]  # nothing shows that a little is better than none
        optima[axis] = Optimum(
            place=place,
            tried=points.best[axis],
            ends=ends,
            step=surface.steps[index],
            noise_share=noise_share,
            off_grid=np.abs(points.places[:, axis] - place).min(),
            path=path,
        )
    return optima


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
        noise, fitted = _noise(landscape, typical), _fitted_optima(landscape, scales)
        optima = {
            name: fitted.get(axis) or _held_optimum(landscape.points, axis, scales[axis], noise)
            for axis, name in enumerate(runs.settings)
        }
        valleys[size] = Valley(size=size, landscape=landscape, optima=optima, noise=noise)
    return valleys
