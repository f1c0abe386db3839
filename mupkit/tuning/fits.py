"""Where the optimum of a grid lies between its points, and how sure that is."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mupkit.tuning.trials import Settings, TrialResult, Value, rounded
from mupkit.util.stored import Data, Measured

Space = Mapping[str, Sequence[Value]]
Floats = NDArray[np.float64]
_DRAWS = 200
COVERAGE = 0.9


class Estimate(Data):
    """One setting's optimum."""

    value: Value
    tried: Value
    """The best of the values that were trained."""
    low: Value = None
    """With `high`, the interval; None for a setting that is no number."""
    high: Value = None
    on_edge: bool = False


class Fit(Data):
    estimates: dict[str, Estimate]
    loss: Measured
    """The mean over seeds at the grid's best point."""
    noise: float
    """The standard error of such a mean; 0 if there is one seed."""

    @property
    def settings(self) -> Settings:
        return {name: estimate.value for name, estimate in self.estimates.items()}


def is_numeric(values: Sequence[Value]) -> bool:
    return all(type(value) in (int, float) for value in values)


def is_continuous(values: Sequence[Value]) -> bool:
    """Return whether values between these are valid. Integers may be counts, and have none."""
    return is_numeric(values) and any(type(value) is float for value in values)


def loss_table(results: Sequence[TrialResult], space: Space) -> Floats:
    """Return the losses, with one axis for each setting, and a last one for the seeds."""
    seeds = sorted({result.seed for result in results})
    table = np.full([*map(len, space.values()), len(seeds)], math.inf)
    for result in results:
        point = [values.index(result.settings[name]) for name, values in space.items()]
        table[(*point, seeds.index(result.seed))] = result.score
    return table


def best_point(means: Floats) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(means.argmin(), means.shape)))


def _vertex(coordinates: Sequence[Floats], losses: Floats) -> Floats | None:
    """Fit c + g.x + x.Hx/2 to a block of points, and return its minimum if that is among them."""
    if not np.isfinite(losses).all():
        return None
    points, count = np.array([*product(*coordinates)]), len(coordinates)
    pairs = [*combinations_with_replacement(range(count), 2)]
    terms = [np.ones(len(points)), *points.T, *(points[:, i] * points[:, j] for i, j in pairs)]
    weights = np.linalg.lstsq(np.transpose(terms), losses.ravel(), rcond=None)[0]
    upper = np.zeros((count, count))
    upper[np.triu_indices(count)] = weights[1 + count :]
    hessian = upper + upper.T
    if np.linalg.eigvalsh(hessian).min() <= 0:
        return None
    vertex = np.linalg.solve(hessian, -weights[1 : 1 + count])
    inside = (points.min(0) <= vertex) & (vertex <= points.max(0))
    return vertex if inside.all() else None


def _optimum(means: Floats, space: Space) -> list[Any]:
    """Return the minimum of a quadratic around the best point; in log2, for positive values.

    Settings interact, as lr and decay do, so they are fitted together. Where that surface has no
    minimum among the neighbours, each gets a parabola of its own.
    """
    at, columns = best_point(means), [*space.values()]
    optimum: list[Any] = [values[index] for values, index in zip(columns, at, strict=True)]
    near = {
        axis: np.array(values[at[axis] - 1 : at[axis] + 2], dtype=float)
        for axis, values in enumerate(columns)
        if is_continuous(values) and 0 < at[axis] < len(values) - 1
    }

    def fit(axes: list[int]) -> bool:
        block = tuple(slice(i - 1, i + 2) if axis in axes else i for axis, i in enumerate(at))
        scaled = [np.log2(near[axis]) if near[axis][0] > 0 else near[axis] for axis in axes]
        vertex = _vertex([(x - x[1]) / (x[2] - x[0]) for x in scaled], means[block])
        if vertex is None:
            return False
        for axis, x, offset in zip(axes, scaled, vertex, strict=True):
            place = x[1] + offset * (x[2] - x[0])
            optimum[axis] = rounded(2**place if near[axis][0] > 0 else place)
        return True

    if near and not fit([*near]):
        for axis in near:
            fit([axis])
    return optimum


def _noise(table: Floats) -> tuple[float, int]:
    """Return the standard error of a mean near the best point, and its degrees of freedom.

    A seed shifts all its losses alike, which moves no optimum, so the noise is what is left after
    the points' means and the seeds' means. One seed leaves nothing.
    """
    seeds = table.shape[-1]
    block = tuple(slice(max(0, index - 1), index + 2) for index in best_point(table.mean(-1)))
    near = table[block].reshape(-1, seeds)
    near = near[np.isfinite(near).all(1)]
    freedom = (len(near) - 1) * (seeds - 1)
    if freedom < 1:
        return 0.0, 0
    residuals = near - near.mean(0) - near.mean(1, keepdims=True) + near.mean()
    return math.sqrt(np.square(residuals).sum() / freedom / seeds), freedom


def _noisy_optima(means: Floats, space: Space, noise: float, freedom: int) -> list[list[Any]]:
    """Draw the optima that other seeds could have given. The noise's size is uncertain too."""
    random = np.random.default_rng(0)
    errors = noise * np.sqrt(freedom / random.chisquare(freedom, _DRAWS))
    return [_optimum(means + random.normal(0, error, means.shape), space) for error in errors]


def fit_grid(results: Sequence[TrialResult], space: Space) -> Fit:
    """Fit one size's trials. With one seed, an interval spans the best point's neighbours."""
    table = loss_table(results, space)
    means = table.mean(-1)
    at = best_point(means)
    optimum = _optimum(means, space)
    noise, freedom = _noise(table)
    draws = _noisy_optima(means, space, noise, freedom) if freedom else []
    estimates = {}
    for axis, (name, values) in enumerate(space.items()):
        index, last = at[axis], len(values) - 1
        low, high, on_edge = None, None, False
        if is_numeric(values):
            low, high = values[max(0, index - 1)], values[min(last, index + 1)]
            on_edge = last > 0 and index in (0, last) and values[index] != 0
        if is_numeric(values) and draws:
            ordered = sorted(draw[axis] for draw in draws)
            tail = round(_DRAWS * (1 - COVERAGE) / 2)
            low, high = min(ordered[tail], optimum[axis]), max(ordered[-tail - 1], optimum[axis])
        estimates[name] = Estimate(
            value=optimum[axis], tried=values[index], low=low, high=high, on_edge=on_edge
        )
    return Fit(estimates=estimates, loss=means[at], noise=noise)
