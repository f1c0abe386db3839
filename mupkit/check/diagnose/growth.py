"""Outputs that grow with width at initialization, judged by what reaches the next layer."""

from typing import NamedTuple

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.fit import fit
from mupkit.check.diagnose.wording import correction, power
from mupkit.check.findings import Finding
from mupkit.check.records import LOGITS, module_of
from mupkit.check.thresholds import THRESHOLDS


class Growth(NamedTuple):
    label: str
    exponent: float


def first_growing(evidence: Evidence, errors: float) -> Growth | None:
    """The first output that grows, by more than so many standard errors."""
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
    """For growth that no weight explains."""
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
