"""How a setting's optimum goes with size: a power law, which is a line through its places."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from mupkit.tuning.fitting.optimum import DEVIATE, Optimum
from mupkit.tuning.fitting.scales import Floats
from mupkit.util.stored import Data

_ALIKE = 0.97
"""The correlation of two sizes' errors of shape, if their optima lie at one place on one grid."""
_PHASE = 0.7
"""In steps. The correlation fades as an optimum moves by this much against the grid."""
_OWN_SCATTER = 0.1
_USUAL_EXPONENT = 0.5
"""The spread of exponents around 0, from muP's own to SP's -1."""
_BEND = 0.03, 0.1
"""The standard error of an exponent beyond the runs, for its own sake and as a share of it."""


class Trend(Data):
    """place = level + exponents . (coordinates - centre), with sizes in octaves."""

    level: float
    exponents: list[float]
    errors: list[float]
    """The exponents' standard errors."""
    centre: list[float]
    least: list[float]
    most: list[float]
    """With `least`, the coordinates that the runs span."""
    covariance: list[list[float]]
    """Of the level and the exponents."""
    scatter: float
    """How far true optima lie from the line, as a standard deviation."""

    def interval(self, axis: int) -> tuple[float, float]:
        exponent, reach = self.exponents[axis], DEVIATE * self.errors[axis]
        return exponent - reach, exponent + reach

    def describe(self, axis: int, size: str) -> str:
        low, high = self.interval(axis)
        return f"{size}^{self.exponents[axis]:+.2f} ({low:+.2f} to {high:+.2f})"

    def at(self, coordinates: Floats) -> tuple[float, float, float]:
        """Return the place at a size, and the ends of its interval."""
        terms = np.array([1, *(coordinates - self.centre)])
        place = float(terms @ [self.level, *self.exponents])
        outside = coordinates - np.clip(coordinates, self.least, self.most)
        bends = outside * (_BEND[0] + _BEND[1] * np.abs(self.exponents))
        variance = terms @ self.covariance @ terms + self.scatter**2 + bends @ bends
        reach = DEVIATE * math.sqrt(variance)
        # An exponent that the runs barely show is likelier to be overstated than understated.
        errors = np.array(self.covariance)[1:, 1:]
        doubted = errors @ np.linalg.solve(
            errors + _USUAL_EXPONENT**2 * np.eye(len(errors)), self.exponents
        )
        return (
            place - float(np.clip(terms[1:] @ doubted, -reach, reach)),
            place - reach,
            place + reach,
        )


def _covariance(optima: Sequence[Optimum]) -> Floats:
    """Return the covariance of the optima's errors.

    Noise is independent from size to size. A misjudged shape is not: where the valley keeps its
    place on the grid, every size has nearly the same error, and that moves no exponent.
    """
    facts = [(o.place, o.off_grid, o.step, o.error, o.noise_share) for o in optima]
    places, off_grid, steps, errors, noise_shares = np.transpose(facts)
    moved = np.hypot(np.subtract.outer(places, places), np.subtract.outer(off_grid, off_grid))
    correlation = _ALIKE * np.exp(-np.square(moved / (_PHASE * steps.min())))
    # A cliff can move within the gap beside the optimum, and leave every loss as it was.
    is_walled = np.array([optimum.is_walled for optimum in optima])
    of_shape = errors * np.sqrt(1 - noise_shares) * ~is_walled
    covariance = correlation * np.outer(of_shape, of_shape)
    np.fill_diagonal(covariance, errors**2)
    return covariance


def _estimator(terms: Floats, variances: Floats) -> Floats:
    """Return the matrix that maps places to their weighted least-squares line."""
    weighted = terms.T / variances
    return np.asarray(np.linalg.solve(weighted @ terms, weighted), float)


def _kinship(coordinates: Floats) -> Floats:
    """Return the correlation of sizes' distances from the line, by the coordinates they share.

    What sets one model apart from the law, such as its shape, does so at each length of training.
    """
    shared = (coordinates[:, None] == coordinates[None]).mean(-1)
    return np.asarray((1 - _OWN_SCATTER) * shared + _OWN_SCATTER * np.eye(len(coordinates)))


def _scatter(terms: Floats, residuals: Floats, covariance: Floats, kinship: Floats) -> float:
    """Return the spread of residuals beyond what their errors explain (DerSimonian and Laird)."""
    if len(terms) == terms.shape[1]:
        return 0.0
    variances = covariance.diagonal()
    rest = np.eye(len(terms)) - terms @ _estimator(terms, variances)
    expected, per_unit = (
        ((rest @ c * rest).sum(1) / variances).sum() for c in (covariance, kinship)
    )
    return math.sqrt(max(0, ((residuals**2 / variances).sum() - expected) / per_unit))


def fit_trend(coordinates: Floats, optima: Sequence[Optimum]) -> Trend | None:
    """Return the trend, or None unless the sizes vary in each coordinate independently."""
    if len(optima) < 2 or not coordinates.shape[1]:
        return None
    centre = coordinates.mean(0)
    terms = np.column_stack([np.ones(len(optima)), coordinates - centre])
    if np.linalg.matrix_rank(terms, tol=1e-2) < terms.shape[1]:
        return None
    places, covariance = np.array([o.place for o in optima]), _covariance(optima)
    variances, kinship = covariance.diagonal(), _kinship(coordinates)
    line = _estimator(terms, variances) @ places
    scatter = zigzag = _scatter(terms, places - terms @ line, covariance, kinship)
    if coordinates.shape[1] == 1:
        # A steady drift that bends makes a forecast less sure, but is no less a drift.
        order = coordinates[:, 0].argsort()
        steady = np.empty_like(places)
        steady[order] = optimize.isotonic_regression(
            places[order], weights=1 / variances[order], increasing=bool(line[1] > 0)
        ).x
        zigzag = min(scatter, _scatter(terms, places - steady, covariance, kinship))
    estimator = _estimator(terms, variances + scatter**2)
    level, *exponents = (estimator @ places).tolist()
    errors = np.sqrt((estimator @ (covariance + zigzag**2 * kinship) @ estimator.T).diagonal())
    return Trend(
        level=level,
        exponents=exponents,
        errors=errors[1:].tolist(),
        centre=centre.tolist(),
        least=coordinates.min(0).tolist(),
        most=coordinates.max(0).tolist(),
        covariance=(estimator @ (covariance + scatter**2 * kinship) @ estimator.T).tolist(),
        scatter=scatter,
    )
