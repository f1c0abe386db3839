"""Reach a verdict along one axis. docs/method.md explains the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from mupkit.check.diagnose import backward, doubts, health, optimizer, watching
from mupkit.check.diagnose.bands import Share, judge_shares
from mupkit.check.diagnose.coverage import subjects
from mupkit.check.diagnose.depth import depth_faults
from mupkit.check.diagnose.doubts import Doubt, Remedy
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.growth import growing_output
from mupkit.check.diagnose.known import describe_lr_faults, name_parametrization
from mupkit.check.diagnose.layers import Constants, read_layers
from mupkit.check.diagnose.shares import Weighing
from mupkit.check.diagnose.summary import Summary, notes, summarize
from mupkit.check.diagnose.width import width_faults
from mupkit.check.findings import Cause, Finding
from mupkit.check.records import Axis, RunRecord
from mupkit.util import names


@dataclass
class Diagnosis:
    summary: Summary
    subjects: dict[str, bool]
    """What a check can examine, and whether this one did."""
    findings: list[Finding] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    unconfirmed: bool = False
    """The one finding rests on shares that more seeds could still clear."""
    has_symptoms: bool = False
    """Some output or share is out of line, though perhaps by chance."""
    waking: bool = False
    """Layers behind zero inits were still getting their first gradients at the last step."""

    @property
    def remedies(self) -> set[Remedy]:
        """What to add, if more evidence could change the verdict."""
        if self.findings:
            return {"seeds"} if self.unconfirmed and len(self.findings) == 1 else set()
        remedies = {doubt.remedy for doubt in self.doubts}
        if self.waking:
            remedies.add("steps")
        return set() if None in remedies else {remedy for remedy in remedies if remedy}


def in_order(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: get_args(Cause).index(finding.cause))


def _broken_runs(records: Sequence[RunRecord], axis: Axis) -> list[Finding]:
    """Faults that need no comparison between sizes."""
    stale = [health.stale_graph(r.stale_graphs) for r in records if r.stale_graphs]
    return [*stale[:1], *filter(None, [health.non_finite(records, axis)])]


def _wrong_constants(evidence: Evidence, constants: Constants) -> list[Finding]:
    """Faults of the multipliers, the init, the backward pass, the optimizer and its schedule."""
    gradient = backward.misscaled_steps(evidence, constants.lr_faults)
    faults = [
        f for f in constants.lr_faults if not (gradient and f.tensor.name in gradient.tensors)
    ]
    schedule = optimizer.scheduler(evidence, faults)
    in_groups = [f for f in faults if not (schedule and f.tensor.name in schedule.tensors)]
    damped = optimizer.epsilon(evidence, forward_is_wrong=bool(constants.forward))
    trained = all(len(run.losses) > 1 or (run.losses and run.updates) for run in evidence.runs)
    findings = [
        gradient,
        *constants.forward,
        schedule,
        describe_lr_faults(in_groups, evidence) if in_groups else None,
        optimizer.weight_decay(evidence, {fault.tensor.name for fault in constants.lr_faults}),
        damped or (health.not_learning(evidence) if trained else None),
    ]
    return [finding for finding in findings if finding]


def _weigh_symptoms(evidence: Evidence, settled: set[str], diagnosis: Diagnosis) -> None:
    """Judge outputs and shares, once no constant was found wrong."""
    weighing = Weighing(evidence, diagnosis.shares, settled)
    growing = growing_output(evidence) if evidence.axis == "width" else None
    diagnosis.has_symptoms = bool(growing or weighing.outside)
    if symptom := growing or weighing.unexplained():
        diagnosis.findings.append(symptom)
        diagnosis.unconfirmed = not growing and weighing.is_thin
        return
    diagnosis.doubts += [
        *doubts.may_grow(evidence),
        *doubts.noisy(evidence, weighing.too_noisy()),
        *map(Doubt, weighing.doubts()),
    ]
    diagnosis.notes += weighing.notes()


def _compare_sizes(evidence: Evidence, diagnosis: Diagnosis) -> None:
    diagnosis.shares = shares = judge_shares(evidence)
    diagnosis.waking = evidence.is_waking
    if evidence.axis == "width":
        tensors, accepted = evidence.tensors.values(), evidence.embedding_lr_exponent
        layers = [layer for tensor in tensors for layer in read_layers(tensor, accepted)]
        constants = width_faults(evidence, layers, shares)
        is_wrong = constants.forward or constants.lr_faults
        if is_wrong and (name := name_parametrization(layers)):
            diagnosis.notes.append(name)
    else:
        constants = depth_faults(evidence)
    if constants.made_up_for:
        diagnosis.notes.append(
            f"The constants of {names.summarize(constants.made_up_for)} read as off, but outputs "
            "and shares are right, so a factor elsewhere is taken to make up for them."
        )
    diagnosis.findings += _wrong_constants(evidence, constants)
    unread = list(doubts.unread_attention(evidence))
    diagnosis.doubts += [*doubts.untested(evidence), *unread]
    # Shares and outputs that inherit a fault say nothing new. An overflow explains none.
    explained = any(finding.cause != "non-finite" for finding in diagnosis.findings)
    # Without its attention's scale, a share has no known band.
    if not (explained or unread):
        _weigh_symptoms(evidence, constants.read, diagnosis)
    diagnosis.doubts += [*doubts.unmeasured(evidence), *map(Doubt, watching.doubts(evidence))]


def diagnose(
    records: Sequence[RunRecord],
    axis: Axis = "width",
    embedding_lr_exponent: float = 0.0,
    as_if_up_to: int | None = None,
) -> Diagnosis:
    """Judge the records of runs at several widths or depths, whoever made them.

    `as_if_up_to` applies the tolerances of a check that goes on to that size.
    """
    evidence = Evidence(records, axis, embedding_lr_exponent, as_if_up_to)
    diagnosis = Diagnosis(
        summary=summarize(evidence),
        subjects=dict(subjects(records, evidence)),
        findings=_broken_runs(records, axis),
        doubts=list(doubts.too_few_sizes(evidence)),
    )
    if not diagnosis.doubts:
        _compare_sizes(evidence, diagnosis)
    diagnosis.findings = in_order(diagnosis.findings)
    diagnosis.notes += [
        *backward.notes(evidence, diagnosis.findings),
        *watching.notes(evidence),
        *notes(records, evidence),
    ]
    return diagnosis
