"""Faults of the optimizer and its scheduler, one function a cause."""

import math
from collections.abc import Sequence

import numpy as np

from mupkit import names
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.layers import TOLERANCE, Fault
from mupkit.check.diagnose.wording import correction, power
from mupkit.check.findings import Cause, Finding
from mupkit.check.fit import Evidence, TensorEvidence, slope

_NEGLIGIBLE_RATE = 1e-7  # ReduceLROnPlateau stops cutting rates near 1e-8, and loses their ratio


def about(
    cause: Cause, tensors: Sequence[TensorEvidence], symptom: str, mend: str, *exponents: float
) -> Finding:
    """A finding whose symptom names the tensors at `{}`."""
    listed = tuple(tensor.name for tensor in tensors)
    modules = tuple(dict.fromkeys(tensor.module for tensor in tensors))
    return Finding(
        cause, modules, symptom.replace("{}", names.summarize(listed)), mend, listed, *exponents
    )


def _drifting(evidence: Evidence) -> list[tuple[TensorEvidence, np.ndarray, float]]:
    """Per tensor: its group's rate exponent at each step, and before the scheduler came."""
    found = evidence.found
    if len(found.schedules) < 2:
        return []
    (small, first), (large, second) = sorted(found.schedules.items())
    span, length = math.log(large / small), min(len(first.rates), len(second.rates))
    series: dict[tuple[int, int], np.ndarray] = {}
    result = []
    for name, tensor in evidence.tensors.items():
        member = name.replace("*", "0")
        before, after = found.groups[small].get(member), found.groups[large].get(member)
        if before and after and tensor.largest.trainable:
            if (key := (before.index, after.index)) not in series:
                a, b = first.rates[:length, before.index], second.rates[:length, after.index]
                usable = np.minimum(a, b) > _NEGLIGIBLE_RATE
                series[key] = np.log(np.divide(b, a, np.full(length, np.nan), where=usable)) / span
            own = math.log(after.lr / before.lr) / span if before.lr and after.lr else 0.0
            result.append((tensor, series[key], own))
    return result


def scheduler(evidence: Evidence, rate_faults: list[Fault]) -> Finding | None:
    """The scheduler changes how rates scale, for part of the schedule or all of it."""
    axis, start = evidence.found.axis, evidence.found.start
    excess = {fault.tensor.name: fault.excess for fault in rate_faults}
    drifting = _drifting(evidence)
    one_rate = all(s.overwrites for s in evidence.found.schedules.values()) and all(
        abs(tensor.rate or 0.0) < TOLERANCE for tensor in evidence.tensors.values()
    )
    blamed, errors = [], []
    for tensor, exponents, own in drifting:
        if np.isnan(exponents[start:]).all():
            continue
        trained = exponents[start:][~np.isnan(exponents[start:])][0]
        varies = np.nanmax(exponents) - np.nanmin(exponents) > TOLERANCE / 2
        if varies or (tensor.name in excess and (one_rate or abs(trained - own) > TOLERANCE)):
            blamed.append(tensor)
            errors.append(np.nan_to_num(exponents - trained + excess.get(tensor.name, 0.0)))
    if not blamed:
        return None
    error = max(errors, key=lambda series: np.abs(series).max())
    worst, steps = error[np.abs(error).argmax()], np.flatnonzero(np.abs(error) > TOLERANCE / 4)
    when = f"between steps {steps[0]} and {steps[-1]} of the {len(error) - 1} audited"
    return about(
        "scheduler",
        blamed,
        f"{when}, the scheduler leaves the rate of {{}} off by up to {power(axis, worst)}.",
        "It must multiply each group's own rate, in warm-up and at the minimum rate too, and not "
        "write one value into all groups. If it divides by width_mult, set that key in each group.",
        float(worst),
        0.0,
    )


def weight_decay(evidence: Evidence, wrong_rates: set[str]) -> Finding | None:
    tensors = [tensor for tensor in evidence.tensors.values() if tensor.largest.trainable]
    if coupled := [tensor for tensor in tensors if tensor.behaviour.coupled_decay]:
        return about(
            "weight-decay",
            coupled,
            "the decay of {} is added to the gradient before Adam normalizes it (L2). Gradients "
            "shrink with width, so decay takes over in a wide model.",
            "Use AdamW.",
        )
    growing = {}
    for tensor in tensors:
        groups = [(size, evidence.found.groups[size].get(tensor.name)) for size in evidence.sizes]
        decay = slope((size, group.weight_decay) for size, group in groups if group)
        # Muon's shape adjustment is in its measured rate, but does not multiply its decay.
        comparable = tensor.name not in wrong_rates and tensor.behaviour.style != "muon"
        if decay is not None and tensor.rate is not None and comparable:
            growing[tensor.name] = decay + tensor.rate
    # Published rules let rate times decay stay constant or shrink. None lets it grow.
    growing = {name: exponent for name, exponent in growing.items() if exponent > 2 * TOLERANCE}
    if not growing:
        return None
    worst = max(growing.values())
    return about(
        "weight-decay",
        [evidence.tensors[name] for name in growing],
        f"rate times decay of {{}} grows as {power(evidence.found.axis, worst)}.",
        "Divide the decay by the factor that multiplies the rate.",
        worst,
        0.0,
    )


def epsilon(evidence: Evidence, *, forward_is_wrong: bool) -> Finding | None:
    small, large = evidence.sizes[0], evidence.sizes[-1]
    damped = {}
    for tensor in evidence.tensors.values():
        first, last = (tensor.mean_at(size, lambda u: u.damping) for size in (small, large))
        exponent = slope([(small, first), (large, last)])
        # Gradients that are small for another reason are no fault of eps.
        excused = tensor.late or (forward_is_wrong and first > 0.9)
        if exponent is not None and exponent < -TOLERANCE and last < 0.6 and not excused:
            damped[tensor.name] = exponent, last
    if not damped:
        return None
    exponent, left = min(damped.values())
    return about(
        "epsilon",
        [evidence.tensors[name] for name in damped],
        f"Adam's eps outweighs the gradients of {{}}: their steps shrink as "
        f"{power(evidence.found.axis, exponent)}, to {left:.2g} of the rate at {large}.",
        "Lower eps, and divide it by width / base width.",
        exponent,
        0.0,
    )


def unexplained(evidence: Evidence, shares: list[Share]) -> Finding | None:
    """Shares that are off beyond doubt, though no constant, init or rate was seen to be."""
    off = sorted((s for s in shares if s.excess > 2 * s.error), key=lambda s: -s.excess)
    if not off:
        return None
    axis, worst = evidence.found.axis, off[0]
    return about(
        "learning-rate",
        [evidence.tensors[share.tensor] for share in off],
        f"the effect of updates to {{}} on the loss goes as {power(axis, worst.exponent)} and "
        f"should go as {power(axis, worst.expected)}.",
        f"Look for a factor that depends on the {axis}, or take their rate and "
        f"{correction(axis, worst.exponent - worst.expected)}.",
        worst.exponent,
        worst.expected,
    )
