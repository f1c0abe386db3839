"""Turn measurements into exponents: log-log slopes against the width or the depth."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np

from mupkit import names
from mupkit.check.optimizer import Behaviour
from mupkit.check.run import Measurements, Run
from mupkit.check.structure import TensorReading
from mupkit.check.updates import Update

# Of the median gradient. A bias on the keys, or before a batch norm, has no true gradient at all.
_ROUNDING_LEVEL = 1e-5
_KEY_BIAS_LEVEL = 1e-4


class Fit(NamedTuple):
    slope: float
    scatter: float
    """The standard deviation of the logarithms about the line."""
    leverage: float
    """The slope's standard error for each unit of scatter."""


def fit(points: Iterable[tuple[float, float]]) -> Fit | None:
    """None unless there are positive, finite values at two sizes or more."""
    usable = [(math.log(x), math.log(y)) for x, y in points if 0 < y < math.inf]
    if len({x for x, _ in usable}) < 2:
        return None
    x, y = (np.array(column) - np.mean(column) for column in zip(*usable, strict=True))
    slope = float(x @ y / (x @ x))
    scatter = math.sqrt(np.square(y - slope * x).sum() / (len(x) - 2)) if len(x) > 2 else 0.1
    return Fit(slope, scatter, 1 / math.sqrt(x @ x))


def slope(points: Iterable[tuple[float, float]]) -> float | None:
    found = fit(points)
    return found.slope if found else None


@dataclass
class TensorEvidence:
    """One tensor at every size. Against depth, one kind of tensor in all layers together."""

    name: str
    behaviour: Behaviour
    readings: dict[int, TensorReading]
    updates: list[tuple[int, Update]]
    copies: dict[int, int]

    @property
    def largest(self) -> TensorReading:
        return self.readings[max(self.readings)]

    @property
    def module(self) -> str:
        return names.owner(self.name) or self.name

    @property
    def moved(self) -> list[tuple[int, Update]]:
        return [(size, u) for size, u in self.updates if u.resolved and u.rate > 0]

    @property
    def late(self) -> bool:
        """A zero readout or query held its first gradient back."""
        return any(update.step > 1 for _, update in self.moved)

    def exponent(self, quantity: Callable[[TensorReading], float]) -> float | None:
        return slope((size, quantity(reading)) for size, reading in self.readings.items())

    @property
    def share(self) -> Fit | None:
        return fit((size, abs(u.share) * self.copies[size]) for size, u in self.moved)

    @property
    def rate(self) -> float | None:
        # A later step carries momentum from other batches, so only like steps are compared.
        steps = [update.step for _, update in self.moved]
        usual = max(set(steps), key=steps.count, default=0)
        return slope((size, u.rate) for size, u in self.moved if u.step == usual)

    def mean_at(self, size: int, quantity: Callable[[Update], float]) -> float:
        values = [quantity(update) for at, update in self.updates if at == size]
        return geometric_mean(values) if values and min(values) > 0 else 0.0


@dataclass
class Evidence:
    found: Measurements
    runs: list[Run]
    sizes: list[int]
    tensors: dict[str, TensorEvidence]


def gather_evidence(found: Measurements) -> Evidence:
    runs = [run for run in found.runs if not run.first_non_finite]
    sizes = sorted({run.size for run in runs})
    key = names.fold if found.axis == "depth" else str
    behaviours = {key(name): behaviour for name, behaviour in found.behaviours.items()}
    tensors: dict[str, TensorEvidence] = {}
    for size in sizes:
        for name, reading in found.structures[size].tensors.items():
            behaviour = behaviours.get(key(name), Behaviour("adam", False))
            new = TensorEvidence(key(name), behaviour, {}, [], defaultdict(int))
            tensor = tensors.setdefault(key(name), new)
            tensor.readings.setdefault(size, reading)
            tensor.copies[size] += 1
    for run in runs:
        for name, update in run.updates.items():
            tensors[key(name)].updates.append((run.size, update))

    gradients = {name: t.mean_at(sizes[0], lambda u: u.gradient) for name, t in tensors.items()}
    typical = median([value for value in gradients.values() if value] or [0.0])
    for name, tensor in tensors.items():
        level = _KEY_BIAS_LEVEL if tensor.largest.scores_only else _ROUNDING_LEVEL
        is_bias = all(use.kind == "bias" for use in tensor.largest.uses)
        if is_bias and gradients[name] < level * typical:
            tensor.updates = []
    return Evidence(found, runs, sizes, {n: t for n, t in tensors.items() if len(t.readings) > 1})
