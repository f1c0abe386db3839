"""Tell a fresh init from weights that are trained or rescaled already, and rescale it."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.scaling.runtime.samples import has_structure, sample, size_noise
from mupkit.standalone.plan import SETTINGS
from mupkit.standalone.rule import Rule
from mupkit.standalone.shards import local_values


class Reading(NamedTuple):
    """A sample of one tensor, beside its rule."""

    name: str
    tensor: Tensor
    rule: Rule
    values: Tensor

    @property
    def center(self) -> float:
        """The mean, if the entries lie around it and not around zero, as those of a gain do."""
        mean = float(self.values.mean())
        return mean if self.values.numel() >= 16 and abs(mean) > 3 * self.values.std() else 0.0

    @property
    def size(self) -> float:
        return float((self.values - self.center).square().mean().sqrt())

    @property
    def noise(self) -> float:
        return size_noise(self.values.numel())

    @property
    def is_constant(self) -> bool:
        return bool(self.values.min() == self.values.max())

    def is_about(self, size: float) -> bool:
        return math.isclose(self.size, size, rel_tol=self.noise)

    @property
    def rms(self) -> float:
        return float(self.values.square().mean().sqrt())

    def has_kept(self, rms: float) -> bool:
        """Whether it has an earlier size still. A broadcast or a shard shows other entries."""
        return math.isclose(self.rms, rms, rel_tol=0.01 if self.is_constant else 1.5 * self.noise)

    def is_at(self, magnitude: float) -> bool:
        return math.isclose(abs(float(self.values.mean())), abs(magnitude), rel_tol=0.01)


class Change(NamedTuple):
    reading: Reading
    factor: float
    shift: float


def read(name: str, tensor: Tensor, rule: Rule) -> Reading | None:
    """Return a reading, or None if this rank has no values of the tensor."""
    values = sample(tensor)
    return None if values is None else Reading(name, tensor, rule, values.double())


def trained_tensor(readings: list[Reading]) -> str | None:
    """Return a tensor that shows training: a gain or a bias that varies, or a matrix like most."""
    for reading in readings:
        if reading.rule.constant is not None and not reading.is_constant:
            return reading.name
    matrices = [r for r in readings if r.rule.drawn and r.rule.init != 1 and r.values.ndim > 1]
    learned = [reading.name for reading in matrices if has_structure(reading.values)]
    return learned[0] if len(learned) > len(matrices) / 2 else None


class _Fit(NamedTuple):
    """How the random tensors' sizes compare with the script's own, or with muP's.

    One factor on all of them counts last, since the script's own std may have changed.
    """

    is_close: bool
    spread: float
    common: float


def _fit(readings: list[Reading], *, is_rescaled: bool) -> _Fit:
    wanted = [(r.rule.drawn or 0.0) * (r.rule.init if is_rescaled else 1) for r in readings]
    errors = [math.log(reading.size / size) for reading, size in zip(readings, wanted)]
    common = statistics.median(errors)
    is_close = all(abs(error - common) < 0.05 + r.noise for error, r in zip(errors, readings))
    return _Fit(is_close, math.hypot(*(error - common for error in errors)), abs(common))


def state_of(readings: list[Reading]) -> str:
    """Return "fresh", "rescaled", "trained", or "unknown" where nothing vouches for any."""
    if trained_tensor(readings):
        return "trained"
    drawn = [r for r in readings if r.rule.drawn and r.rule.init and 0 < r.size < math.inf]
    constants = [r for r in readings if r.rule.constant is not None and r.tensor.requires_grad]
    at_start = (r for r in constants if r.rule.constant and r.is_at(r.rule.constant))
    is_unscaled = any(map(_is_due, at_start))
    if is_unscaled or all(r.rule.init == 1 for r in drawn) or (SETTINGS and constants):
        return "fresh"  # or `_change_of` will find that a tensor needs nothing
    fresh, rescaled = (_fit(drawn, is_rescaled=choice) for choice in (False, True))
    if rescaled.is_close and not (fresh.is_close and fresh.common <= rescaled.common):
        return "rescaled"
    if constants:
        return "fresh"  # or training would have moved them
    is_nearer = fresh.is_close or fresh.spread < rescaled.spread / 2
    return "fresh" if is_nearer and not any(has_structure(r.values) for r in drawn) else "unknown"


def _is_due(reading: Reading) -> bool:
    return _change_of(reading) != (1, 0)


def _change_of(reading: Reading) -> tuple[float, float]:
    """Return the factor and the shift that take one tensor of a fresh model to muP's init."""
    rule, unchanged = reading.rule, (1.0, 0.0)
    shift = rule.offset * (rule.init - 1)
    if rule.constant is not None and reading.is_at(rule.constant * rule.init + shift):
        return unchanged
    if not (rule.drawn and rule.init):
        return rule.init, shift
    if not 0 < reading.size < math.inf:
        return unchanged  # it is yet to be drawn
    if reading.is_about(rule.drawn):
        factor = rule.init
    elif has_structure(reading.values):
        return unchanged  # it was copied from a trained model
    elif SETTINGS:
        wanted = rule.drawn * rule.init
        factor = 1.0 if reading.is_about(wanted) else wanted / reading.size
    else:
        factor = rule.init
    if factor == 1:
        return unchanged
    return factor, rule.offset * (rule.fold - 1) + reading.center * (rule.fold - factor)


def changes_of(readings: list[Reading]) -> list[Change]:
    due = (reading for reading in readings if _is_due(reading) or _has_queries_to_clear(reading))
    return [Change(reading, *_change_of(reading)) for reading in due]


def _has_queries_to_clear(reading: Reading) -> bool:
    return bool(reading.rule.zeros) and float((reading.values == 0).double().mean()) < 0.01


@torch.no_grad()
def rescale(name: str, tensor: Tensor, rule: Rule, factor: float, shift: float) -> None:
    for values in local_values(tensor):
        values.mul_(factor).add_(shift)
        if rule.zeros:
            axis, period, first, count = rule.zeros
            if values is not tensor or values.shape[axis] % period:
                raise MupkitError(f"This shard of {name} does not show where its queries are.")
            for run in values.split(period, axis):
                run.narrow(axis, first, count).zero_()
