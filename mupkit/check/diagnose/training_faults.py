"""Faults of training itself: stale graphs, wrong gradients, overflow, and too little progress."""

import math
from collections.abc import Collection, Sequence

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Fault
from mupkit.check.diagnose.tensor_evidence import TensorEvidence
from mupkit.check.diagnose.wording import about, power
from mupkit.check.findings import Finding
from mupkit.check.records import Axis, GradientCheck, RunRecord, module_of
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names

_AMPLE = 100  # times the least progress


def stale_graph(holders: Sequence[tuple[str, str]]) -> Finding:
    """Return the finding for the modules and attributes that keep an earlier step's graph."""
    places = [f"{module}.{attribute}".lstrip(".") for module, attribute in holders]
    return Finding(
        "stale-graph",
        tuple(dict.fromkeys(module or attribute for module, attribute in holders)),
        f"{names.summarize(places)} holds a tensor from the previous step, graph and all, and "
        "the next step reads it.",
        "Turn the cache off in training, clear it between steps, or store detached tensors.",
    )


def wrong_gradients(check: GradientCheck, tensors: Collection[str]) -> Finding:
    """Return the doctor's finding for gradients that disagree with finite differences."""
    first, ratio = next(iter(check.wrong.items()))
    return Finding(
        "gradient",
        tuple(dict.fromkeys(names.owner(name) or name for name in check.wrong)),
        "the backward pass disagrees with finite differences for "
        f"{names.summarize(check.wrong, tensors)}: the gradient of {first} is {ratio:.3g} times "
        "the true one.",
        "Look just after these for a multiplier under no_grad or on .data, a detach, or a wrong "
        "custom backward.",
        tensors=tuple(check.wrong),
    )


def non_finite(records: Sequence[RunRecord], axis: Axis) -> Finding | None:
    """Return a finding if any run gave NaN or infinity."""
    broken = [(run.size(axis), *first) for run in records if (first := run.first_non_finite)]
    if not broken:
        return None
    _, t, label = broken[0]
    sizes = ", ".join(map(str, sorted({size for size, *_ in broken})))
    fix = "Fix any other finding first; then lower the learning rate or raise the precision."
    if t == 1:
        fix = "No update had been made: raise the precision there, or look for a division by zero."
    return Finding(
        "non-finite",
        (module_of(label),),
        f"NaN or infinity at {axis} {sizes}, first in {label} at t = {t}. Those runs are "
        "left out of the fits.",
        fix,
    )


def progress(evidence: Evidence, tensors: list[TensorEvidence]) -> float:
    """Return the largest first-order fall in the loss at any size, as a fraction of the loss."""
    falls = []
    for size in evidence.sizes:
        distinct = {tensor.names.get(size): tensor for tensor in tensors}.values()
        falls.append(sum(abs(u.share) for t in distinct for at, u in t.updates if at == size))
    seeds = len(evidence.runs) / len(evidence.sizes)
    first_loss = min(abs(run.losses[0]) for run in evidence.runs)
    return max(falls) / seeds / max(first_loss, 1e-30)


def _least_part(hidden: list[TensorEvidence], trainable: list[TensorEvidence]) -> float:
    """Return the least part of the progress that the hidden weights must make.

    Under SGD it goes as the gradient squared, so it may be far less at a sound learning rate.
    """

    def largest_lr(tensors: list[TensorEvidence]) -> float:
        return max((t.mean_at(min(t.readings), lambda u: u.lr) for t in tensors), default=0.0)

    least = THRESHOLDS.min_hidden_progress
    is_sound = largest_lr(hidden) > least**0.5 * largest_lr(trainable)
    return least ** max(t.behaviour.model.power for t in hidden) if is_sound else least


def not_learning(evidence: Evidence) -> Finding | None:
    """Return a finding if the model, or some tensor that should train, barely moves."""
    trainable = [tensor for tensor in evidence.tensors.values() if tensor.largest.trainable]
    hidden = [tensor for tensor in trainable if tensor.is_hidden]
    total = progress(evidence, trainable)
    flat = "Curves of weights that stand still are flat in any parametrization."
    if total < THRESHOLDS.min_progress and not evidence.in_warmup:
        symptom = f"a step on {{}} changes the loss by only {total:.1e} of itself. {flat}"
        fix = "Raise the learning rate."
        if total:
            factor = 10.0 ** math.ceil(math.log10(_AMPLE * THRESHOLDS.min_progress / total))
            fix = f"Raise the learning rate, by a factor of {factor:,.0f} or so."
        return about(evidence, "not-learning", hidden or trainable, symptom, fix)

    def given_no_lr(tensor: TensorEvidence) -> bool:
        group = tensor.groups.get(evidence.sizes[-1])
        return bool(tensor.updates) and not tensor.moved and not (group and group.lr)

    still = [tensor for tensor in trainable if given_no_lr(tensor)]
    # Behind a zero readout or a small gain, hidden layers start slowly, or have not started yet.
    started = any(t.updates for t in hidden) or len(evidence.runs[0].losses) > 2
    # At the start of a warm-up, rounding swallows their steps, and spares those of zero biases.
    slow = started and not (evidence.in_warmup or any(t.late or t.is_starting for t in hidden))
    if hidden and slow and progress(evidence, hidden) < _least_part(hidden, trainable) * total:
        still = [*hidden, *(tensor for tensor in still if tensor not in hidden)]
    if not still:
        return None
    return about(
        evidence,
        "not-learning",
        still,
        f"{{}} should train, but barely moves or not at all. {flat}",
        "Give it the learning rate that muP asks for, or set requires_grad=False if it is frozen "
        "on purpose.",
    )


def misscaled_steps(evidence: Evidence, lr_faults: list[Fault]) -> Finding | None:
    """Return a finding on the tensors whose steps would be right with the true gradients.

    A backward pass that departs from the forward pass is a fault only if steps scale by it.
    """
    faults = {fault.tensor: fault for fault in lr_faults}

    def is_blamed(tensor: TensorEvidence) -> bool:
        fault = faults.get(tensor)
        # Adam and Muon ignore a gradient's size.
        if fault is None or tensor.behaviour.model.power < 2 or not tensor.rescaled:
            return False
        return abs(fault.excess - tensor.backward) < fault.tolerance

    # A factor shows in every gradient before it, so the last tensor is the nearest.
    blamed = [tensor for tensor in reversed(evidence.tensors.values()) if is_blamed(tensor)]
    return wrong_backward(evidence, blamed) if blamed else None


def wrong_backward(evidence: Evidence, blamed: list[TensorEvidence]) -> Finding:
    """Return the finding for tensors whose steps scale with a wrong gradient, the nearest first."""
    return about(
        evidence,
        "gradient",
        blamed,
        "the backward pass disagrees with finite differences for {}, by a factor that goes as "
        f"{power(evidence.axis, blamed[0].backward)}. This optimizer's steps scale with it.",
        f"Look just after {blamed[0].module} for a multiplier under no_grad or on .data, or a "
        "wrong custom backward, and apply it where autograd sees it.",
        blamed[0].backward,
        0.0,
    )
