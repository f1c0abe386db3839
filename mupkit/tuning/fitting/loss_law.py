"""The best loss against size: E + A / N^a + B / D^b, with a term for each free size."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from mupkit.tuning.fitting.optimum import COVERAGE
from mupkit.tuning.fitting.scales import Floats
from mupkit.tuning.fitting.valleys import Valley

_USUAL_POWER, _POWER_SPREAD = 0.35, 0.6
"""A prior on a and b: their median, and the spread of their logarithm. Few sizes show no bend."""
_USUAL_SCATTER, _SCATTER_FREEDOM = 0.003, 3
"""A prior on how far sizes lie from the law, as a share of the loss, and its degrees of freedom."""
_TOGETHER = 1.5
"""The prior spread of the product of two sizes' gains, each as a share of the loss. A larger model
makes more of the same tokens."""
_BEND = 0.12
"""The standard error of the gain beyond the runs, as a share of that gain."""
_WANDER = 0.003
"""More of that error, as a share of the loss, for each octave beyond the runs."""
_UNTUNED = 0.02
"""The share of its loss that tuning might save a size which has one point."""


def _error(valley: Valley) -> float:
    """Return the standard error of a size's best loss, which may lie beyond the grid's edge."""
    variance = valley.noise**2 / valley.points.counts.max()
    if valley.points.finished.sum() == 1:
        variance += (_UNTUNED * valley.loss) ** 2
    for name, optimum in valley.optima.items():
        sides = optimum.place + np.array([-1, 1]) * optimum.step / 10
        if optimum.on_edge and (losses := valley.profile(name, sides)) is not None:
            variance += (10 * (losses.max() - valley.loss)) ** 2  # the edge's slope, for one step
    return math.sqrt(variance)


class LossLaw:
    def __init__(self, coordinates: Floats, valleys: Sequence[Valley]) -> None:
        """`coordinates` has each valley's free sizes, in octaves."""
        losses = np.array([valley.loss for valley in valleys])
        errors = np.array([_error(valley) for valley in valleys])
        self._span, self._centre = (coordinates.min(0), coordinates.max(0)), coordinates.mean(0)
        self._is_positive = bool(losses.min() > 0)
        count = coordinates.shape[1]
        self._unit = float(np.abs(losses).mean() or 1)
        usual = _USUAL_SCATTER * self._unit
        spare = max(0, len(losses) - 1 - 2 * count)
        self._freedom, self._scatter = spare + _SCATTER_FREEDOM, usual

        def residuals(parameters: Floats) -> Floats:
            misses = (self._law(parameters, coordinates) - losses) / np.hypot(errors, self._scatter)
            return np.concatenate([misses, parameters[1 + count :]])

        self._parameters = np.array([losses.mean(), *np.zeros(2 * count + math.comb(count, 2))])
        for _ in range(3):
            found = optimize.least_squares(residuals, self._parameters, x_scale="jac")
            self._parameters, self._covariance = found.x, np.linalg.pinv(found.jac.T @ found.jac)
            misses = np.square(found.fun[: len(losses)]).sum() * self._scatter**2
            self._scatter = math.sqrt((misses + _SCATTER_FREEDOM * usual**2) / self._freedom)

    def _law(self, parameters: Floats, coordinates: Floats) -> Floats:
        """Return the loss. The parameters are its level and slopes at the centre, then deviates.

        Unlike E, A and B, those are nearly independent, so a linear error holds for them. The
        deviates say how far each power, and each pair's product, is from its prior.
        """
        count = len(self._centre)
        (level,), slopes, bends, pairs = np.split(parameters, [1, 1 + count, 1 + 2 * count])
        powers = _USUAL_POWER * np.exp(np.clip(_POWER_SPREAD * bends, -8, 2.5))
        distances = (coordinates - self._centre) * math.log(2)
        gains = slopes * -np.expm1(-powers * distances) / powers
        first, second = np.triu_indices(count, 1)
        together = (gains[..., first] * gains[..., second]) @ pairs * _TOGETHER / self._unit
        return np.asarray(level + gains.sum(-1) + together)

    def at(self, coordinates: Floats) -> tuple[float, float, float]:
        """Return the best loss at a size, and the ends of its interval."""
        loss = float(self._law(self._parameters, coordinates))
        gradient = optimize.approx_fprime(self._parameters, lambda p: self._law(p, coordinates))
        gain = loss - self._law(self._parameters, np.clip(coordinates, *self._span))
        octaves = np.linalg.norm(coordinates - np.clip(coordinates, *self._span))
        variance = gradient @ self._covariance @ gradient + self._scatter**2
        variance += (_BEND * gain) ** 2 + (_WANDER * self._unit * octaves) ** 2
        reach = float(special.stdtrit(self._freedom, (1 + COVERAGE) / 2)) * math.sqrt(variance)
        least = 0.0 if self._is_positive else -math.inf
        return max(least, loss), max(least, loss - reach), max(least + reach, loss + reach)
