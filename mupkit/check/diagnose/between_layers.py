"""Faults between layers: outputs that grow at initialization, and constants of no layer."""

from typing import NamedTuple

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import curvature
from mupkit.check.diagnose.shares import Share
from mupkit.check.diagnose.tensor_evidence import TensorEvidence, fit
from mupkit.check.diagnose.wording import correction, misscaled, power, snapped
from mupkit.check.findings import Finding
from mupkit.check.records import LOGITS, ROOT, LooseConstant, module_of
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names
from mupkit.util.power_law import slope, undivided


class Growth(NamedTuple):
    label: str
    exponent: float


def first_growing(evidence: Evidence, errors: float) -> Growth | None:
    """Return the first output that grows with the width, by more than so many standard errors.

    An output is judged at initialization, by what reaches the next layer.
    """
    if evidence.runs[-1].structure.error:
        return None  # a constant that shrinks it again would not be seen
    for label in evidence.runs[-1].activations[0]:
        # Logits have a test of their own, and may hold a position bias that changes with heads.
        if LOGITS in label:
            continue
        line = fit(
            (run.width, run.activations[0].get(label, 0.0) * run.structure.onward.get(label, 1.0))
            for run in evidence.runs
        )
        if line and line.exponent - errors * line.error > THRESHOLDS.max_output_growth:
            return Growth(label, line.exponent)
    return None


def growing_output(evidence: Evidence) -> Finding | None:
    """Return a finding on an output that grows, for when no weight explains it."""
    if not (growth := first_growing(evidence, THRESHOLDS.errors_to_fail)):
        return None
    label, exponent = growth
    return Finding(
        "multiplier",
        (module_of(label),),
        f"the output of {label} grows as {power('width', exponent, 0.1)} at initialization, and "
        "the layers before it do not.",
        f"Look there for a sum or a constant that grows, and {correction('width', exponent, 0.2)}.",
        measured=exponent,
        expected=0.0,
    )


Readings = list[tuple[int, LooseConstant]]


def _effect(readings: Readings) -> float:
    """Return the constant's exponent if it changes how its result scales, and else 0."""
    factors = [(size, reading.factor) for size, reading in readings]
    exponent = slope(factors) or 0.0
    # A number that was taken from the data follows no power of the width.
    misfit = curvature(factors) if len(factors) > 2 else abs(exponent - round(2 * exponent) / 2)
    if misfit > THRESHOLDS.min_tolerance:
        return 0.0
    exponent = undivided(exponent, slope((size, r.terms) for size, r in readings) or 0.0)
    if abs(exponent) < THRESHOLDS.exponent_tolerance:
        return 0.0
    # One that makes up for the growth of its input is as it should be.
    before = slope((size, reading.input) for size, reading in readings) or 0.0
    return exponent if (before + exponent) / exponent > 0.5 else 0.0


def loose_constant(evidence: Evidence, shares: dict[str, Share]) -> Finding | None:
    """Return a finding on constants that depend on the width and belong to no layer.

    One counts if it rescales a branch against the stream, or moves the last layer's share with it.
    """
    by_size = {size: structure.loose for size, structure in evidence.structures.items()}
    wrong: dict[str, tuple[TensorEvidence, float]] = {}
    for key, constant in by_size[evidence.sizes[-1]].items():
        readings = [(size, found[key]) for size, found in by_size.items() if key in found]
        tensor = evidence.tensors.get(constant.behind)
        exponent = _effect(readings)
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
        f"a constant in {names.summarize(wrong)}, after {tensor.module}, "
        f"{misscaled(evidence, exponent, 0.0)}.",
        f"Remove it, or {correction('width', exponent)}.",
        measured=exponent,
        expected=0.0,
        corrections=tuple((module, -snapped(x)) for module, (_, x) in wrong.items()),
    )
