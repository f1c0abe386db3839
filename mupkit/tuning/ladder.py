"""The values that a sweep may try in a range, and beyond it."""

import math
from dataclasses import dataclass
from typing import Any

from mupkit.tuning.fitting.scales import Scale, natural_scale

_LEAST_STEPS = 8


@dataclass(frozen=True)
class Ladder:
    """Even steps of at most an octave on a setting's scale. Rungs 0 and `steps` are the ends."""

    scale: Scale
    origin: float
    step: float
    steps: int

    @classmethod
    def across(cls, name: str, low: float, high: float) -> "Ladder":
        scale = natural_scale(name, [low, high])
        first, last = scale.places([low, high]).tolist()
        steps = max(_LEAST_STEPS, math.ceil(round(abs(last - first), 2)))
        return cls(scale, first, (last - first) / steps, steps)

    def value(self, rung: float) -> Any:
        return self.scale.value(self.origin + rung * self.step)

    def rung(self, value: Any) -> float:
        return float(self.scale.places([value])[0] - self.origin) / self.step

    def reaches(self, rung: float) -> bool:
        """Whether a rung may be tried. A range grows by at most its own length on each side."""
        return -self.steps <= rung <= 2 * self.steps

    @property
    def coarse(self) -> list[float]:
        """The rungs to start from. The ends are tried only if the losses lead there."""
        return [float(round(self.steps * quarter / 4)) for quarter in (1, 2, 3)]
