"""The directions in which a table's sizes vary."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
from scipy import linalg

from mupkit.errors import MupkitError
from mupkit.tuning.fitting.runs import Sizes, as_text
from mupkit.tuning.fitting.scales import Floats

_TIED = 0.2
"""In octaves. A size that stays this near to a power law in the others has no say of its own."""


def _regress(free: Floats, other: Floats) -> Floats:
    return np.asarray(linalg.lstsq(np.column_stack([np.ones(len(free)), free]), other)[0])


class SizeAxes:
    """Tells the size columns that vary freely from those that follow them, as D = 20 N does."""

    def __init__(self, names: Sequence[str], sizes: Sequence[Sizes]) -> None:
        self.names = [*names]
        self._logs = np.log2(np.reshape(sizes, (len(sizes), len(names))))
        self._free: list[int] = []
        self._varied = [axis for axis, column in enumerate(self._logs.T) if len({*column}) > 1]
        for axis in self._varied:
            column, free = self._logs[:, axis], self._logs[:, self._free]
            weights = _regress(free, column)
            is_tied = np.abs(weights[0] + free @ weights[1:] - column).max() <= _TIED
            if not (self._free and is_tied):
                self._free.append(axis)

    @property
    def free(self) -> list[str]:
        return [self.names[axis] for axis in self._free]

    @property
    def tied(self) -> list[str]:
        """The sizes that vary, but only with the free ones."""
        return [self.names[axis] for axis in self._varied if axis not in self._free]

    def coordinates(self, sizes: Sequence[Sizes]) -> Floats:
        """Return the free sizes in octaves, with a row for each."""
        return np.log2(np.reshape(sizes, (len(sizes), len(self.names))))[:, self._free]

    def size_at(self, coordinates: Floats) -> Sizes:
        """Return the size at which the other columns follow the free ones as in the table."""
        weights = _regress(self._logs[:, self._free], self._logs)
        size = 2 ** (weights[0] + coordinates @ weights[1:])
        return tuple(float(f"{value:.6g}") for value in size)

    def reach(self, size: Sizes) -> dict[str, float]:
        """Return the factor by which each free size lies outside the table's. It is 1 inside."""
        logs = np.log2(size)
        outside = logs - np.clip(logs, self._logs.min(0), self._logs.max(0))
        return {self.names[axis]: float(f"{2 ** outside[axis]:.6g}") for axis in self._free}

    def target(self, given: Mapping[str, object]) -> Sizes:
        """Return the size that the user means. Raise if the runs can say nothing of it."""
        numbers = {}
        for name, value in given.items():
            if name not in self.names:
                raise MupkitError(f"{name} is not one of the sizes: {', '.join(self.names)}.")
            if isinstance(value, bool) or not (
                isinstance(value, Real) and 0 < float(value) < math.inf
            ):
                raise MupkitError(f"{name} must be a positive number, not {value!r}.")
            numbers[name] = float(value)
        if not self._free:
            raise MupkitError("A forecast needs runs that trained at two sizes or more.")
        if missing := [name for name in self.free if name not in numbers]:
            raise MupkitError(f"The forecast needs a value for {' and '.join(missing)}.")
        implied = self.size_at(np.log2([numbers[name] for name in self.free]))
        size = dict(zip(self.names, implied, strict=True))
        for name, value in numbers.items():
            if abs(math.log2(value / size[name])) > 2 * _TIED:
                how = f"only together with {' and '.join(self.free)}"
                raise MupkitError(
                    f"The runs {f'vary {name} {how}' if name in self.tied else f'have one {name}'}"
                    f", so they can forecast {name} {as_text(size[name])} there, and not "
                    f"{as_text(value)}. Add runs that vary {name} alone."
                )
        return tuple((size | numbers).values())
