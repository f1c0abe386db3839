"""Constants that depend on the width and belong to no layer."""

from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.fit import slope
from mupkit.check.diagnose.tolerance import curvature
from mupkit.check.diagnose.wording import correction, power, snapped
from mupkit.check.findings import Finding
from mupkit.check.records import ROOT, LooseConstant
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names

Readings = list[tuple[int, LooseConstant]]


def _effect(readings: Readings) -> float:
    """The constant's exponent, if it changes how its result scales; else 0."""
    factors = [(size, reading.factor) for size, reading in readings]
    exponent = slope(factors) or 0.0
    # A number that was taken from the data follows no power of the width.
    misfit = curvature(factors) if len(factors) > 2 else abs(exponent - round(2 * exponent) / 2)
    if abs(exponent) < THRESHOLDS.exponent_tolerance or misfit > THRESHOLDS.min_tolerance:
        return 0.0
    # One that makes up for the growth of its input, as in a mean, is as it should be.
    before = slope((size, reading.input) for size, reading in readings) or 0.0
    return exponent if (before + exponent) / exponent > 0.5 else 0.0


def loose_constant(evidence: Evidence, shares: dict[str, Share]) -> Finding | None:
    """One that rescales a branch against the stream, or moves the last layer's share with it."""
    by_size = {size: structure.loose for size, structure in evidence.structures.items()}
    wrong: dict[str, tuple[TensorEvidence, float]] = {}
    for key, constant in by_size[evidence.sizes[-1]].items():
        readings = [(size, found[key]) for size, found in by_size.items() if key in found]
        tensor, exponent = evidence.tensors.get(constant.behind), _effect(readings)
        if not (tensor and exponent):
            continue
        stream = slope((size, reading.stream) for size, reading in readings)
        beside_flat = stream is not None and abs(stream) < THRESHOLDS.exponent_tolerance
        share = shares.get(tensor.name)
        if beside_flat or (share and share.bears_out(exponent * tensor.behaviour.model.power)):
            wrong.setdefault(constant.module or ROOT, (tensor, exponent))
    if not wrong:
        return None
    tensor, exponent = next(iter(wrong.values()))
    return Finding(
        "multiplier",
        tuple(dict.fromkeys([*wrong, *(tensor.module for tensor, _ in wrong.values())])),
        f"a constant in {names.summarize(wrong)}, after {tensor.module}, goes as "
        f"{power('width', exponent)} and should go as width^+0.0.",
        f"Remove it, or {correction('width', exponent)}.",
        measured=exponent,
        expected=0.0,
        corrections=tuple((module, -snapped(x)) for module, (_, x) in wrong.items()),
    )
