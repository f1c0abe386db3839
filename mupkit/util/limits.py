"""The most work that is accepted. A number beyond these is a slip, and would seem to hang."""

from collections.abc import Iterable
from typing import Any

from mupkit.errors import MupkitError

SEEDS = 1_000
LAYERS = 4_096
CHECK_STEPS = 10_000
"""A check holds every step's batch and activations in memory."""
STEPS = 100_000_000
"""The most steps of a run, a trial, the doctor or an audited schedule."""
SEARCH_TRIALS = 10_000
GRID_TRIALS = 100_000
RETRIES = 2
"""By default, how often a job that failed is tried again."""
IDLE_PASSES = 2_048
"""Backward passes of a watched loop between two updates."""
STRAY_STEPS = 16
"""The most steps of a watched loop before it trains a model."""
LARGEST_SEED = 2**64 - 1
TARGET_WIDTH = 1 << 20
"""The farthest that a check projects to."""


def at_most(limit: int, value: int, what: str) -> int:
    """Return the value. Raise if it is over the limit."""
    if value > limit:
        raise MupkitError(f"{what} is {value:,}, over the limit of {limit:,}.")
    return value


def is_array(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", None) != 0


def positive(value: Any, what: str) -> int:
    if is_array(value) or not hasattr(value, "__index__") or value < 1:
        raise MupkitError(f"{what} must be a positive integer, not {value!r}.")
    return int(value)
