"""Faults of scaling with width."""

from collections.abc import Iterator
from dataclasses import replace

from mupkit.check.diagnose import health
from mupkit.check.diagnose.attention import attention_scale
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.layers import TOLERANCE, Fault, Layer
from mupkit.check.diagnose.wording import correction, describe_faults, power
from mupkit.check.findings import Finding
from mupkit.check.fit import Evidence, fit
from mupkit.check.record import LOGITS, ROOT

_GROWING = 0.3


def width_faults(
    evidence: Evidence, layers: list[Layer], shares: list[Share]
) -> tuple[list[Finding], list[Fault]]:
    """Findings about the forward pass, and the faults of the rates."""
    attention, excused = attention_scale(evidence, layers)
    # If shares and outputs are right, a layer that reads as wrong has a constant the trace missed.
    symptoms = any(s.excess > s.error / 2 for s in shares) or _growing(evidence, layers, 0)
    faults = [f for layer in layers if layer.tensor.name not in excused for f in layer.faults()]
    if not symptoms and not any(fault.certain for fault in faults):
        faults = []
    rates = [fault for fault in faults if fault.cause == "learning-rate"]
    for layer in layers if any(health.is_hidden(fault.tensor) for fault in rates) else ():
        # A zero readout may lack its multiplier or its rate; the other rates tell which.
        if layer.init_error is None and layer.usual_a and layer.rate_error:
            faults = [f for f in faults if f.tensor is not layer.tensor]
            rates = [f for f in rates if f.tensor is not layer.tensor]
            rates += replace(layer, usual_a=layer.a).faults()
    groups = [[f for f in faults if f.cause == cause] for cause in ("multiplier", "init")]
    findings = [describe_faults(group, evidence) for group in groups if group]
    shrunk = any(fault.excess < 0 and health.is_hidden(fault.tensor) for fault in groups[0])
    if attention and not (shrunk and (attention.measured or 0) < (attention.expected or 0)):
        findings.append(attention)
    return findings, rates


def _growing(evidence: Evidence, layers: list[Layer], errors: int) -> tuple[str, float] | None:
    """The first output that grows at initialization, by more than so many standard errors."""
    # An output may grow if a multiplier outside its module shrinks it again.
    outside = {f"{layer.module}." for layer in layers if layer.a < -TOLERANCE}
    for label in evidence.runs[-1].l1[0]:
        prefix = "" if label.startswith(ROOT) else f"{health.module_of(label)}."
        # Logits have a test of their own, and may hold a position bias that changes with heads.
        if LOGITS in label or any(name.startswith(prefix) for name in outside):
            continue
        line = fit((run.size, run.l1[0].get(label, 0.0)) for run in evidence.runs)
        if line and line.slope - errors * line.scatter * line.leverage > _GROWING:
            return label, line.slope
    return None


def growing_activation(evidence: Evidence, layers: list[Layer]) -> Finding | None:
    """For growth that no weight explains."""
    if not (found := _growing(evidence, layers, 2)):
        return None
    label, exponent = found
    return Finding(
        "multiplier",
        (health.module_of(label),),
        f"the output of {label} grows as {power('width', exponent)} at initialization, and the "
        "layers before it do not.",
        f"Look there for a sum or a constant that grows, and {correction('width', exponent)}.",
        measured=exponent,
        expected=0.0,
    )


def may_grow(evidence: Evidence, layers: list[Layer]) -> Iterator[str]:
    if found := _growing(evidence, layers, 1):
        yield f"The output of {found[0]} may grow. Raise seeds, or the largest width."
