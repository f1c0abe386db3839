"""Fit every size's surface together: they share what they show of the noise, and drop outliers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from mupkit.tuning.fitting.points import Mask, Points
from mupkit.tuning.fitting.scales import Floats
from mupkit.tuning.fitting.surface import Surface

_USUAL_NOISE = 0.003
"""As a share of the loss. It counts only while the runs are too few to show their own."""
_NOISE_PRIOR = 1.5
"""The standard deviation of its logarithm."""
_NOISE_BETWEEN_SIZES = 0.35
"""The same, from one size to another."""
_TAILS = 8
_LOG_NOISES = np.arange(-5.0, 6.1, 0.3)
_OUTLIER = 4.0
"""In normal deviates."""
_LEAST_MISS = 4.0
"""In usual noises. A smaller miss is only the long tail that real runs have."""
_OUTLIER_ROUNDS = 4
_LEAST_VALUES = 3


@dataclass(frozen=True)
class Landscape:
    """One size's points, and the surface over those settings that have a valley to fit."""

    points: Points
    is_fitted: Mask
    """By setting. The others are held at their best value."""
    rows: Mask
    """The points that have those values."""
    surface: Surface | None
    outliers: int = 0


def _hold(points: Points, is_choice: Mask) -> tuple[Mask, Mask]:
    """Return the settings to fit, and the points at which the others have their best value."""
    is_fitted = ~is_choice
    while True:
        rows = (points.places == points.best)[:, ~is_fitted].all(1)
        columns = points.places[rows & points.finished].T
        has_enough = np.array([len(np.unique(c)) >= _LEAST_VALUES for c in columns], bool)
        if has_enough[is_fitted].all():
            return is_fitted, rows
        is_fitted = is_fitted & has_enough


def _landscape(points: Points, is_choice: Mask, noises: Floats) -> Landscape:
    is_fitted, rows = _hold(points, is_choice)
    sound = points[rows & points.finished]
    if not (is_fitted.any() and np.ptp(sound.losses)):
        return Landscape(points, np.zeros_like(is_fitted), rows, None)
    surface = Surface(replace(sound, places=sound.places[:, is_fitted]), noises)
    return Landscape(points, is_fitted, rows, surface)


def _student(deviates: Floats) -> Floats:
    """Return the log density of Student's t, less a constant. Runs can overrule its tails."""
    return -np.log1p(deviates**2 / _TAILS) * (_TAILS + 1) / 2


def _share_noise(landscapes: Sequence[Landscape]) -> None:
    """Give each surface the other sizes' evidence on the noise, as its prior."""
    surfaces = [landscape.surface for landscape in landscapes if landscape.surface]
    gaps = np.subtract.outer(_LOG_NOISES, _LOG_NOISES) / _NOISE_BETWEEN_SIZES
    near = special.log_softmax(_student(gaps), axis=1)
    votes = [special.logsumexp(near + surface.noise_evidence, axis=1) for surface in surfaces]
    typical = sum(votes) + _student(_LOG_NOISES / _NOISE_PRIOR)
    for surface, own in zip(surfaces, votes, strict=True):
        surface.weigh(special.logsumexp(near + (typical - own)[:, None], axis=0))


def _without_outlier(landscape: Landscape, usual: float) -> Points | None:
    """Return the points less the one that the others explain least, if it is far off."""
    surface, points = landscape.surface, landscape.points
    if surface is None:
        return None
    deviates, misses = surface.surprises()
    worst = deviates.argmax()
    if deviates[worst] < _OUTLIER or misses[worst] < _LEAST_MISS * usual:
        return None
    row = np.flatnonzero(landscape.rows & points.finished)[surface.used[worst]]
    return points[np.arange(len(points.losses)) != row]


def usual_noise(sizes: Sequence[Points]) -> float:
    """Return the noise to expect of a run, before any is measured."""
    lowest = [np.sort(points.losses[points.finished])[:3] for points in sizes]
    return _USUAL_NOISE * (float(np.median([np.abs(losses).max() for losses in lowest])) or 1.0)


def fit_landscapes(sizes: Sequence[Points], is_choice: Mask) -> list[Landscape]:
    """Fit each size, of which each has a point that finished."""
    usual = usual_noise(sizes)
    noises = usual * np.exp(_LOG_NOISES)
    landscapes = [_landscape(points, is_choice, noises) for points in sizes]
    _share_noise(landscapes)
    for _ in range(_OUTLIER_ROUNDS):
        cleaned = [_without_outlier(landscape, usual) for landscape in landscapes]
        if all(points is None for points in cleaned):
            break
        for index, points in enumerate(cleaned):
            if points is not None:
                outliers = landscapes[index].outliers + 1
                landscapes[index] = replace(
                    _landscape(points, is_choice, noises), outliers=outliers
                )
        _share_noise(landscapes)
    return landscapes
