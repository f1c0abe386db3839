"""Reach a verdict. docs/method.md explains the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from mupkit.check.diagnose import doubts, health, optimizer, watching
from mupkit.check.diagnose.bands import Share, judge_shares
from mupkit.check.diagnose.depth import depth_faults
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Layer, read_layers
from mupkit.check.diagnose.summary import Summary, notes, summarize
from mupkit.check.diagnose.width import growing_activation, may_grow, width_faults
from mupkit.check.diagnose.wording import describe_faults
from mupkit.check.findings import Cause, Finding
from mupkit.check.records import Axis, RunRecord


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    doubts: list[str]
    notes: list[str]
    shares: list[Share]
    summary: Summary


def _broken_runs(records: Sequence[RunRecord], axis: Axis) -> list[Finding]:
    """Faults that need no comparison between sizes."""
    stale = [health.stale_graph(r.stale_graphs) for r in records if r.stale_graphs]
    gradients = [
        health.wrong_gradients(r.gradients, r.structure.tensors)
        for r in records
        if r.gradients and r.gradients.wrong
    ]
    return [*stale[:1], *gradients[:1], *filter(None, [health.non_finite(records, axis)])]


def _wrong_constants(evidence: Evidence, layers: list[Layer], shares: list[Share]) -> list[Finding]:
    """Faults of the multipliers, the init, the optimizer and its schedule."""
    if evidence.axis == "width":
        forward, lr_faults = width_faults(evidence, layers, shares)
    else:
        forward, lr_faults = depth_faults(evidence)
    schedule = optimizer.scheduler(evidence, lr_faults)
    in_groups = [f for f in lr_faults if not (schedule and f.tensor.name in schedule.tensors)]
    damped = optimizer.epsilon(evidence, forward_is_wrong=bool(forward))
    trained = all(len(run.losses) > 1 or (run.losses and run.updates) for run in evidence.runs)
    findings = [
        *forward,
        schedule,
        describe_faults(in_groups, evidence) if in_groups else None,
        optimizer.weight_decay(evidence, {fault.tensor.name for fault in lr_faults}),
        damped or (health.not_learning(evidence) if trained else None),
    ]
    return [finding for finding in findings if finding]


def diagnose(records: Sequence[RunRecord], axis: Axis = "width") -> Diagnosis:
    """Judge the records of runs at several widths or depths, whoever made them."""
    evidence, findings = Evidence(records, axis), _broken_runs(records, axis)
    reasons, shares = list(doubts.too_few_sizes(evidence)), []
    if not reasons:
        shares, layers = judge_shares(evidence), []
        if axis == "width":
            layers = [layer for t in evidence.tensors.values() for layer in read_layers(t)]
        findings += _wrong_constants(evidence, layers, shares)
        # Shares and outputs that inherit a fault say nothing new. An overflow explains none.
        explained = any(finding.cause != "non-finite" for finding in findings)
        # Without its attention's scale, a share has no known band.
        unread = list(doubts.unread_attention(evidence))
        if not (explained or unread):
            growing = growing_activation(evidence, layers) if axis == "width" else None
            if axis == "width" and not growing:
                reasons += may_grow(evidence, layers)
            if symptom := growing or optimizer.unexplained(evidence, shares):
                findings.append(symptom)
                explained = True
        reasons += [*doubts.untested(evidence), *unread]
        if not explained:
            reasons += doubts.noisy(evidence, shares, layers)
        reasons += [*doubts.unmeasured(evidence), *watching.doubts(evidence)]
    findings.sort(key=lambda finding: get_args(Cause).index(finding.cause))
    remarks = [*watching.notes(evidence), *notes(records, evidence)]
    return Diagnosis(findings, reasons, remarks, shares, summarize(evidence))
