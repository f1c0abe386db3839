"""The runs that a fit takes: their sizes, settings and losses, as arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mupkit.tuning.fitting.points import Indices
from mupkit.tuning.fitting.scales import Floats, Scale
from mupkit.tuning.trials import Value

Sizes = tuple[float, ...]
"""One value for each size column."""
_NAMED_SIZES = 6
_SAME_SIZE = 0.03
"""In octaves. A count of tokens is rounded to whole batches, and so differs from run to run."""
_SAME_SETTING = 0.01
"""In octaves. People write one learning rate with three digits, and with four."""


def _merged(places: Floats, tolerance: float) -> Indices:
    """Return, for each row, the row of the commonest place among those that are nearly its own."""
    distinct, first, index, counts = np.unique(
        places, return_index=True, return_inverse=True, return_counts=True
    )
    commonest = np.empty(len(distinct), np.intp)
    start = 0
    while start < len(distinct):
        end = np.searchsorted(distinct, distinct[start] + tolerance, side="right")
        commonest[start:end] = first[start + counts[start:end].argmax()]
        start = int(end)
    return commonest[index]


def as_text(value: Any) -> str:
    """Write a setting or a size for people. A beta keeps the digits that part it from 1."""
    if isinstance(value, float) and 0.99 < value < 1:
        return f"{value:.7g}"
    if isinstance(value, float) or (type(value) is int and abs(value) >= 10**6):
        return f"{value:.0f}" if 10**3 <= abs(value) < 10**6 else f"{value:.4g}"
    return str(value)


def size_text(size: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {as_text(value)}" for name, value in size.items())


@dataclass(frozen=True, kw_only=True)
class Runs:
    sizes: Mapping[str, Sequence[float]]
    settings: Mapping[str, Sequence[Value]]
    scales: Mapping[str, Scale]
    losses: Floats
    """Not finite for a run that diverged."""
    seeds: Sequence[Any] | None = None
    held_decay: float | None = None
    """The runs' weight decay, if they have one that is not among the settings."""
    notes: list[str] = field(default_factory=list)
    """What was left out of the table, or taken for granted."""
    argument: Callable[[str], str] = str
    """What the user changes to give a setting other values."""

    @cached_property
    def places(self) -> Floats:
        """By run and setting."""
        columns = [self.scales[name].places(values) for name, values in self.settings.items()]
        merged = [places[_merged(places, _SAME_SETTING)] for places in columns]
        return np.reshape(merged, (len(columns), len(self.losses))).T

    @cached_property
    def by_size(self) -> dict[Sizes, Indices]:
        """Each size's rows, from the smallest size to the largest."""
        columns = [np.array(values) for values in self.sizes.values()]
        merged = [values[_merged(np.log2(values), _SAME_SIZE)].tolist() for values in columns]
        rows: dict[Sizes, list[int]] = {}
        for row, size in enumerate(zip(*merged, strict=True)):
            rows.setdefault(size, []).append(row)
        ordered = sorted(rows, key=lambda size: (np.log2(size).sum(), size))
        return {size: np.array(rows[size]) for size in ordered}

    def value(self, name: str, place: float) -> Any:
        """Return a setting's value at a place, with all its digits if a run had it."""
        rows = np.flatnonzero(self.places[:, [*self.settings].index(name)] == place)
        return self.settings[name][rows[0]] if len(rows) else self.scales[name].value(place)

    def describe(self, size: Sizes) -> str:
        return size_text(dict(zip(self.sizes, size, strict=True)))

    def describe_all(self, sizes: Sequence[Sizes]) -> str:
        """Name a few sizes, and count the rest: "width 32, 64 and 128". Empty if there are none."""
        names = [f"({self.describe(size)})" for size in sizes[: _NAMED_SIZES // len(self.sizes)]]
        if len(self.sizes) == 1 and sizes:
            names = [self.describe(sizes[0]), *(as_text(size) for (size,) in sizes[1:_NAMED_SIZES])]
        if len(sizes) > len(names):
            names.append(f"{len(sizes) - len(names)} more")
        return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
