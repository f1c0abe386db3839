"""Tell whether a scheduler has applied the groups' factors itself, as GPT-NeoX's does.

Groups that were made with one value and different factors tell it exactly: either their values are
still equal, or those values are equal once the factors are taken out.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from mupkit.errors import MupkitWarning


class Written(NamedTuple):
    """One group's learning rate or decay."""

    value: float
    factor: float
    """What muP multiplies it by."""
    base: float
    """The base model's value when the group was made."""


def _agree(points: Iterable[tuple[float, float]]) -> bool:
    """Whether two groups with different factors have the same value."""
    return any(
        math.isclose(value, next_value, rel_tol=1e-6) and factor != next_factor
        for (value, factor), (next_value, next_factor) in pairwise(sorted(points))
    )


def _evidence(groups: Sequence[Written]) -> set[bool]:
    signs = set()
    if _agree((g.value, g.factor) for g in groups):
        signs.add(False)
    if _agree((g.value / g.factor, g.factor) for g in groups):
        signs.add(True)
    return signs


def has_factors(groups: Sequence[Written]) -> bool | None:
    """Whether the values include their factors; None if they do not show it."""
    groups = [group for group in groups if group.value > 0]
    by_base = defaultdict(list)
    for group in groups:
        by_base[group.base].append(group)
    signs = {sign for alike in by_base.values() for sign in _evidence(alike)}
    if not signs:
        # A scheduler writes one value into all groups, or multiplies each one's own.
        multiples = [g._replace(value=g.value / g.base) for g in groups if g.base]
        signs = _evidence(groups) | _evidence(multiples)
    return signs.pop() if len(signs) == 1 else None


class Convention:
    """What one optimizer's scheduler does. After a step that does not show it, the answer stays."""

    def __init__(self, applies: bool, doubt: str, change: str) -> None:
        self.applies, self.doubt, self.change = applies, doubt, change
        self.is_told = self.is_final = False

    def read(self, groups: Sequence[Written], *, is_likely: bool = False) -> bool:
        """`groups` have been written to. `is_likely` says that the answer so far needs no proof."""
        if self.is_final or all(group.factor == 1 or not group.value for group in groups):
            return self.applies
        applies = has_factors(groups)
        if applies is None:
            self.is_final = True
            if not (self.is_told or is_likely):
                warnings.warn(self.doubt, MupkitWarning, stacklevel=6)
            return self.applies
        if self.is_told and applies != self.applies:
            warnings.warn(self.change, MupkitWarning, stacklevel=6)
        self.applies, self.is_told = applies, True
        return applies
