"""Runs that overflow, or in which too little happens to judge."""

import re

from mupkit.check.diagnose.optimizer import about
from mupkit.check.findings import Finding
from mupkit.check.fit import Evidence, TensorEvidence
from mupkit.check.run import Measurements

_LEAST_PROGRESS = 2e-5  # of the loss, in one step
_LEAST_HIDDEN_PART = 1e-3  # of the fall in the loss


def module_of(label: str) -> str:
    """A curve's label without its call number or its path in the output."""
    return re.split(r"[\[#:]", label)[0]


def non_finite(found: Measurements) -> Finding | None:
    broken = [(run.size, *first) for run in found.runs if (first := run.first_non_finite)]
    if not broken:
        return None
    _, t, label = broken[0]
    sizes = ", ".join(map(str, sorted({size for size, *_ in broken})))
    return Finding(
        "non-finite",
        (module_of(label),),
        f"NaN or infinity at {found.axis} {sizes}, first in {label} at t = {t}. Those runs are "
        "left out of the fits.",
        "Mend any other finding first; then lower the rate or raise the precision.",
    )


def is_hidden(tensor: TensorEvidence) -> bool:
    uses = tensor.largest.uses
    grows = any(
        tensor.readings[min(tensor.readings)].size != r.size for r in tensor.readings.values()
    )
    inner = any(use.kind == "product" and not use.last for use in uses)
    fan_ins = {
        use.fan_in for r in tensor.readings.values() for use in r.uses if use.kind == "product"
    }
    return inner and (len(fan_ins) > 1 or not grows)


def _progress(evidence: Evidence, tensors: list[TensorEvidence]) -> float:
    """The largest first-order fall in the loss, as a fraction of it, that any size gets."""
    seeds = len(evidence.runs) / len(evidence.sizes)
    shares = [
        sum(abs(update.share) for t in tensors for at, update in t.updates if at == size) / seeds
        for size in evidence.sizes
    ]
    return max(shares) / max(min(abs(run.losses[0]) for run in evidence.runs), 1e-30)


def not_learning(evidence: Evidence) -> Finding | None:
    trainable = [tensor for tensor in evidence.tensors.values() if tensor.largest.trainable]
    hidden = [tensor for tensor in trainable if is_hidden(tensor)]
    total = _progress(evidence, trainable)
    flat = "Curves of weights that stand still are flat in any parametrization."
    if total < _LEAST_PROGRESS:
        symptom = f"a step on {{}} changes the loss by only {total:.1e} of itself. {flat}"
        return about("not-learning", hidden or trainable, symptom, "Raise the learning rate.")

    def given_no_rate(tensor: TensorEvidence) -> bool:
        groups = evidence.found.groups[evidence.sizes[-1]]
        group = groups.get(tensor.name.replace("*", "0"))
        return bool(tensor.updates) and not tensor.moved and not (group and group.lr)

    still = [tensor for tensor in trainable if given_no_rate(tensor)]
    # After a zero readout, hidden layers start late and slowly, and may not have started yet.
    started = any(t.updates for t in hidden) or len(evidence.runs[0].losses) > 2
    slow = started and not any(tensor.late for tensor in hidden)
    if hidden and slow and _progress(evidence, hidden) < _LEAST_HIDDEN_PART * total:
        still = [*hidden, *(tensor for tensor in still if tensor not in hidden)]
    if not still:
        return None
    return about(
        "not-learning",
        still,
        f"{{}} should train, but barely moves or not at all. {flat}",
        "Give it a learning rate, or set requires_grad=False if it is frozen on purpose.",
    )
