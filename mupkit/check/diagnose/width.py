"""Faults of scaling with width."""

from collections import defaultdict
from dataclasses import dataclass, replace

from mupkit import names
from mupkit.check.diagnose.attention import attention_scale
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.fit import slope
from mupkit.check.diagnose.growth import first_growing
from mupkit.check.diagnose.layers import Fault, Layer
from mupkit.check.diagnose.products import product_scale
from mupkit.check.diagnose.tolerance import curvature
from mupkit.check.diagnose.wording import correction, describe_faults, power, snapped
from mupkit.check.findings import Finding
from mupkit.check.records import ROOT
from mupkit.check.thresholds import THRESHOLDS


@dataclass(frozen=True)
class Constants:
    """What the multipliers, the inits and the learning rates show."""

    forward: list[Finding]
    lr_faults: list[Fault]
    read: set[str]
    """The tensors whose learning rate could be held to their constants."""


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


def _bears_out(share: Share | None, excess: float) -> bool:
    """Whether a share is nearer to where an error of this size would put it than to muP's."""
    return share is not None and (share.exponent - share.expected) / excess > 0.5


def _stands_alone(layer: Layer, faulty: list[Layer], share: Share | None) -> bool:
    """Whether a layer is at fault though shares and outputs are quiet.

    If it is not, a constant that the trace missed, or gave to a neighbour, makes up for its error.
    """
    error, limit = layer.errors[-1].value, THRESHOLDS.exponent_tolerance
    if abs(error) < THRESHOLDS.min_missed_constant or _bears_out(share, error * layer.power):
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


def _loose_constant(evidence: Evidence, shares: dict[str, Share]) -> Finding | None:
    """One that rescales a branch against the stream, or moves the last layer's share with it."""
    by_size = {size: structure.loose for size, structure in evidence.structures.items()}
    limit = THRESHOLDS.exponent_tolerance
    wrong: dict[str, tuple[TensorEvidence, float]] = {}
    for key, constant in by_size[evidence.sizes[-1]].items():
        readings = [(size, found[key]) for size, found in by_size.items() if key in found]
        exponent = slope((size, reading.factor) for size, reading in readings) or 0.0
        before = slope((size, reading.input) for size, reading in readings) or 0.0
        stream = slope((size, reading.stream) for size, reading in readings)
        tensor = evidence.tensors.get(constant.behind)
        # One that makes up for the growth of its input, as in a mean, is as it should be.
        if not tensor or abs(exponent) < limit or (before + exponent) / exponent < 0.5:
            continue
        # A number that was taken from the data follows no power of the width.
        is_power = abs(exponent - round(2 * exponent) / 2) < THRESHOLDS.min_tolerance
        if len(readings) > 2:
            is_power = (
                curvature((size, r.factor) for size, r in readings) < THRESHOLDS.min_tolerance
            )
        effect = exponent * tensor.behaviour.model.power
        beside_flat = stream is not None and abs(stream) < limit
        if is_power and (beside_flat or _bears_out(shares.get(tensor.name), effect)):
            wrong.setdefault(constant.module or ROOT, (tensor, exponent))
    if not wrong:
        return None
    tensor, exponent = next(iter(wrong.values()))
    return Finding(
        "multiplier",
        (*wrong, *(tensor.module for tensor, _ in wrong.values())),
        f"a constant in {names.summarize(wrong)}, after {tensor.module}, goes as "
        f"{power('width', exponent)} and should go as width^+0.0.",
        f"Remove it, or {correction('width', exponent)}.",
        measured=exponent,
        expected=0.0,
        corrections=tuple((module, -snapped(x)) for module, (_, x) in wrong.items()),
    )


def width_faults(evidence: Evidence, layers: list[Layer], shares: list[Share]) -> Constants:
    attention, in_attention = attention_scale(evidence, layers)
    product, in_products = product_scale(evidence, layers)
    excused = _normalized_away(layers)
    excused |= {layer for layer in layers if layer.tensor.name in in_attention | in_products}
    faulty = [layer for layer in layers if layer not in excused and layer.faults()]

    by_name = {share.tensor: share for share in shares}
    sturdy = (share for share in shares if not evidence.tensors[share.tensor].is_vector)
    off = any(share.excess > THRESHOLDS.errors_to_corroborate * share.error for share in sturdy)
    if not (off or first_growing(evidence, 0) or any(layer.is_certain for layer in faulty)):
        faulty = [x for x in faulty if _stands_alone(x, faulty, by_name.get(x.tensor.name))]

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
    if not (findings or faults) and (loose := _loose_constant(evidence, by_name)):
        findings.append(loose)

    # A weight norm's length is judged as a gain that starts at 1, so its init comes first.
    lengths = {x.use.magnitude for x in faulty} & {fault.tensor.name for fault in groups[1]}
    lr_faults = [f for f in faults if f.cause == "learning-rate" and f.tensor.name not in lengths]
    return Constants(findings, lr_faults, {x.tensor.name for x in layers if x.lr_error})
