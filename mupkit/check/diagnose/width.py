"""Faults of scaling with width."""

from collections import defaultdict
from dataclasses import replace

from mupkit.check.diagnose.attention import attention_scale
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.growth import first_growing
from mupkit.check.diagnose.layers import Constants, Fault, Layer
from mupkit.check.diagnose.loose import loose_constant
from mupkit.check.diagnose.products import product_scale
from mupkit.check.diagnose.wording import describe_faults
from mupkit.check.thresholds import THRESHOLDS


def _normalized_away(layers: list[Layer]) -> set[Layer]:
    """Layers that are all off by one factor, which the norm after them discards."""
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
    error, limit = layer.errors[-1].value, THRESHOLDS.exponent_tolerance
    if abs(error) < THRESHOLDS.min_missed_constant:
        return True
    if share and share.bears_out(error * layer.power):
        return True
    has_constant = abs(layer.a) > limit
    suits_input = abs(error + layer.exponent("input")) < limit
    is_cancelled = any(other.errors and other.carries(-error) for other in faulty)
    return has_constant and not (suits_input or is_cancelled)


def _weight_norm_faults(layer: Layer, length: TensorEvidence) -> list[Fault]:
    """W = g v / |v| starts at the size of g, and steps by g / |v| times v's step."""
    init, lr, faults = layer.init_error, layer.lr_error, []
    excess = init.value if init and not init.is_about(0.0) else 0.0
    if init and excess:
        measured = length.exponent(lambda reading: reading.rms) or 0.0
        faults.append(Fault("init", length, layer.module, measured, excess, init.tolerance))
    if lr and not lr.is_about(excess * layer.power):
        rest, place = lr.value - excess * layer.power, (layer.tensor, layer.module)
        unusual = excess - layer.exponent("computed")
        if init and init._replace(value=unusual).is_about(-rest / layer.power):
            faults.append(Fault("init", *place, layer.b or 0.0, unusual, init.tolerance))
        else:
            faults.append(
                Fault("learning-rate", *place, layer.tensor.lr or 0.0, rest, lr.tolerance)
            )
    return faults


def _faults(layer: Layer, evidence: Evidence, hidden_lr_is_wrong: bool) -> list[Fault]:
    length = evidence.tensors.get(layer.use.magnitude or "")
    constant = layer.a - layer.exponent("computed")
    if length and abs(constant - layer.usual_a) < THRESHOLDS.min_tolerance:
        return _weight_norm_faults(layer, length)
    # A zero readout may lack its multiplier or its lr; the other layers tell which.
    if hidden_lr_is_wrong and layer.init_error is None and layer.usual_a:
        layer = replace(layer, usual_a=layer.a)
    return layer.faults()


def width_faults(evidence: Evidence, layers: list[Layer], shares: list[Share]) -> Constants:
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
    groups = [[f for f in faults if f.cause == cause] for cause in ("multiplier", "init")]
    findings = [describe_faults(group, evidence) for group in groups if group]
    shrunk = any(fault.excess < 0 and fault.tensor.is_hidden for fault in groups[0])
    if attention and not (shrunk and (attention.measured or 0) < (attention.expected or 0)):
        findings.append(attention)
    if product:
        findings.append(product)
    if not (findings or faults) and (loose := loose_constant(evidence, by_name)):
        findings.append(loose)

    # A weight norm's length is judged as a gain that starts at 1, so its init comes first.
    lengths = {x.use.magnitude for x in faulty} & {fault.tensor.name for fault in groups[1]}
    lr_faults = [f for f in faults if f.cause == "learning-rate" and f.tensor.name not in lengths]
    read = {layer.tensor.name for layer in layers if layer.lr_error}
    return Constants(findings, lr_faults, read, tuple(made_up_for))
