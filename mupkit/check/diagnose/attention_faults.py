"""Faults of the attention scale, and of other products of two activations over a growing size."""

import math

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Layer, tolerance
from mupkit.check.diagnose.tensor_evidence import fit
from mupkit.check.diagnose.wording import correction, misscaled, power, snapped
from mupkit.check.findings import Finding
from mupkit.check.records import ROOT, AttentionReading, ProductReading
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names
from mupkit.util.power_law import PowerLaw, slope


def fit_attention(evidence: Evidence) -> dict[str, tuple[PowerLaw | None, float]]:
    """Return the fit of each attention's scale, and the exponent of its head size."""
    fits: dict[str, tuple[PowerLaw | None, float]] = {}
    by_size = {size: structure.attention for size, structure in evidence.structures.items()}
    for key in by_size.get(max(by_size, default=0), {}):
        sites = [(size, attention[key]) for size, attention in by_size.items() if key in attention]
        head_growth = slope((size, site.head_size) for size, site in sites) or 0.0
        fits[key] = fit((size, site.scale) for size, site in sites), head_growth
    return fits


def _folded_factor(layer: Layer) -> float:
    """Return the exponent of a multiplier that is folded into the weight.

    Behind a zero init, only the learning rate shows it. With no update, only the init does.
    """
    is_untrained = layer.lr_error is None and not layer.tensor.updates
    if (layer.b is None or is_untrained) and layer.errors and not layer.carries(0.0):
        return layer.errors[0].value
    return layer.common_error


def _companions(site: AttentionReading, layers: list[Layer], carried: dict[str, float]) -> set[str]:
    """Return the biases of projections that carry the 1/d, and what undoes it for fused values."""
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


def _scaling_gains(layers: list[Layer]) -> set[str]:
    """Return the gains on queries and keys that are part of the scale, with their biases."""
    found: set[str] = set()
    for gain in layers:
        reading = gain.tensor.largest
        if not (reading.scores_only and reading.uses[0].kind == "gain"):
            continue
        if gain.init_error and gain.carries(gain.init_error.value):
            with_bias = (x for x in layers if x.tensor.module == gain.tensor.module)
            vectors = (x for x in with_bias if x is gain or x.tensor.is_vector)
            found |= {x.tensor.name for x in vectors if x.carries(gain.init_error.value)}
    return found


def attention_scale(evidence: Evidence, layers: list[Layer]) -> tuple[Finding | None, set[str]]:
    """Return any finding on the scale, and the tensors whose init and lr rightly carry the 1/d."""
    carried = {layer.tensor.name: _folded_factor(layer) for layer in layers}
    sites = evidence.runs[-1].structure.attention
    wrong: dict[str, tuple[float, float]] = {}
    excused = _scaling_gains(layers)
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
        f"the scale that {where} really applies to query times key "
        f"{misscaled(evidence, measured, expected)}, one over the head size.",
        f"Use 1/d{', not 1/sqrt(d)' if usual else ''}: {correction('width', measured - expected)}, "
        "and see that the kernel is passed that scale.",
        measured=measured,
        expected=expected,
        corrections=tuple((module, snapped(right - now)) for module, (now, right) in wrong.items()),
    )
    return finding, excused


def _to_half(exponent: float | None) -> float:
    """Round an activation's exponent to a multiple of a half, since fading terms blur it."""
    return round(2 * (exponent or 0.0)) / 2


def growing_products(evidence: Evidence) -> dict[ProductReading, tuple[float, float | None]]:
    """Return the products whose length grows, with the exponents of their length and their size.

    size = constant * length * |left| * |right|, which a product nears as training aligns its
    factors. Its exponent is None if a norm takes the product.
    """
    by_size = {size: structure.products for size, structure in evidence.structures.items()}
    products = {}
    for key, product in by_size[evidence.sizes[-1]].items():
        readings = [(size, found[key]) for size, found in by_size.items() if key in found]
        length = slope((size, reading.length) for size, reading in readings) or 0.0
        if length > THRESHOLDS.min_missed_constant:
            constant = slope((size, reading.constant) for size, reading in readings)
            left = _to_half(slope((size, reading.left) for size, reading in readings))
            right = _to_half(slope((size, reading.right) for size, reading in readings))
            growth = None if constant is None else constant + length + left + right
            products[product] = length, growth
    return products


def product_scale(evidence: Evidence, layers: list[Layer]) -> tuple[Finding | None, set[str]]:
    """Return any finding on a product, and the tensors whose constants rightly carry its 1/n."""
    by_name = {layer.tensor.name: layer for layer in layers}
    limit = THRESHOLDS.exponent_tolerance
    wrong: dict[ProductReading, float] = {}
    excused: set[str] = set()
    for product, (length, size) in growing_products(evidence).items():
        before = [by_name[name] for name in product.projections if name in by_name]
        after = [by_name[name] for name in product.outputs if name in by_name]
        carriers = [layer for layer in before + after if layer.common_error < 0]
        carried = sum(layer.common_error for layer in carriers)
        if size is not None:
            size += sum(layer.common_error for layer in after if layer in carriers)
        if carried > -length - limit and (size is None or size > -limit):
            modules = {layer.tensor.module: layer.common_error for layer in carriers}
            for layer in layers:  # their biases too
                if layer.tensor.module in modules and layer.carries(modules[layer.tensor.module]):
                    excused.add(layer.tensor.name)
        if size is not None:
            # What its factors inherit from a wrong init is that init's fault.
            inherited = (x.init_error.value for x in before if x.init_error and x not in carriers)
            if (growth := size - sum(map(_to_half, inherited))) > limit:
                wrong[product] = growth
    if not wrong:
        return None, excused
    first, growth = next(iter(wrong.items()))
    modules = {product.module or ROOT: -snapped(x, limit) for product, x in wrong.items()}
    finding = Finding(
        "attention-scale" if first.weighs_values else "multiplier",
        tuple(modules),
        f"{names.summarize(modules)} has a matmul of two activations over a size that grows. "
        f"As training aligns them, the sum grows as {power('width', growth, limit)}.",
        f"Take the mean in place of the sum, as 1/d attention does: "
        f"{correction('width', growth, limit)}.",
        measured=growth,
        expected=0.0,
        corrections=tuple(modules.items()),
    )
    return finding, excused
