"""Reach a verdict. docs/method.md explains the reasoning."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from mupkit import names
from mupkit.check.diagnose import doubts, health, optimizer
from mupkit.check.diagnose.bands import Share, judge_shares
from mupkit.check.diagnose.depth import depth_faults
from mupkit.check.diagnose.layers import read_layers
from mupkit.check.diagnose.width import growing_activation, may_grow, width_faults
from mupkit.check.diagnose.wording import describe_faults
from mupkit.check.findings import Cause, Finding
from mupkit.check.fit import Evidence, gather_evidence
from mupkit.check.run import Measurements


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)


def _left_out(evidence: Evidence) -> Iterator[str]:
    tensors = evidence.tensors
    if unseen := [n for n, t in tensors.items() if t.largest.trainable and t.share is None]:
        yield (
            "Not judged, for want of a gradient or of an update above rounding: "
            f"{names.summarize(unseen, tensors)}."
        )
    if frozen := [name for name, tensor in tensors.items() if not tensor.largest.trainable]:
        yield f"Frozen: {names.summarize(frozen, tensors)}."


def _scaling_findings(evidence: Evidence, result: Diagnosis) -> list[Finding | None]:
    by_width = evidence.found.axis == "width"
    layers = [x for t in evidence.tensors.values() for x in read_layers(t)] if by_width else []
    forward, rates = (
        width_faults(evidence, layers, result.shares) if by_width else depth_faults(evidence)
    )
    schedule = optimizer.scheduler(evidence, rates)
    own = [f for f in rates if not (schedule and f.tensor.name in schedule.tensors)]
    findings = [
        *forward,
        schedule,
        describe_faults(own, evidence) if own else None,
        optimizer.weight_decay(evidence, {fault.tensor.name for fault in rates}),
        damped := optimizer.epsilon(evidence, forward_is_wrong=bool(forward)),
    ]
    if len(evidence.runs[0].losses) > 1 and not damped:
        findings.append(health.not_learning(evidence))
    unread = list(doubts.unread_attention(evidence))
    # Without its attention's scale, a share has no known band.
    if not (any(findings) or result.findings or unread):
        growing = growing_activation(evidence, layers) if by_width else None
        findings.append(growing or optimizer.unexplained(evidence, result.shares))
        result.doubts += may_grow(evidence, layers) if by_width and not growing else ()
    result.doubts += [*doubts.untested(evidence), *unread]
    # Shares that inherit a fault lie outside their bands too, and that is not noise.
    if not (any(findings) or result.findings):
        result.doubts += doubts.noisy(evidence, result.shares, layers)
    result.doubts += doubts.unmeasured(evidence, result.shares)
    return findings


def diagnose(found: Measurements) -> Diagnosis:
    evidence = gather_evidence(found)
    result = Diagnosis(list(found.findings), list(found.doubts), list(dict.fromkeys(found.notes)))
    findings = [health.non_finite(found)]
    if too_few := list(doubts.too_few_sizes(evidence)):
        result.doubts += too_few
    else:
        result.shares = judge_shares(evidence)
        findings += _scaling_findings(evidence, result)
        result.notes += _left_out(evidence)
    result.findings += filter(None, findings)
    result.findings.sort(key=lambda finding: get_args(Cause).index(finding.cause))
    return result
