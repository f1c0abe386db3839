"""Faults of the optimizer and its scheduler, one function a cause."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Fault
from mupkit.check.diagnose.tensor_evidence import TensorEvidence
from mupkit.check.diagnose.wording import about, correction, how_far, misscaled, snapped
from mupkit.check.findings import Finding
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names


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


def _worst(errors: np.ndarray) -> float:
    return float(errors.flat[np.abs(errors).argmax()])


def _schedule_errors(
    evidence: Evidence, blamed: list[TensorEvidence], errors: list[np.ndarray]
) -> str:
    """Say whose learning rates get too large and whose too small, and by how much at the worst."""
    worst = {tensor.name: _worst(error) for tensor, error in zip(blamed, errors, strict=True)}
    clauses = []
    for is_large in (True, False):
        if side := {name: x for name, x in worst.items() if (x > 0) == is_large}:
            excess = snapped(max(side.values(), key=abs))
            where = names.summarize(side, evidence.tensors)
            clauses.append(f"of {where} up to {how_far(evidence, excess)}")
    return ", and that ".join(clauses)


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
    worst = _worst(error)
    steps = np.flatnonzero(np.abs(error) >= min(THRESHOLDS.schedule_drift, abs(worst)) / 2)
    when = (
        f"between steps {steps[0]} and {steps[-1]} of the {len(error) - 1} audited, the scheduler"
    )
    if not all(schedule.audited for schedule in schedules):
        when = "in its first steps, the loop's schedule"
    return about(
        evidence,
        "scheduler",
        blamed,
        f"{when} leaves the learning rate {_schedule_errors(evidence, blamed, errors)}.",
        "It must multiply each group's own lr, in warm-up and at the minimum lr too, and not "
        "write one value into all groups. If it divides by width_mult, set that key in each group.",
        worst,
        0.0,
    )


def weight_decay(evidence: Evidence, wrong_lrs: set[str]) -> Finding | None:
    """Return a finding if decay is L2 under Adam, or if lr times decay grows."""
    tensors = [tensor for tensor in evidence.tensors.values() if tensor.largest.trainable]
    if coupled := [tensor for tensor in tensors if tensor.behaviour.coupled_decay]:
        return about(
            evidence,
            "weight-decay",
            coupled,
            "the decay of {} is added to the gradient before Adam normalizes it (L2). Gradients "
            "shrink with width, so decay takes over in a wide model.",
            "Use AdamW.",
        )
    growing = {
        t.name: t.decay_fit.exponent for t in tensors if t.decay_fit and t.name not in wrong_lrs
    }
    growing = {name: x for name, x in growing.items() if x > THRESHOLDS.max_decay_growth}
    if not growing:
        return None
    worst = max(growing.values())
    finding = about(
        evidence,
        "weight-decay",
        [evidence.tensors[name] for name in growing],
        f"learning rate times decay of {{}} {misscaled(evidence, worst, 0.0)}.",
        f"Keep lr times decay fixed: take the decay and {correction(evidence.axis, worst)}.",
        worst,
        0.0,
    )
    return replace(finding, corrections=tuple((n, -snapped(x)) for n, x in growing.items()))
