"""The names that a plan defines. `writer.py` puts a real one in this module's place."""

from __future__ import annotations

from typing import Any

from mupkit.standalone.rule import Rule

BASE_WIDTH = 1
WIDTH: int | None = None
"""The one width that the plan is for, if it is not for all."""
CONSTANTS: tuple[str, ...] = ()
"""The keywords of `plan`."""
ONE_RATE = False
"""Whether the factors make up for a schedule that was seen to write one rate into all groups."""
OPTIMIZER: str | None = None
SETTINGS: dict[str, Any] = {}
"""A sweep's tuned settings. With them, random tensors are also brought to the sweep's stds."""
UNSEEN: list[str] = []
"""What the plan assumes of a run, and cannot verify. Each follows the word "that"."""


def plan(width: float, **constants: float) -> list[Rule]:
    raise NotImplementedError


def heads(width: float) -> dict[str, float]:
    """Return the attributes that show the size of attention's heads, with their values."""
    raise NotImplementedError
