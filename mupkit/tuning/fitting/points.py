"""One size's runs, averaged at each point of the settings, less those that blew up."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mupkit.tuning.fitting.scales import Floats

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
_MOST_STEPS = 8
_SHIFT_ROUNDS = 10
_CLIFF = 25.0
"""A run blew up if it is this many times as steep as the valley below it, and a tenth worse."""
_HIGH_CLIFF = 6.0
"""The same, if its loss is half as high again as the best."""
_LEVEL = 0.12
"""Heights that differ by less than this share are level."""
_ABSURD = 1e30
"""A loss beyond this blew up, even if no run did better."""
_SPIKE = 8.0
"""In typical gaps between the repeats of a point."""


@dataclass(frozen=True, kw_only=True)
class Points:
    places: Floats
    """By point and setting."""
    losses: Floats
    """The mean of the runs that finished. Infinite where most of them diverged."""
    counts: Floats
    """The number of different losses in that mean."""
    squares: Floats
    """The sum of their squared distances to it, less what whole seeds differ by."""
    freedom: Floats
    """The degrees of freedom of that sum."""
    failures: Floats
    """The number of runs that diverged or blew up."""

    def __getitem__(self, chosen: NDArray[np.generic]) -> Self:
        return replace(self, **{name: array[chosen] for name, array in vars(self).items()})

    @property
    def finished(self) -> Mask:
        return np.isfinite(self.losses)

    @property
    def best(self) -> Floats:
        """The places of the point with the least loss."""
        return np.array(self.places[self.losses.argmin()])

    def gap_error(self, noise: float) -> float:
        """Return the standard error of the gap between two points' losses, given a run's noise."""
        return noise * math.sqrt(2 / self.counts.max())


def steps_of(places: Floats) -> Floats:
    """Return the grid's step in each setting. A finer grid, or none, counts as eight steps."""
    levels = np.array([len(np.unique(column)) for column in places.T])
    spans = np.ptp(places, axis=0)
    return np.where(spans > 0, spans / np.clip(levels - 1, 1, _MOST_STEPS), 1.0)


def _plateaus(offsets: Floats, heights: Floats) -> Mask:
    """Find the runs on a level stretch at one end of a setting. Both come sorted by height.

    A valley's wall keeps rising. Runs that blew up all end near the loss of a blind guess.
    """
    is_level = np.zeros(len(heights), bool)
    for column in (*offsets.T, *-offsets.T):
        values, lowest = np.unique(column, return_index=True)
        is_alike = (values > 0) & (
            np.abs(heights[lowest] - heights[lowest[-1]]) < _LEVEL * heights[lowest[-1]]
        )
        if is_alike.any() and np.ptp(values[is_alike]) > 0.9:
            is_level[lowest[is_alike]] = True
    return is_level


def _steepest_below(differs: Mask, steepness: Floats) -> Floats:
    """Return, for each run, the steepest better one that leaves the best in no other setting."""
    below = np.zeros(len(steepness))
    for pattern in np.unique(differs, axis=0):
        comparable = np.where((differs <= pattern).all(1), steepness, 0)
        rows = (differs == pattern).all(1)
        below[rows] = np.maximum.accumulate(np.append(0, comparable[:-1]))[rows]
    return below


def _blow_ups(places: Floats, losses: Floats) -> Mask:
    """Find the runs that lie far above any valley through the better ones."""
    order = losses.argsort()
    best = losses[order[0]]
    heights = losses[order] - best
    offsets = (places[order] - places[order[0]]) / steps_of(places)
    steepness = heights / np.maximum(np.square(offsets).sum(1), 1)
    below = _steepest_below(offsets != 0, steepness)
    # Of the settings in which a run differs from the best: the fewest values among better runs.
    values_below = np.full(len(order), np.inf)
    for column in offsets.T:
        firsts = np.sort(np.unique(column, return_index=True)[1])
        counts = np.searchsorted(firsts, np.arange(len(order)))
        values_below = np.where(column != 0, np.minimum(values_below, counts), values_below)
    # Where losses pass through 0, a share of the best one means nothing.
    unit = 5 * np.median(heights) if best <= 0 < losses.max() else abs(best)
    is_worse, is_high = heights > unit / 10, heights > unit / 2
    is_cliff = (is_worse & (steepness > _CLIFF * below)) | (
        is_high & (steepness > _HIGH_CLIFF * below)
    )
    # Two values on either side of an optimum may be level, and so understate the steepness.
    is_cliff = np.where(values_below > 2, is_cliff, is_high & (steepness > _CLIFF * below))
    is_cliff &= (values_below > 1) & (below > 0)
    is_cliff |= is_high & _plateaus(offsets, heights)
    return np.asarray(losses >= losses[order[is_cliff]].min(initial=np.inf))


def _spikes(point: Indices, losses: Floats) -> Mask:
    """Find the runs that ended far above another run of their own point."""
    least = np.full(point.max() + 1, np.inf)
    np.minimum.at(least, point, losses)
    gaps = losses - least[point]
    if not gaps.any():
        return np.zeros(len(losses), bool)
    return np.asarray(gaps > _SPIKE * np.median(gaps[gaps > 0]))


def _sums(groups: Indices, values: Floats | Mask | None, count: int) -> Floats:
    return np.bincount(groups, values, count).astype(float)


def _means(groups: Indices, values: Floats, count: int = 0) -> Floats:
    return _sums(groups, values, count) / np.maximum(_sums(groups, None, count), 1)


def _seed_shifts(point: Indices, seeds: Indices, losses: Floats) -> Floats:
    """Return what each run's seed adds to all its losses alike. That moves no optimum."""
    shifts = np.zeros(len(losses))
    for _ in range(_SHIFT_ROUNDS):
        shifts = _means(seeds, losses - _means(point, losses - shifts)[point])[seeds]
    return shifts - shifts.mean()


def gather(places: Floats, losses: Floats, seeds: Indices) -> Points:
    """Return the points of one size's runs. `seeds` numbers the runs' seeds from 0."""
    distinct, point = np.unique(places, axis=0, return_inverse=True)
    point, count = point.ravel(), len(distinct)
    is_sound = np.abs(losses) < _ABSURD
    if is_sound.any():
        is_sound[is_sound] = ~_blow_ups(places[is_sound], losses[is_sound])
        is_sound[is_sound] = ~_spikes(point[is_sound], losses[is_sound])
    failures = _sums(point, ~is_sound, count)
    mostly_failed = failures > _sums(point, is_sound, count)
    # Runs with one loss are one run: a row was repeated, or training ignores its seed.
    rows = np.flatnonzero(is_sound)
    rows = rows[np.unique([point[rows], losses[rows]], axis=1, return_index=True)[1]]
    point, losses, seeds = point[rows], losses[rows], seeds[rows]
    counts = _sums(point, None, count)
    freedom = np.maximum(counts - 1, 0)
    shifted = len(np.unique(seeds)) - 1
    if 0 < shifted <= freedom.sum() / 2:
        losses = losses - _seed_shifts(point, seeds, losses)
        freedom *= 1 - shifted / freedom.sum()
    means = _means(point, losses, count)
    return Points(
        places=distinct,
        losses=np.where(mostly_failed, np.inf, means),
        counts=counts,
        squares=_sums(point, np.square(losses - means[point]), count),
        freedom=freedom,
        failures=failures,
    )
