"""The loss around one size's optimum: a quadratic, plus a Gaussian process for what that misses.

Two things are unknown: the noise of a run, and the valley's *roughness*, which is the share by
which its curvature changes from place to place. Every answer is averaged over both, by how well
they explain the runs. So a grid too coarse to show that a valley is lopsided still allows for it.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import linalg, special
from scipy.spatial.distance import cdist

from mupkit.tuning.fitting.points import Indices, Points, steps_of
from mupkit.tuning.fitting.scales import Floats

_ROUGHNESS = np.array([0.04, 0.12, 0.35, 1.0, 3.0])
_ROUGHNESS_PRIOR = np.array([0.1, 0.15, 0.25, 0.4, 0.1])
_LENGTH = 4.0
"""Of the Matern kernel, in the grid's steps. Its curvature then changes within about two."""
_VAGUE = 50.0
"""The prior's spread of the quadratic's terms, in rises."""
_SKEW = 0.7
"""The same for a term in two settings. At 2, the valley's floor would be level."""
_LOPSIDED = 0.8
"""The same for the share by which one wall's curvature is above the mean of the two."""
_WALLS = 0.03
"""How much less a point says as it climbs the wall, which may be of any shape."""
_HIGHEST = 300.0
"""In rises. Higher points say nothing, and would cost the others their digits."""
_MOST_POINTS = 200
_SLOPE_STEP = 0.03


class Slopes(NamedTuple):
    """At each of some places, the chance that the loss rises there."""

    smooth: Floats
    """If the valley's curvature changes gradually."""
    kinked: Floats
    """If it may also jump at that very place: each wall of the valley has its own."""
    noise_shares: Floats
    """The part of the doubt that is due to noise, and not to the valley's shape."""


def _inner(a: Floats, b: Floats) -> Floats:
    """Return, for each roughness, the inner product of each row of a with each row of b."""
    return a @ b.swapaxes(1, 2)


def _rises(x: Floats, heights: Floats) -> Floats:
    """Return roughly how much the loss rises over one step from the floor, in each setting."""
    pairs = [x[:, i] * x[:, j] for i, j in combinations(range(x.shape[1]), 2)]
    terms = np.column_stack([x**2, x, *pairs, np.ones(len(x))])
    floor = np.sort(heights)[min(3 ** x.shape[1], 4 * x.shape[1], len(x)) - 1]
    weights = 1 / (heights + (floor or heights.max()))
    found = linalg.lstsq(terms * weights[:, None], heights * weights, cond=1e-4)[0]
    curvatures, slopes = np.abs(found[: 2 * x.shape[1]]).reshape(2, -1)
    rises = np.maximum(curvatures, slopes / 4)
    return np.maximum(rises, max(1e-3 * rises.max(), 1e-6 * heights.max()))


def _thinned(x: Floats) -> Indices:
    """Choose among too many points: more of those that are near the best."""
    order = np.square(x).sum(1).argsort(kind="stable")
    if len(x) <= _MOST_POINTS:
        return order
    spare = (len(x) - _MOST_POINTS) * np.linspace(0, 1, _MOST_POINTS) ** 2
    return order[np.arange(_MOST_POINTS) + spare.astype(int)]


class Surface:
    """Takes and returns places in octaves, and losses in the table's own unit.

    Arrays over the unknowns have an axis for the roughness, and then one for the noise.
    """

    def __init__(self, points: Points, noises: Floats) -> None:
        """`points` have finite losses that differ. `noises` are the levels to average over."""
        self.steps, self._centre = steps_of(points.places), points.best
        self._floor = points.losses.min()
        x, heights = self._scaled(points.places), points.losses - self._floor
        rises = _rises(x, heights)
        self.rise = float(rises.max())
        self._rises = rises / self.rise
        is_low = heights <= max(_HIGHEST * self.rise, np.median(heights))
        self.used = np.flatnonzero(is_low)[_thinned(x[is_low])]
        """The rows of `points` that the fit rests on."""
        self._x, heights = x[self.used], heights[self.used] / self.rise
        self._noises = noises / self.rise

        # A mean of more runs has less noise. Weighing it so makes the noise alike for all points,
        # and one decomposition then serves every level of noise.
        self._roots = np.sqrt(points.counts[self.used])
        walls = np.diag(np.square(_WALLS * heights**1.5)) * _ROUGHNESS[:, None, None] ** 2
        covariance = (self._kernel(self._x, self._x) + walls) * np.outer(self._roots, self._roots)
        spectrum, self._vectors = np.linalg.eigh(covariance)
        self._precision = 1 / (np.maximum(spectrum, 1e-9)[:, None] + self._noises[:, None] ** 2)
        observed = self._rotated(heights)
        self._solved = observed[:, None] * self._precision
        misfit = (observed[:, None] * self._solved - np.log(self._precision)).sum(-1)

        # Runs high on the walls are noisier than those that place the optimum.
        floor = points[points.losses.argsort()[: max(3, len(points.losses) // 2)]]
        misfit += floor.squares.sum() / noises**2 + 2 * floor.freedom.sum() * np.log(noises)
        self._evidence = np.log(_ROUGHNESS_PRIOR)[:, None] - misfit / 2
        self.weigh(np.zeros(len(noises)))

    @property
    def noise_evidence(self) -> Floats:
        """The log likelihood of each level of noise."""
        return special.logsumexp(self._evidence, axis=0)

    def weigh(self, noise_prior: Floats) -> None:
        """Weigh the unknowns, given the log prior of each level of noise."""
        self._log_weights = special.log_softmax(self._evidence + noise_prior)
        self._weights = np.exp(self._log_weights)
        solved = np.einsum("rs,rsn->rn", self._weights, self._solved)
        by_roughness = np.einsum("rmn,rn->rm", self._vectors, solved) * self._roots
        self._quadratic = self._terms(self._x).T @ by_roughness.sum(0)
        self._rough = _ROUGHNESS**2 @ by_roughness

    @property
    def noise(self) -> float:
        """The likely standard deviation of one run's loss."""
        return float(np.exp(self._weights.sum(0) @ np.log(self._noises)) * self.rise)

    @property
    def roughness(self) -> float:
        """The likely share by which the curvature changes."""
        return float(np.exp(self._weights.sum(1) @ np.log(_ROUGHNESS)))

    def _scaled(self, places: Floats) -> Floats:
        return (places - self._centre) / self.steps

    def _terms(self, x: Floats) -> Floats:
        """Return the quadratic's terms, each times the spread of its prior."""
        even = x * np.sqrt(self._rises)
        pairs = [_SKEW * even[:, i] * even[:, j] for i, j in combinations(range(x.shape[1]), 2)]
        return np.column_stack([np.full(len(x), _VAGUE), _VAGUE * x, _VAGUE * x**2, *pairs])

    def _rough_kernel(self, a: Floats, b: Floats) -> Floats:
        """Return the covariance at a roughness of 1: Matern's, for a process with two derivatives.

        What it adds to a quadratic grows as distance^2.5, so this stretch keeps each setting's
        roughness in step with its own rise.
        """
        stretch = self._rises**0.4 / _LENGTH
        s = cdist(a * stretch, b * stretch)
        return (2 * _LENGTH**2) ** 2 * (1 + s + s**2 / 3) * np.exp(-s)

    def _kernel(self, a: Floats, b: Floats) -> Floats:
        rough = _ROUGHNESS[:, None, None] ** 2 * self._rough_kernel(a, b)
        return self._terms(a) @ self._terms(b).T + rough

    def losses(self, places: Floats) -> Floats:
        """Return the expected loss at each row of places."""
        x = self._scaled(places)
        heights = self._terms(x) @ self._quadratic + self._rough_kernel(x, self._x) @ self._rough
        return self._floor + self.rise * heights

    def _rotated(self, columns: Floats) -> Floats:
        """Return rows over the points, in the basis in which their covariance is diagonal."""
        return (columns * self._roots) @ self._vectors

    def chances_of_rising(self, places: Floats, axis: int, path: Floats) -> Slopes:
        """Return the chance that the loss rises along a path, at each row of places."""
        x, direction = self._scaled(places), path / self.steps
        half = _SLOPE_STEP * direction / np.abs(direction).max()
        start, end = x - half, x + half
        shared = self._rotated(self._kernel(end, self._x) - self._kernel(start, self._x))
        own, between = self._rough_kernel(half[None], np.array([half, -half]))[0]
        rough = 2 * (own - between) * _ROUGHNESS**2
        prior = np.square(self._terms(end) - self._terms(start)).sum(1) + rough[:, None]
        mean = _inner(self._solved, shared)
        variance = np.maximum(prior[:, None] - _inner(self._precision, shared**2), 1e-12)

        smooth = np.tensordot(self._weights, special.ndtr(mean / np.sqrt(variance)))
        noisy = _inner(np.square(self._precision * self._noises[:, None]), shared**2)
        noise_shares = np.minimum(np.tensordot(self._weights, noisy / variance), 1)

        # One more term, with a weight of unit variance, is a rank-one update of all the above.
        offsets = self._x[:, axis] - x[:, [axis]]
        kink = self._rotated(_LOPSIDED * self._rises[axis] * offsets * np.abs(offsets))
        doubt = 1 / (1 + _inner(self._precision, kink**2))
        pull, overlap = _inner(self._solved, kink), _inner(self._precision, kink * shared)
        deviates = (mean - overlap * doubt * pull) / np.sqrt(variance + overlap**2 * doubt)
        gain = (doubt * pull**2 + np.log(doubt)) / 2
        weights = special.softmax(self._log_weights[..., None] + gain, axis=(0, 1))
        return Slopes(smooth, (weights * special.ndtr(deviates)).sum((0, 1)), noise_shares)

    def surprises(self) -> tuple[Floats, Floats]:
        """Return each used point's distance from what the others expect: in deviates, and loss."""
        precision = _inner(self._precision, self._vectors**2)
        misses = _inner(self._solved, self._vectors) / precision
        deviates = misses * np.sqrt(precision)
        # Take each point's own say out of the weights.
        without = self._log_weights[..., None] + (deviates**2 - np.log(precision)) / 2
        weights = special.softmax(without, axis=(0, 1))
        tails = [(weights * special.ndtr(z)).sum((0, 1)) for z in (deviates, -deviates)]
        miss = np.abs((weights * misses).sum((0, 1))) / self._roots * self.rise
        return -special.ndtri(np.minimum(*tails)), miss
