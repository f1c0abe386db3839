"""The scale on which a setting's valley is fitted. A position on it is a *place*, in octaves."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mupkit.errors import MupkitError
from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.trials import Value, rounded
from mupkit.util.stored import Data

Floats = NDArray[np.float64]
Kind = Literal["log", "1-x", "linear", "choice"]
_MOST_OCTAVES = 1000.0  # a float holds no more


class Scale(Data):
    kind: Kind
    offset: float = 0.0
    """Added before the logarithm, to give 0 a place."""
    unit: float = 1.0
    """On a linear scale, the distance that counts as an octave."""
    is_whole: bool = False
    listed: tuple[Value, ...] = ()
    """If there are any, no other value is valid."""

    def places(self, values: Sequence[Any]) -> Floats:
        if self.kind == "choice":
            index = {value: place for place, value in enumerate(self.listed)}
            return np.array([index[value] for value in values], float)
        numbers = np.array(values, float)
        if self.kind == "linear":
            return numbers / self.unit
        return np.log2(1 - numbers if self.kind == "1-x" else numbers + self.offset)

    def value(self, place: float) -> Any:
        """Return the valid value that is nearest to a place."""
        if self.listed:
            return self.listed[np.abs(self.places(self.listed) - place).argmin()]
        number = self._number(place)
        return max(self._least_whole, round(number)) if self.is_whole else number

    @property
    def _least_whole(self) -> float:
        return 1 if self.kind == "log" and not self.offset else -math.inf

    def interval(self, low: float, high: float) -> tuple[Any, Any]:
        """Return the values at two places, in ascending order. Whole numbers round outwards."""
        least, most = sorted([self._number(low), self._number(high)])
        if self.is_whole and math.isfinite(most - least):
            return max(self._least_whole, math.floor(least)), math.ceil(most)
        return least, most

    def _number(self, place: float) -> float:
        if self.kind == "linear":
            return rounded(place * self.unit)
        if place == self.zero:
            return 0.0
        size = 2.0**place if place < _MOST_OCTAVES else math.inf
        if self.kind == "1-x":
            return max(0.0, round(1 - rounded(size), 12))
        return max(0.0, rounded(size - self.offset))

    @property
    def zero(self) -> float | None:
        """The place of 0, if that is the setting's least value."""
        if self.kind == "1-x" or self.offset:
            return float(self.places([0])[0])
        return None

    def label(self, name: str) -> str:
        """Name the quantity whose logarithm a place is."""
        if self.kind == "1-x":
            return f"1 - {name}"
        return f"{name} + {self.offset:.2g}" if self.offset else name


def is_numeric(values: Sequence[Value]) -> bool:
    return all(type(value) in (int, float) for value in values)


def is_continuous(values: Sequence[Value]) -> bool:
    """Return whether values between these are valid. Integers may be counts, and have none."""
    return is_numeric(values) and any(type(value) is float for value in values)


def _usual_kind(name: str, numbers: Floats) -> Kind:
    """Return the natural scale of ascending numbers. What counts in a beta is its distance to 1."""
    least, most = numbers[0], numbers[-1]
    if least < 0 or most == 0:
        return "linear"
    crowds_one = least >= 0.5 and most >= 0.99
    is_average = vocabulary.is_average(name) and most > 0.5
    return "1-x" if most < 1 and (crowds_one or is_average) else "log"


def _offset(positive: Floats) -> float:
    """Return what puts 0 about one of the grid's steps below its least other value."""
    ratios = positive[1:] / positive[:-1]
    ratio = max(2.0, np.median(ratios)) if len(ratios) else 2.0
    return rounded(positive[0] / (ratio - 1))


def natural_scale(
    name: str, values: Sequence[Value], *, is_whole: bool = False, kind: Kind | None = None
) -> Scale:
    """Return the scale for a setting's values, or else the `kind` that the user asks for."""
    if kind == "choice" or not is_numeric(values):
        if kind not in (None, "choice"):
            raise MupkitError(f"{name} has values that are no numbers, so it has no {kind} scale.")
        return Scale(kind="choice", listed=tuple(dict.fromkeys(values)))
    numbers = np.unique(np.array(values, float))
    kind = kind or _usual_kind(name, numbers)
    if kind == "linear":
        unit = np.ptp(numbers) / min(len(numbers) - 1, 8) if len(numbers) > 1 else 1.0
        return Scale(kind=kind, unit=unit, is_whole=is_whole)
    if numbers[0] < 0 or (numbers[-1] >= 1 if kind == "1-x" else numbers[-1] == 0):
        raise MupkitError(
            f"{name} runs from {numbers[0]:g} to {numbers[-1]:g}, which a {kind} scale cannot hold."
        )
    offset = _offset(numbers[1:]) if kind == "log" and numbers[0] == 0 else 0.0
    return Scale(kind=kind, offset=offset, is_whole=is_whole)
