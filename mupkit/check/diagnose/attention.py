"""The attention scale in use."""

import math

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.fit import Fit, fit, slope
from mupkit.check.diagnose.layers import Layer
from mupkit.check.diagnose.tolerance import tolerance
from mupkit.check.diagnose.wording import correction, power, snapped
from mupkit.check.findings import Finding
from mupkit.check.records import ROOT, AttentionReading
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names


def fit_attention(evidence: Evidence) -> dict[str, tuple[Fit | None, float]]:
    """By attention of the largest model: its scale's fit, and its head size's exponent."""
    fits: dict[str, tuple[Fit | None, float]] = {}
    by_size = {size: structure.attention for size, structure in evidence.structures.items()}
    for key in by_size.get(max(by_size, default=0), {}):
        sites = [(size, attention[key]) for size, attention in by_size.items() if key in attention]
        head_growth = slope((size, site.head_size) for size, site in sites) or 0.0
        fits[key] = fit((size, site.scale) for size, site in sites), head_growth
    return fits


def _folded_factor(layer: Layer) -> float:
    """The exponent of a multiplier in the weight. Behind a zero init, only the lr shows it."""
    if layer.b is None and layer.errors and not layer.carries(0.0):
        return layer.errors[0].value
    return layer.common_error


def _companions(site: AttentionReading, layers: list[Layer], carried: dict[str, float]) -> set[str]:
    """The biases of projections that carry the 1/d, and what takes it out of fused values."""
    modules = {names.owner(name): carried.get(name, 0.0) for name in site.projections}
    companions = set()
    for layer in layers:
        tensor = layer.tensor
        is_bias = tensor.module in modules and len(tensor.largest.shape) == 1
        if is_bias and layer.carries(modules[tensor.module]):
            companions.add(tensor.name)
        if tensor.name in site.outputs and any(layer.carries(-x) for x in modules.values()):
            fused = (other for other in layers if other.tensor.name in site.projections)
            if not all(other.tensor.largest.scores_only for other in fused):
                companions.add(tensor.name)
    return companions


def attention_scale(evidence: Evidence, layers: list[Layer]) -> tuple[Finding | None, set[str]]:
    """Also returns the tensors that rightly carry the 1/d in their own init and lr."""
    carried = {layer.tensor.name: _folded_factor(layer) for layer in layers}
    sites = evidence.runs[-1].structure.attention
    wrong: dict[str, tuple[float, float]] = {}
    # The size of a gain on the queries is part of the scale that was read.
    gains = (
        x
        for x in layers
        if x.tensor.largest.scores_only and x.tensor.largest.uses[0].kind == "gain"
    )
    excused = set()
    for gain in gains:
        if gain.init_error and gain.carries(gain.init_error.value):
            with_bias = (x for x in layers if x.tensor.module == gain.tensor.module)
            vectors = (x for x in with_bias if x is gain or x.tensor.is_vector)
            excused |= {x.tensor.name for x in vectors if x.carries(gain.init_error.value)}
    span = evidence.stretch * math.log(evidence.sizes[-1] / evidence.sizes[0])
    for key, (scale, head_growth) in fit_attention(evidence).items():
        if scale is None:
            continue
        error = scale.exponent + head_growth
        allowed = tolerance(span, scale.error if len(evidence.sizes) > 2 else 0.0)
        if abs(error) <= allowed:
            continue
        in_projections = sum(carried.get(name, 0.0) for name in sites[key].projections)
        if in_projections and abs(error + in_projections) < THRESHOLDS.exponent_tolerance:
            excused.update(sites[key].projections, _companions(sites[key], layers, carried))
        else:
            wrong[sites[key].module or ROOT] = scale.exponent, -head_growth
    if not wrong:
        return None, excused
    measured, expected = next(iter(wrong.values()))
    where = names.summarize(wrong, [site.module for site in sites.values()])
    usual = abs(measured - expected / 2) < THRESHOLDS.min_tolerance
    finding = Finding(
        "attention-scale",
        tuple(wrong),
        f"the scale that {where} really applies to query times key goes as "
        f"{power('width', measured)} and should go as {power('width', expected)}, one over the "
        "head size.",
        f"Use 1/d{', not 1/sqrt(d)' if usual else ''}: {correction('width', measured - expected)}, "
        "and see that the kernel is passed that scale.",
        measured=measured,
        expected=expected,
        corrections=tuple((module, snapped(right - now)) for module, (now, right) in wrong.items()),
    )
    return finding, excused
