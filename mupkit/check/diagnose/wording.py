"""Put faults into words."""

from collections import defaultdict
from collections.abc import Sequence

from mupkit import names
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.layers import Fault
from mupkit.check.findings import Cause, Finding

_SUBJECT = {"multiplier": "multiplier", "init": "initial std", "learning-rate": "learning rate"}


def power(axis: str, exponent: float) -> str:
    return f"{axis}^{round(exponent, 1) + 0.0:+.1f}"


def correction(axis: str, excess: float) -> str:
    size = max(0.5, round(2 * abs(excess)) / 2)
    ratio = f"{axis} / base {axis}" if size == 1 else f"({axis} / base {axis})^{size:g}"
    return f"{'divide' if excess > 0 else 'multiply'} it by {ratio}"


def about(
    cause: Cause, tensors: Sequence[TensorEvidence], symptom: str, fix: str, *exponents: float
) -> Finding:
    """A finding whose symptom names the tensors at `{}`."""
    listed = tuple(tensor.name for tensor in tensors)
    modules = tuple(dict.fromkeys(tensor.module for tensor in tensors))
    return Finding(
        cause, modules, symptom.replace("{}", names.summarize(listed)), fix, listed, *exponents
    )


def describe_faults(faults: Sequence[Fault], evidence: Evidence) -> Finding:
    """One finding, with a clause for each distinct error, the largest first."""
    axis, cause = evidence.axis, faults[0].cause
    alike: dict[tuple[int, int], list[Fault]] = defaultdict(list)
    for fault in faults:
        alike[round(2 * fault.measured), round(2 * fault.expected)].append(fault)
    groups = sorted(alike.values(), key=lambda group: -round(2 * abs(group[0].excess)))
    symptoms, fixes = [], []
    for group in groups[:3]:
        first = group[0]
        shown = [
            f.module if cause == "multiplier" and f.module != f.tensor.module else f.tensor.name
            for f in group
        ]
        where = names.summarize(shown, evidence.tensors)
        symptoms.append(
            f"the {_SUBJECT[cause]} of {where} goes as {power(axis, first.measured)} and should "
            f"go as {power(axis, first.expected)}"
        )
        which = f"for {names.summarize(shown, evidence.tensors, 1)}, " if len(groups) > 1 else ""
        fixes.append(which + correction(axis, first.excess))
    if len(groups) > 3:
        symptoms.append(f"{sum(map(len, groups[3:]))} more tensors are off too")
    ordered = [fault for group in groups for fault in group]
    lead, fix = ordered[0], "; ".join(fixes)
    measured, expected = lead.measured, lead.expected
    if cause == "learning-rate":
        # Equivalent forms of muP have different learning rates, but the same effect.
        measured, expected = lead.excess, 0.0
        verb = "grow" if measured > 0 else "shrink"
        symptoms[0] = (
            f"updates {verb} in effect as {power(axis, measured)}, and should not: {symptoms[0]}"
        )
    return Finding(
        cause,
        tuple(dict.fromkeys(fault.module for fault in ordered)),
        "; ".join(symptoms) + ".",
        fix[0].upper() + fix[1:] + ".",
        tuple(dict.fromkeys(fault.tensor.name for fault in ordered)),
        measured,
        expected,
    )
