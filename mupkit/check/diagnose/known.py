"""Name a parametrization that is not muP, or a published departure from it."""

from dataclasses import replace

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Fault, Layer
from mupkit.check.diagnose.wording import describe_faults
from mupkit.check.findings import Finding
from mupkit.check.thresholds import THRESHOLDS

_PUBLISHED_EMBEDDING_LR = -0.5
# The exponents of the learning rates of input layers, hidden matrices and readouts.
_STANDARD = {
    (0, 0, 0): "the standard parametrization (SP), not muP: no multiplier, and the same learning "
    "rate at every width",
    (0, -1, -1): "SP with per-layer learning rates, not muP: hidden and readout weights get "
    "1/width, but the readout keeps SP's init and has no multiplier",
    (-1, -1, -1): "SP with one learning rate of 1/width, not muP: it is stable, but embeddings "
    "and norms stop learning as the width grows",
}


def name_parametrization(layers: list[Layer]) -> str | None:
    """One line, for a model that has SP's forward pass and one of its known learning rates."""
    limit = THRESHOLDS.exponent_tolerance
    weights = [layer for layer in layers if layer.use.kind in ("matmul", "lookup")]
    readouts = [layer for layer in weights if layer.usual_a]
    hidden = [layer for layer in weights if layer.tensor.is_hidden and layer.tensor.grows]
    inputs = [x for x in weights if x.tensor.grows and x not in readouts and x not in hidden]
    scaled = any(abs(layer.a) > limit for layer in readouts + hidden)
    small_readout = any(layer.b is not None and layer.b < -0.5 - limit for layer in readouts)
    # A zero readout that is trained at 1/width is muP's own, unless the input layers stand still.
    has_wrong_end = any(layer.faults() for layer in readouts + inputs)
    if not (hidden and readouts and has_wrong_end) or scaled or small_readout:
        return None
    for exponents, name in _STANDARD.items():
        lrs = [
            (layer.tensor.lr, exponent)
            for group, exponent in zip((inputs, hidden, readouts), exponents, strict=True)
            for layer in group
            if layer.tensor.lr is not None
        ]
        if lrs and all(abs(lr - exponent) < limit for lr, exponent in lrs):
            return f"This is {name}."
    return None


def _is_published_embedding_lr(fault: Fault) -> bool:
    kinds = {use.kind for use in fault.tensor.largest.uses}
    return kinds == {"lookup"} and abs(fault.excess - _PUBLISHED_EMBEDDING_LR) < fault.tolerance


def describe_lr_faults(faults: list[Fault], evidence: Evidence) -> Finding:
    """With what else it takes to fix them, or to accept them."""
    may_accept = evidence.axis == "width" and not evidence.embedding_lr_exponent
    published = [fault for fault in faults if may_accept and _is_published_embedding_lr(fault)]
    finding = describe_faults(faults, evidence, last=published)
    fix = finding.mend
    if key := next((s.key for s in evidence.schedules.values() if s.key), None):
        fix += f" The scheduler is sound, and takes each group's lr from its {key!r}: do it there."
    if published:
        fix += (
            " For embeddings, width^-0.5 is a published choice, as in u-muP and nanochat. To "
            "accept it, give embedding_lr_exponent=-0.5, or --embedding-lr-exponent -0.5."
        )
    return replace(finding, mend=fix)
