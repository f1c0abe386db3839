"""Locate one size's optimum in each setting: on its surface, or among too few values for one."""

import math

import numpy as np
from scipy import optimize

from mupkit.tuning.fitting.landscapes import Landscape
from mupkit.tuning.fitting.optimum import CLEARLY, COVERAGE, End, Optimum
from mupkit.tuning.fitting.points import Points, steps_of
from mupkit.tuning.fitting.scales import Floats, Scale
from mupkit.tuning.fitting.surface import Surface

_MARGIN = 0.12
"""In steps, at a roughness of 1: for a floor that is sharper than any parabola's."""
_NODES = 41
_LEAST_REACH = 0.004
"""Of an interval, in the grid's steps."""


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


def _inside_worse_values(
    points: Points, axis: int, ends: tuple[End, End], noise: float
) -> tuple[End, End]:
    """Draw an interval in to the values that are clearly worse: a valley has one lowest point."""
    column = points.places[:, axis]
    level = points.losses.min() + CLEARLY * points.gap_error(noise)
    drawn = []
    for side, end in zip((-1, 1), ends, strict=True):
        as_good = (side * column[points.losses <= level]).max()
        worse = (side * column[points.finished & (side * column > as_good)]).min(initial=math.inf)
        is_inside = worse <= min(side * end.place, side * end.last)
        drawn.append(End(side * worse, end.last, wall=end.wall) if is_inside else end)
    return drawn[0], drawn[1]


def held_optimum(points: Points, axis: int, scale: Scale, noise: float) -> Optimum:
    """Return the best of too few values for a fit."""
    ends = _inside_worse_values(points, axis, _limits(points, axis, scale), noise)
    place = points.best[axis]
    return Optimum(place=place, tried=place, ends=ends, step=steps_of(points.places)[axis])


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


def fitted_optima(landscape: Landscape, scales: list[Scale]) -> dict[int, Optimum]:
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
        if len(axes) == 1:
            ends = _inside_worse_values(points, axis, ends, surface.noise)
            place = float(np.clip(place, ends[0].place, ends[1].place))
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
