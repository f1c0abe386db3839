"""Faults of scaling with width."""

from collections.abc import Iterator
from dataclasses import replace

from mupkit.check.diagnose.attention import attention_scale
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.fit import fit
from mupkit.check.diagnose.layers import TOLERANCE, Fault, Layer
from mupkit.check.diagnose.wording import correction, describe_faults, power
from mupkit.check.findings import Finding
from mupkit.check.records import LOGITS, ROOT, module_of
from mupkit.check.thresholds import THRESHOLDS


def width_faults(
    evidence: Evidence, layers: list[Layer], shares: list[Share]
) -> tuple[list[Finding], list[Fault]]:
    """Findings about the forward pass, and the faults of the learning rates."""
    attention, excused = attention_scale(evidence, layers)
    # If shares and outputs are right, a layer that reads as wrong has a constant the trace missed.
    off = any(s.excess > THRESHOLDS.errors_to_corroborate * s.error for s in shares)
    symptoms = off or _growing(evidence, layers, 0)
    faults = [f for layer in layers if layer.tensor.name not in excused for f in layer.faults()]
    if not symptoms and not any(fault.certain for fault in faults):
        faults = []
    lr_faults = [fault for fault in faults if fault.cause == "learning-rate"]
    hidden_lr_is_wrong = any(fault.tensor.is_hidden for fault in lr_faults)
    for layer in layers:
        # A zero readout may lack its multiplier or its lr; the other layers tell which.
        if hidden_lr_is_wrong and layer.init_error is None and layer.usual_a and layer.lr_error:
            faults = [f for f in faults if f.tensor is not layer.tensor]
            lr_faults = [f for f in lr_faults if f.tensor is not layer.tensor]
            lr_faults += replace(layer, usual_a=layer.a).faults()
    groups = [[f for f in faults if f.cause == cause] for cause in ("multiplier", "init")]
    findings = [describe_faults(group, evidence) for group in groups if group]
    shrunk = any(fault.excess < 0 and fault.tensor.is_hidden for fault in groups[0])
    if attention and not (shrunk and (attention.measured or 0) < (attention.expected or 0)):
        findings.append(attention)
    return findings, lr_faults


def _growing(evidence: Evidence, layers: list[Layer], errors: float) -> tuple[str, float] | None:
    """The first output that grows at initialization, by more than so many standard errors."""
    # An output may grow if a multiplier outside its module shrinks it again.
    outside = {f"{layer.module}." for layer in layers if layer.a < -TOLERANCE}
    for label in evidence.runs[-1].activations[0]:
        prefix = "" if label.startswith(ROOT) else f"{module_of(label)}."
        # Logits have a test of their own, and may hold a position bias that changes with heads.
        if LOGITS in label or any(name.startswith(prefix) for name in outside):
            continue
        line = fit((run.width, run.activations[0].get(label, 0.0)) for run in evidence.runs)
        if (
            line
            and line.exponent - errors * line.scatter * line.leverage > THRESHOLDS.max_output_growth
        ):
            return label, line.exponent
    return None


def growing_activation(evidence: Evidence, layers: list[Layer]) -> Finding | None:
    """For growth that no weight explains."""
    if not (output := _growing(evidence, layers, THRESHOLDS.errors_to_fail)):
        return None
    label, exponent = output
    return Finding(
        "multiplier",
        (module_of(label),),
        f"the output of {label} grows as {power('width', exponent)} at initialization, and the "
        "layers before it do not.",
        f"Look there for a sum or a constant that grows, and {correction('width', exponent)}.",
        measured=exponent,
        expected=0.0,
    )


def may_grow(evidence: Evidence, layers: list[Layer]) -> Iterator[str]:
    if output := _growing(evidence, layers, THRESHOLDS.errors_to_doubt):
        yield f"The output of {output[0]} may grow. Raise seeds, or the largest width."
