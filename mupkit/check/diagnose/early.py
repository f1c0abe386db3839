"""Whether a verdict from one seed and the smallest sizes will stand when the rest are added."""

from collections.abc import Mapping, Sequence

from mupkit.check.diagnose.verdict import diagnose, in_order
from mupkit.check.findings import Finding
from mupkit.check.records import Axis, RunRecord
from mupkit.check.thresholds import THRESHOLDS

Series = tuple[Sequence[RunRecord], Sequence[int]]
"""The runs along one axis so far, and all the sizes that were asked for."""

# Which tensors these name, and their fixes, depend on the largest size and on the last step.
_UNSTEADY = ("not-learning", "epsilon", "non-finite")


def _is_gross(finding: Finding) -> bool:
    """A small error at narrow sizes may be a term that fades."""
    if finding.measured is None or finding.expected is None:
        return True
    return abs(finding.measured - finding.expected) > THRESHOLDS.max_tolerance


def is_clear(
    series: Mapping[Axis, Series], findings: Sequence[Finding], embedding_lr_exponent: float
) -> bool:
    """`findings` are those of the runs so far.

    A short span of sizes is given loose tolerances. So the runs are judged again by those of the
    full span, and must lead to the same first cause, from exact readings alone.
    """
    causes = [finding.cause for finding in findings]
    if "stale-graph" in causes:
        return True
    if any(cause in _UNSTEADY for cause in causes) or not all(map(_is_gross, findings[:1])):
        return False
    strict = [
        diagnose(runs, axis, embedding_lr_exponent, as_if_up_to=sizes[-1])
        for axis, (runs, sizes) in series.items()
    ]
    if any(diagnosis.has_symptoms for diagnosis in strict):
        return False
    strict_findings = in_order([finding for diagnosis in strict for finding in diagnosis.findings])
    return [finding.cause for finding in strict_findings[:1]] == causes[:1]
