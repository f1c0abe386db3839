"""Put faults into words."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Fault
from mupkit.check.diagnose.tensor_evidence import TensorEvidence
from mupkit.check.findings import Cause, Finding
from mupkit.util import names

_SUBJECT = {"multiplier": "multiplier", "init": "initial std", "learning-rate": "learning rate"}
_CLAUSES = 3
_PUBLISHED_EMBEDDING_LR = -0.5
_SURELY = 0.75  # of a tolerance: what a correction may leave, so that the next check passes


def snapped(exponent: float, error: float = 0.03) -> float:
    """Return the nearest half if the error allows it, and else the nearest hundredth.

    Advice that is rounded further would not work.
    """
    half = round(2 * exponent) / 2
    return half if half and abs(exponent - half) < error else round(exponent, 2)


def power(axis: str, exponent: float, error: float = 0.03) -> str:
    """Write a power of the size, as in "width^-0.5"."""
    value = 0.0 if abs(exponent) < error else snapped(exponent, error)
    digits = 1 if value == round(value, 1) else 2
    return f"{axis}^{value:+.{digits}f}"


def correction(axis: str, excess: float, error: float = 0.03) -> str:
    """Write the advice that removes an excess, as in "divide it by width / base width"."""
    size = abs(snapped(excess, error))
    ratio = f"{axis} / base {axis}" if size == 1 else f"({axis} / base {axis})^{size:g}"
    return f"{'divide' if excess > 0 else 'multiply'} it by {ratio}"


def at_size(evidence: Evidence, size: int) -> str:
    """Write "at width 256", and say so if no model of that size was run."""
    projected = ", as projected" if size > evidence.sizes[-1] else ""
    return f"at {evidence.axis} {size}{projected}"


def how_far(evidence: Evidence, excess: float) -> str:
    """Say what an excess exponent comes to, as in "4 times too large at width 256"."""
    least, most = evidence.sizes[0], evidence.sizes[-1]
    factor = (most / least) ** abs(excess)
    times = f"{factor:,.0f}" if factor >= 10 else f"{round(factor, 1 if factor > 1.5 else 2):g}"
    return (
        f"{times} times too {'large' if excess > 0 else 'small'} at {evidence.axis} {most}, "
        f"relative to {evidence.axis} {least}"
    )


def misscaled(evidence: Evidence, measured: float, expected: float, error: float = 0.03) -> str:
    """Finish a sentence on a quantity: how far off it is, and its exponent beside the right one."""
    axis = evidence.axis
    return (
        f"is {how_far(evidence, snapped(measured - expected, error))}: it goes as "
        f"{power(axis, measured, error)} and should go as {power(axis, expected, error)}"
    )


def about(
    evidence: Evidence,
    cause: Cause,
    tensors: Sequence[TensorEvidence],
    symptom: str,
    fix: str,
    measured: float | None = None,
    expected: float | None = None,
) -> Finding:
    """Return a finding whose symptom names the tensors at `{}`."""
    listed = tuple(tensor.name for tensor in tensors)
    modules = tuple(dict.fromkeys(tensor.module for tensor in tensors))
    return Finding(
        cause,
        modules,
        symptom.replace("{}", names.summarize(listed, evidence.tensors)),
        fix,
        listed,
        measured,
        expected,
    )


def _alike(faults: Sequence[Fault]) -> list[list[Fault]]:
    """Group the faults that one correction fixes. The first of each was read most sharply."""
    groups: list[list[Fault]] = []
    for fault in sorted(faults, key=lambda fault: fault.tolerance):
        for group in groups:
            same_fix = abs(fault.excess - snapped_excess(group[0])) < _SURELY * fault.tolerance
            if same_fix and round(2 * fault.expected) == round(2 * group[0].expected):
                group.append(fault)
                break
        else:
            groups.append([fault])
    return groups


def snapped_excess(fault: Fault) -> float:
    """Return the exponent that a correction of this fault takes off."""
    return snapped(fault.excess, _SURELY * fault.tolerance)


def _subject(fault: Fault) -> str:
    """Return the name to show: a tied table's multiplier goes by the module that uses it."""
    is_tied = fault.cause == "multiplier" and fault.module != fault.tensor.module
    return fault.module if is_tied else fault.tensor.name


def describe_faults(
    faults: Sequence[Fault], evidence: Evidence, last: Collection[Fault] = ()
) -> Finding:
    """Return one finding, with a clause for each distinct error: largest first, and `last` last."""
    axis, cause = evidence.axis, faults[0].cause
    order = {fault: index for index, fault in enumerate(faults)}

    def rank(group: list[Fault]) -> tuple[bool, float, int]:
        return (
            group[0] in last,
            -abs(snapped_excess(group[0])),
            min(order[fault] for fault in group),
        )

    groups = sorted(_alike(faults), key=rank)
    symptoms, fixes, ordered = [], [], []
    corrections: dict[str, float] = {}
    for group in groups:
        lead = group[0]
        members = sorted(group, key=lambda fault: order[fault])
        shown = [_subject(fault) for fault in members]
        excess = snapped_excess(lead)
        measured = lead.expected + excess
        where = names.summarize(shown, evidence.tensors)
        if cause == "multiplier" and all(fault.is_tied_readout for fault in members):
            where = f"the tied readout, {where},"
        fault_text = misscaled(evidence, measured, lead.expected, lead.tolerance / 2)
        symptoms.append(f"the {_SUBJECT[cause]} of {where} {fault_text}")
        which = f"for {names.summarize(shown, evidence.tensors, 1)}, " if len(groups) > 1 else ""
        fixes.append(which + correction(axis, excess, 0.0))
        corrections |= dict.fromkeys(shown, -excess)
        ordered += members
    if len(groups) > _CLAUSES:
        more = f"{sum(map(len, groups[_CLAUSES:]))} more tensors"
        symptoms[_CLAUSES:] = [f"{more} are off too"]
        fixes[_CLAUSES:] = ["the finding's corrections list them all"]
    lead = groups[0][0]
    fix = "; ".join(fixes)
    measured, expected = lead.measured, lead.expected
    if cause == "learning-rate":
        # Equivalent forms of muP have different learning rates, but the same effect.
        measured, expected = lead.excess, 0.0
    return Finding(
        cause,
        tuple(dict.fromkeys(fault.module for fault in ordered)),
        "; ".join(symptoms) + ".",
        fix[0].upper() + fix[1:] + ".",
        tuple(dict.fromkeys(fault.tensor.name for fault in ordered)),
        measured,
        expected,
        tuple(corrections.items()),
    )


def _is_published_embedding_lr(fault: Fault) -> bool:
    kinds = {use.kind for use in fault.tensor.largest.uses}
    return kinds == {"lookup"} and abs(fault.excess - _PUBLISHED_EMBEDDING_LR) < fault.tolerance


def describe_lr_faults(faults: list[Fault], evidence: Evidence) -> Finding:
    """Return the finding on learning rates, with what else it takes to fix or accept them."""
    may_accept = evidence.axis == "width" and not evidence.embedding_lr_exponent
    published = [fault for fault in faults if may_accept and _is_published_embedding_lr(fault)]
    finding = describe_faults(faults, evidence, last=published)
    fix = finding.mend
    if key := next((s.key for s in evidence.schedules.values() if s.key), None):
        fix += f" The scheduler is sound, and takes each group's lr from its {key!r}: do it there."
    if published:
        fix += (
            " For embeddings, width^-0.5 is a published choice, as in u-muP and nanochat. To "
            "accept it, give embedding_lr_exponent=-0.5, or --embedding-lr-exponent -0.5."
        )
    return replace(finding, mend=fix)
