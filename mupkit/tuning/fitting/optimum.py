"""One setting's optimum at one size, and the ends of its interval."""

import math
from dataclasses import dataclass

from scipy import special

from mupkit.tuning.fitting.scales import Floats

COVERAGE = 0.9
DEVIATE = float(special.ndtri((1 + COVERAGE) / 2))
"""The standard errors from the middle of an interval to its end."""
CLEARLY = 3.0
"""In standard errors."""


@dataclass(frozen=True)
class End:
    """One end of an optimum's interval."""

    place: float
    last: float
    """The furthest value on this side that trained."""
    is_open: bool = False
    """Whether the runs leave the optimum free to lie further out."""
    wall: float | None = None
    """The value beyond that which diverged, if there is one."""


@dataclass(frozen=True, kw_only=True)
class Optimum:
    """One setting's optimum at one size, in places."""

    place: float
    tried: float
    """At the point with the least loss."""
    ends: tuple[End, End]
    step: float
    noise_share: float = 1.0
    """The part of its variance that more seeds would remove."""
    off_grid: float = 0.0
    """The distance to the nearest value that was tried."""
    path: Floats | None = None
    """How each fitted setting's best value moves for one octave of this one."""

    @property
    def is_varied(self) -> bool:
        return any(end.last != self.place or end.wall is not None for end in self.ends)

    @property
    def on_edge(self) -> bool:
        """Whether the best value is the last of the grid, with nothing to stop it there."""
        return self.is_varied and any(end.is_open and end.last == self.place for end in self.ends)

    @property
    def is_bracketed(self) -> bool:
        return not any(end.is_open for end in self.ends)

    @property
    def is_walled(self) -> bool:
        """Whether the interval reaches up to a value that diverged."""
        return any(end.place == end.wall for end in self.ends)

    @property
    def is_beside_wall(self) -> bool:
        """Whether it is walled, or the best value that was tried is next to one that diverged."""
        return self.is_walled or any(e.wall is not None and e.last == self.tried for e in self.ends)

    @property
    def error(self) -> float:
        """The standard error."""
        return math.hypot(*(end.place - self.place for end in self.ends)) / math.sqrt(2) / DEVIATE
