"""Faults of scaling with width, and the names of parametrizations that are not muP."""

from collections import defaultdict
from dataclasses import replace

from mupkit.check.diagnose.attention_faults import attention_scale, product_scale
from mupkit.check.diagnose.between_layers import first_growing, loose_constant
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import ConstantFaults, Fault, Layer
from mupkit.check.diagnose.shares import Share
from mupkit.check.diagnose.tensor_evidence import TensorEvidence
from mupkit.check.diagnose.wording import describe_faults
from mupkit.check.thresholds import THRESHOLDS


def _normalized_away(layers: list[Layer]) -> set[Layer]:
    """Return the layers that are all off by one factor, which the norm after them discards."""
    by_norm = defaultdict(list)
    for layer in layers:
        if layer.use.norm is not None:
            by_norm[layer.use.norm].append(layer)
    excused = set()
    for members in by_norm.values():
        factors = [layer.common_error for layer in members if layer.common_error]
        if factors and all(layer.carries(factors[0]) for layer in members):
            excused.update(members)
    return excused


def _stands_alone(layer: Layer, faulty: list[Layer], share: Share | None) -> bool:
    """Whether a layer is at fault though shares and outputs are quiet.

    If it is not, a constant that the trace missed, or gave to a neighbour, makes up for its error.
    """
    error = layer.errors[-1].value
    limit = THRESHOLDS.exponent_tolerance
    if abs(error) < THRESHOLDS.min_missed_constant:
        return True
    if share and share.bears_out(error * layer.power):
        return True
    # With no share, nothing shows that a missing constant is there after all.
    is_exposed = abs(layer.a) > limit or share is None
    is_cancelled = any(other.errors and other.carries(-error) for other in faulty)
    return is_exposed and not (layer.suits_input or is_cancelled)


def _weight_norm_faults(layer: Layer, length: TensorEvidence) -> list[Fault]:
    """Return the faults of a weight-normed layer, whose length g is another tensor.

    W = g v / |v| starts at the size of g, and steps by g / |v| times v's step.
    """
    init, lr = layer.init_error, layer.lr_error
    faults = []
    excess = init.value if init and not init.is_about(0.0) else 0.0
    if init and excess:
        measured = length.exponent(lambda reading: reading.rms) or 0.0
        faults.append(Fault("init", length, layer.module, measured, excess, init.tolerance))
    if lr and not lr.is_about(excess * layer.power):
        rest = lr.value - excess * layer.power
        place = layer.tensor, layer.module
        unusual = excess - layer.exponent("computed")
        if init and init._replace(value=unusual).is_about(-rest / layer.power):
            faults.append(Fault("init", *place, layer.b or 0.0, unusual, init.tolerance))
        else:
            faults.append(
                Fault("learning-rate", *place, layer.tensor.lr or 0.0, rest, lr.tolerance)
            )
    return faults


def _faults(layer: Layer, evidence: Evidence, hidden_lr_is_wrong: bool) -> list[Fault]:
    """Return a layer's faults, with the blame moved where the other layers call for it."""
    length = evidence.tensors.get(layer.use.magnitude or "")
    constant = layer.a - layer.exponent("computed")
    if length and abs(constant - layer.usual_a) < THRESHOLDS.min_tolerance:
        return _weight_norm_faults(layer, length)
    # A zero readout may lack its multiplier or its lr; the other layers tell which.
    if hidden_lr_is_wrong and layer.init_error is None and layer.usual_a:
        layer = replace(layer, usual_a=layer.a)
    return layer.faults()


def find_width_faults(
    evidence: Evidence, layers: list[Layer], shares: list[Share]
) -> ConstantFaults:
    """Return what is wrong with the multipliers, the inits, attention and the learning rates."""
    attention, in_attention = attention_scale(evidence, layers)
    product, in_products = product_scale(evidence, layers)
    excused = _normalized_away(layers)
    excused |= {layer for layer in layers if layer.tensor.name in in_attention | in_products}
    faulty = [layer for layer in layers if layer not in excused and layer.faults()]

    by_name = {share.tensor: share for share in shares}
    sturdy = (share for share in shares if not evidence.tensors[share.tensor].is_vector)
    off = any(share.excess > THRESHOLDS.errors_to_corroborate * share.error for share in sturdy)
    made_up_for = []
    if not (off or first_growing(evidence, 0) or any(layer.is_certain for layer in faulty)):
        standing = [x for x in faulty if _stands_alone(x, faulty, by_name.get(x.tensor.name))]
        made_up_for = [layer.tensor.name for layer in faulty if layer not in standing]
        faulty = standing

    hidden = (fault for layer in faulty if layer.tensor.is_hidden for fault in layer.faults())
    hidden_lr_is_wrong = any(fault.cause == "learning-rate" for fault in hidden)
    faults = [f for layer in faulty for f in _faults(layer, evidence, hidden_lr_is_wrong)]
    multipliers = [fault for fault in faults if fault.cause == "multiplier"]
    inits = [fault for fault in faults if fault.cause == "init"]
    findings = [describe_faults(group, evidence) for group in (multipliers, inits) if group]
    shrunk = any(fault.excess < 0 and fault.tensor.is_hidden for fault in multipliers)
    if attention and not (shrunk and (attention.measured or 0) < (attention.expected or 0)):
        findings.append(attention)
    if product:
        findings.append(product)
    if not (findings or faults) and (loose := loose_constant(evidence, by_name)):
        findings.append(loose)

    # A weight norm's length is judged as a gain that starts at 1, so its init comes first.
    lengths = {x.use.magnitude for x in faulty} & {fault.tensor.name for fault in inits}
    lr_faults = [f for f in faults if f.cause == "learning-rate" and f.tensor.name not in lengths]
    read = {layer.tensor.name for layer in layers if layer.lr_error}
    return ConstantFaults(findings, lr_faults, read, tuple(made_up_for), (*multipliers, *inits))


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
    """Return a line that names a model with SP's forward pass and a known rule for its lrs."""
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
