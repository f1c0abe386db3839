"""Compare the ratio of two learning rates with the ratio of their factors."""

from __future__ import annotations

TELLING = 1.2  # factors that are closer than this cannot be told apart
_PLANNED, _EXACT = 1.1, 1.03  # a fault must fit more closely than the plan


def near(first: float, second: float, tolerance: float) -> bool:
    return second / tolerance < first < second * tolerance


def times_applied(found: float, planned: float, exact: float = _EXACT) -> int | None:
    """Return how often the planned ratio is in the one that was found: 1, 0, 2, or else None."""
    if near(found, planned, _PLANNED):
        return 1
    return next((times for times in (0, 2) if near(found, planned**times, exact)), None)
