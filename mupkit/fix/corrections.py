"""Turn what a check found into exponents of m, the width over the base width, for each tensor."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from statistics import median

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Fault, Layer, layers_of
from mupkit.check.diagnose.shares import judge_shares
from mupkit.check.diagnose.tensor_evidence import TensorEvidence
from mupkit.check.diagnose.width_faults import find_width_faults
from mupkit.check.diagnose.wording import snapped, snapped_excess
from mupkit.check.findings import Finding
from mupkit.check.records import ROOT
from mupkit.check.thresholds import THRESHOLDS
from mupkit.fix import carriers
from mupkit.util import names
from mupkit.util.power_law import slope


@dataclass
class Correction:
    """The exponents of the factors on one tensor's settings, before it absorbs m^fold."""

    init: float = 0.0
    lr: float = 0.0
    decay: float = 0.0
    eps: float = 0.0
    clip: float = 0.0
    fold: float = 0.0

    def __bool__(self) -> bool:
        return any(astuple(self))

    def __add__(self, other: "Correction") -> "Correction":
        return Correction(*map(sum, zip(astuple(self), astuple(other), strict=True)))


Corrections = defaultdict[str, Correction]


def _rounded(exponent: float | None) -> float:
    """Return an exponent that the script has, as a half if it is near one."""
    if exponent is None or abs(exponent) < THRESHOLDS.exponent_tolerance:
        return 0.0
    return snapped(exponent, THRESHOLDS.exponent_tolerance)


def _by_layer(faults: Sequence[Fault], cause: str, layers: list[Layer]) -> dict[Layer, float]:
    """Return the exponent that corrects each layer's fault of one cause."""
    wrong = {(f.tensor, f.module): -snapped_excess(f) for f in faults if f.cause == cause}
    return {x: wrong[x.tensor, x.module] for x in layers if (x.tensor, x.module) in wrong}


def _multipliers(faults: Sequence[Fault], layers: list[Layer]) -> dict[Layer, float]:
    """Return the corrections of multipliers. A tied tensor's first use has the say on its init."""
    multipliers, inits = (_by_layer(faults, cause, layers) for cause in ("multiplier", "init"))
    by_first_use = {layer.tensor: exponent for layer, exponent in inits.items() if not layer.at}
    for layer in (layer for layer in layers if layer.at and layer.init_error):
        if rest := inits.get(layer, 0.0) - by_first_use.get(layer.tensor, 0.0):
            multipliers[layer] = _rounded(multipliers.get(layer, 0.0) + rest)
    return multipliers


def _attention_folds(
    evidence: Evidence, findings: Sequence[Finding]
) -> Iterator[tuple[str, float]]:
    """Yield the folds that scale attention, and any other product of two activations."""
    structure = evidence.runs[-1].structure
    by_module = {name: x for f in findings if not f.tensors for name, x in f.corrections}
    for site in structure.attention.values():
        if exponent := by_module.get(site.module or ROOT):
            for name, power in carriers.of_attention(structure, site).items():
                yield name, exponent * power
    for product in structure.products.values():
        exponent = by_module.get(product.module or ROOT)
        is_attention = product.module in structure.normalizers
        if exponent and not is_attention:
            yield from ((name, exponent) for name in product.outputs)


def _own_decay(tensor: TensorEvidence) -> float:
    """Return the exponent of the script's lr times decay, or what it would be with a decay."""
    if tensor.decay_fit:
        return _rounded(tensor.decay_fit.exponent)
    return _rounded(slope(tensor.rates.items()))


def _eps_exponent(layer: Layer, multiplier: float) -> float:
    """Return what makes eps fall as the gradient does: by the fan-out, and by the multiplier."""
    tensor = layer.tensor
    own = slope((size, group.eps) for size, group in tensor.groups.items())
    if own is None or tensor.behaviour.update_model in ("sgd", "muon"):
        return 0.0
    fan_out = (tensor.exponent(lambda reading: reading.size) or 0.0) - layer.exponent("fan_in")
    return min(0.0, _rounded(layer.a + multiplier - fan_out - own))


def _agree_across_blocks(corrections: Corrections) -> None:
    """Give the same tensor of each block one exponent, where only chance tells theirs apart."""
    kinds = defaultdict(list)
    for name, correction in corrections.items():
        kinds[names.abbreviate(name)].append(correction)
    for members in kinds.values():
        for key in vars(members[0]):
            values = [getattr(member, key) for member in members]
            if max(values) - min(values) < THRESHOLDS.min_tolerance:
                for member in members:
                    setattr(member, key, median(values))


def derive(
    evidence: Evidence, findings: Sequence[Finding], *, is_first: bool
) -> dict[str, Correction]:
    """Return a correction for each tensor that the findings of this evidence call for.

    Unless it `is_first`, the evidence is of runs under earlier corrections, to which these add.
    """
    if not findings:
        return {}
    layers = layers_of(evidence)
    faults = find_width_faults(evidence, layers, judge_shares(evidence))
    corrections: Corrections = defaultdict(Correction)
    multipliers = _multipliers(faults.forward_faults, layers)
    for layer, exponent in multipliers.items():
        for name, power in carriers.of_layer(layer).items():
            corrections[name].fold += exponent * power
    for name, exponent in dict(_attention_folds(evidence, findings)).items():
        corrections[name].fold += exponent
    first_uses = [layer for layer in layers if not layer.at]
    for layer, exponent in _by_layer(faults.forward_faults, "init", first_uses).items():
        corrections[layer.tensor.name].init = exponent
    for name, exponent in (c for f in findings if f.cause == "weight-decay" for c in f.corrections):
        corrections[name].decay = exponent
    for layer, exponent in _by_layer(faults.lr_faults, "learning-rate", layers[::-1]).items():
        corrections[layer.tensor.name].lr = exponent
        corrections[layer.tensor.name].decay = -exponent - _own_decay(layer.tensor)

    # A right readout has smaller gradients everywhere, for which the script's eps was not chosen.
    readouts = {layer.tensor for layer in layers if layer.usual_a}
    has_new_gradients = is_first and any(f.tensor in readouts for f in faults.forward_faults)
    scales_eps = has_new_gradients or any(finding.cause == "epsilon" for finding in findings)
    for layer in (layer for layer in first_uses if layer.tensor.largest.trainable):
        correction, multiplier = corrections[layer.tensor.name], multipliers.get(layer, 0.0)
        if scales_eps:
            correction.eps = _eps_exponent(layer, multiplier)
        # A readout whose 1/m is in its own init and rate takes over the norm, as a folded one does.
        if is_first and layer.usual_a and layer.power == 2:
            correction.clip = _rounded(layer.usual_a - layer.a - multiplier)
    _agree_across_blocks(corrections)
    return {name: correction for name, correction in corrections.items() if correction}
