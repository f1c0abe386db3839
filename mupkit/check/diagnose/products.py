"""Products of two activations that sum over a growing size, apart from softmax attention."""

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.fit import slope
from mupkit.check.diagnose.layers import Layer
from mupkit.check.diagnose.wording import correction, power, snapped
from mupkit.check.findings import Finding
from mupkit.check.records import ROOT, ProductReading
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names


def _to_half(exponent: float | None) -> float:
    """Terms that fade with width blur an activation's exponent, which is a multiple of a half."""
    return round(2 * (exponent or 0.0)) / 2


def growing_products(evidence: Evidence) -> dict[ProductReading, tuple[float, float | None]]:
    """Each with the exponent of its length, and that of its size unless a norm takes it.

    size = constant * length * |left| * |right|, which it nears as training aligns its factors.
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
    """Also returns the tensors that rightly carry the 1/n in their own constants."""
    by_name, limit = {layer.tensor.name: layer for layer in layers}, THRESHOLDS.exponent_tolerance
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
