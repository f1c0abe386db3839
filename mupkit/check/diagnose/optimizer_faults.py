"""Faults of the optimizer and its scheduler, one function a cause."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.layers import Fault
from mupkit.check.diagnose.wording import about, correction, power, snapped
from mupkit.check.findings import Finding
from mupkit.check.records import Update
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util.power_law import slope


def _drifting(evidence: Evidence) -> Iterator[tuple[TensorEvidence, np.ndarray, float]]:
    """Yield each tensor, its lr's exponent at each step, and that before the scheduler came."""
    if len(evidence.schedules) < 2:
        return
    small, large = min(evidence.schedules), max(evidence.schedules)
    first, last = evidence.schedules[small], evidence.schedules[large]
    span = math.log(large / small)
    length = 1 + min(first.steps, last.steps)

    @cache
    def exponents(narrow: int, wide: int) -> np.ndarray:
        a, b = np.asarray(first.lrs[narrow])[:length], np.asarray(last.lrs[wide])[:length]
        usable = np.minimum(a, b) > THRESHOLDS.negligible_lr
        return np.log(np.divide(b, a, np.full(length, np.nan), where=usable)) / span

    for tensor in evidence.tensors.values():
        before, after = tensor.groups.get(small), tensor.groups.get(large)
        if before and after and tensor.largest.trainable:
            initial = math.log(after.lr / before.lr) / span if before.lr and after.lr else 0.0
            yield tensor, exponents(before.index, after.index), initial


def scheduler(evidence: Evidence, lr_faults: list[Fault]) -> Finding | None:
    """Return a finding if the scheduler changes how learning rates scale, at any step."""
    start = evidence.runs[0].first_step
    excess = {fault.tensor.name: fault.excess for fault in lr_faults}
    allowed = {fault.tensor.name: fault.tolerance for fault in lr_faults}
    schedules = evidence.schedules.values()
    lrs = (tensor.lr or 0.0 for tensor in evidence.tensors.values())
    is_flat = all(abs(lr) < THRESHOLDS.exponent_tolerance for lr in lrs)
    one_lr = is_flat and all(schedule.overwrites for schedule in schedules)
    # One that takes each group's learning rate from another key passes on what the groups say.
    heeds_groups = any(schedule.key for schedule in schedules)
    blamed, errors = [], []
    for tensor, exponents, initial in _drifting(evidence):
        if np.isnan(exponents[start:]).all():
            continue
        trained = exponents[start:][~np.isnan(exponents[start:])][0]
        varies = np.nanmax(exponents) - np.nanmin(exponents) > THRESHOLDS.schedule_drift
        is_wrong = tensor.name in excess and not heeds_groups
        if varies or (is_wrong and (one_lr or abs(trained - initial) > allowed[tensor.name])):
            blamed.append(tensor)
            errors.append(np.nan_to_num(exponents - trained + excess.get(tensor.name, 0.0)))
    if not blamed:
        return None
    error = max(errors, key=lambda series: np.abs(series).max())
    worst = error[np.abs(error).argmax()]
    steps = np.flatnonzero(np.abs(error) >= min(THRESHOLDS.schedule_drift, abs(worst)) / 2)
    when = (
        f"between steps {steps[0]} and {steps[-1]} of the {len(error) - 1} audited, the scheduler"
    )
    if not all(schedule.audited for schedule in schedules):
        when = "in its first steps, the loop's schedule"
    return about(
        "scheduler",
        blamed,
        f"{when} leaves the learning rate of {{}} off by up to {power(evidence.axis, worst)}.",
        "It must multiply each group's own lr, in warm-up and at the minimum lr too, and not "
        "write one value into all groups. If it divides by width_mult, set that key in each group.",
        float(worst),
        0.0,
    )


def _decay_growth(tensor: TensorEvidence) -> float:
    """Return the exponent of lr times decay, or 0 if it cannot be told."""
    decay = slope((size, group.weight_decay) for size, group in tensor.groups.items())
    if decay is None or tensor.lr is None:
        return 0.0
    if not tensor.behaviour.model.spectral:
        return decay + tensor.lr
    # Muon's step has a shape factor that its decay lacks, and its group may have an lr that the
    # optimizer scales again. Each can make one of these too high.
    return min(decay + tensor.lr, slope(tensor.decays.items()) or 0.0)


def weight_decay(evidence: Evidence, wrong_lrs: set[str]) -> Finding | None:
    """Return a finding if decay is L2 under Adam, or if lr times decay grows."""
    tensors = [tensor for tensor in evidence.tensors.values() if tensor.largest.trainable]
    if coupled := [tensor for tensor in tensors if tensor.behaviour.coupled_decay]:
        return about(
            "weight-decay",
            coupled,
            "the decay of {} is added to the gradient before Adam normalizes it (L2). Gradients "
            "shrink with width, so decay takes over in a wide model.",
            "Use AdamW.",
        )
    growing = {
        tensor.name: _decay_growth(tensor) for tensor in tensors if tensor.name not in wrong_lrs
    }
    growing = {name: x for name, x in growing.items() if x > THRESHOLDS.max_decay_growth}
    if not growing:
        return None
    worst = max(growing.values())
    finding = about(
        "weight-decay",
        [evidence.tensors[name] for name in growing],
        f"learning rate times decay of {{}} grows as {power(evidence.axis, worst)}.",
        f"Keep lr times decay fixed: take the decay and {correction(evidence.axis, worst)}.",
        worst,
        0.0,
    )
    return replace(finding, corrections=tuple((n, -snapped(x)) for n, x in growing.items()))


def _growth(update: Update) -> float:
    """Return the factor by which a gradient will grow with the zero inits that held it back."""
    return THRESHOLDS.late_gradient_growth ** (update.step - 1)


def _damping(tensor: TensorEvidence, size: int) -> float:
    """Return the part of a step that eps leaves, once any zero init ahead of it has grown."""

    def grown(update: Update) -> float:
        growth = _growth(update)
        return growth * update.damping / (growth * update.damping + 1 - update.damping)

    return tensor.mean_at(size, grown)


def _extrapolated(first: float, last: float, stretch: float) -> float:
    """Return the damping d at the end of a longer span.

    1 / d - 1 is eps over the gradient, which is a power of the size.
    """
    if stretch == 1 or not 0 < last < first < 1:
        return last
    start, end = 1 / first - 1, 1 / last - 1
    return float(1 / (1 + start * (end / start) ** stretch))


def epsilon(evidence: Evidence, *, forward_is_wrong: bool) -> Finding | None:
    """Return a finding if Adam's eps shrinks the steps of larger models."""
    small, large = evidence.sizes[0], evidence.sizes[-1]
    damped = {}
    for tensor in evidence.tensors.values():
        first, last = _damping(tensor, small), _damping(tensor, large)
        last = _extrapolated(first, last, evidence.stretch)
        exponent = (slope([(small, first), (large, last)]) or 0.0) / evidence.stretch
        # Gradients that are small for another reason are no fault of eps.
        excused = tensor.is_tiny or (forward_is_wrong and first > THRESHOLDS.undamped_step)
        shrunk = last < THRESHOLDS.min_undamped_step
        if exponent < -THRESHOLDS.exponent_tolerance and shrunk and not excused:
            damped[tensor] = exponent, last
    if not damped:
        return None
    exponent, left = min(damped.values())
    gradient = min(t.mean_at(large, lambda u: u.gradient * _growth(u)) for t in damped)
    advised = 10.0 ** math.floor(math.log10(gradient) - 2)
    return about(
        "epsilon",
        list(damped),
        f"Adam's eps outweighs the gradients of {{}}: their steps shrink as "
        f"{power(evidence.axis, exponent, 0.1)}, to {left:.2g} of the lr at {large}.",
        f"Lower eps to {advised:g}, and divide it by width / base width.",
        exponent,
        0.0,
    )
