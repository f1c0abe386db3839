"""Reach a verdict along one axis. docs/explanation/method.md explains the reasoning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from mupkit.check.diagnose import (
    clipping,
    inconclusive,
    optimizer_faults,
    projections,
    training_faults,
)
from mupkit.check.diagnose.between_layers import growing_output
from mupkit.check.diagnose.coverage import notes, subjects, unseen_schedule
from mupkit.check.diagnose.depth_faults import find_depth_faults
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.fit_summary import Summary, summarize
from mupkit.check.diagnose.inconclusive import Doubt, Remedy
from mupkit.check.diagnose.layers import ConstantFaults, Fault, layers_of
from mupkit.check.diagnose.projections import Projection
from mupkit.check.diagnose.shares import Share, ShareWeighing, judge_shares
from mupkit.check.diagnose.width_faults import find_width_faults, name_parametrization
from mupkit.check.diagnose.wording import describe_lr_faults
from mupkit.check.findings import Cause, Finding
from mupkit.check.records import Axis, RunRecord
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import names

RunsSoFar = tuple[Sequence[RunRecord], Sequence[int]]
"""The runs along one axis so far, and all the sizes that were asked for."""

# Which tensors these name, and their fixes, depend on the largest size and on the last step.
_UNSTEADY = ("not-learning", "epsilon", "clipping", "precision", "non-finite")
# Any of these can make logits or the gradient's norm grow, which is then no fault of its own.
_WRONG_SCALES = {"gradient", "multiplier", "init", "scheduler", "attention-scale", "learning-rate"}


@dataclass
class Diagnosis:
    """What the records show along one axis."""

    summary: Summary
    subjects: dict[str, bool]
    """What a check can examine, and whether this one did."""
    findings: list[Finding] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    projections: list[Projection] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    """What may yet be wrong, and how to see it."""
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
        if None in remedies:
            return set()  # some doubt would stay
        return {remedy for remedy in remedies if remedy}


def in_order(findings: Sequence[Finding]) -> list[Finding]:
    """Sort findings so that root causes come first."""
    return sorted(findings, key=lambda finding: get_args(Cause).index(finding.cause))


def _broken_runs(records: Sequence[RunRecord], axis: Axis) -> list[Finding]:
    """Return the faults that need no comparison between sizes."""
    findings = []
    if holders := next((record.stale_graphs for record in records if record.stale_graphs), None):
        findings.append(training_faults.stale_graph(holders))
    if overflow := training_faults.non_finite(records, axis):
        findings.append(overflow)
    return findings


def _unexplained_by(finding: Finding | None, faults: list[Fault]) -> list[Fault]:
    """Return the faults of the tensors that a finding does not name."""
    if finding is None:
        return faults
    return [fault for fault in faults if fault.tensor.name not in finding.tensors]


def _wrong_constants(evidence: Evidence, constants: ConstantFaults) -> list[Finding]:
    """Return the faults of multipliers, inits, gradients, the optimizer and its schedule."""
    gradient = training_faults.misscaled_steps(evidence, constants.lr_faults)
    faults = _unexplained_by(gradient, constants.lr_faults)
    schedule = optimizer_faults.scheduler(evidence, faults)
    in_groups = _unexplained_by(schedule, faults)
    damped = projections.epsilon(evidence, evidence.reach, forward_is_wrong=bool(constants.forward))
    trained = all(len(run.losses) > 1 or (run.losses and run.updates) for run in evidence.runs)
    wrong_lrs = {fault.tensor.name for fault in constants.lr_faults}
    findings = [
        gradient,
        *constants.forward,
        schedule,
        describe_lr_faults(in_groups, evidence) if in_groups else None,
        optimizer_faults.weight_decay(evidence, wrong_lrs),
        damped or (training_faults.not_learning(evidence) if trained else None),
    ]
    return [finding for finding in findings if finding]


def _harm_at_width(evidence: Evidence, constants: ConstantFaults, found: set[str]) -> list[Finding]:
    """Return what is harmless in a narrow model, and not in the widest one or the target."""
    width = evidence.reach
    wrong_lrs = {fault.tensor.name for fault in constants.lr_faults}
    findings = [
        projections.decay_shift(evidence, evidence.target_width or 0, wrong_lrs),
        projections.lost_updates(evidence, width),
    ]
    if not found & _WRONG_SCALES:
        findings += [
            projections.large_logits(evidence, width),
            clipping.shrunk_steps(evidence, width),
        ]
    return [finding for finding in findings if finding and finding.cause not in found]


def _weigh_symptoms(evidence: Evidence, settled: set[str], diagnosis: Diagnosis) -> None:
    """Judge outputs and shares, once no constant was found wrong."""
    weighing = ShareWeighing(evidence, diagnosis.shares, settled)
    growing = growing_output(evidence) if evidence.axis == "width" else None
    diagnosis.has_symptoms = bool(growing or weighing.outside)
    if symptom := growing or weighing.unexplained():
        diagnosis.findings.append(symptom)
        diagnosis.unconfirmed = not growing and weighing.is_thin
        return
    diagnosis.doubts += [
        *inconclusive.may_grow(evidence),
        *inconclusive.noisy(evidence, weighing.too_noisy()),
        *map(Doubt, weighing.doubts()),
    ]
    diagnosis.notes += weighing.notes()


def _look_ahead(evidence: Evidence, constants: ConstantFaults, diagnosis: Diagnosis) -> None:
    """Add the projections to wider models, and a finding for each new cause among them."""
    causes: set[str] = {finding.cause for finding in diagnosis.findings}
    diagnosis.findings += _harm_at_width(evidence, constants, causes)
    diagnosis.projections = projections.project(evidence, evidence.target_width)
    if not (evidence.target_width or diagnosis.findings):
        diagnosis.notes += projections.projection_notes(diagnosis.projections)


def _compare_sizes(evidence: Evidence, diagnosis: Diagnosis) -> None:
    """Add to the diagnosis all that takes two sizes or more."""
    diagnosis.shares = judge_shares(evidence)
    diagnosis.waking = evidence.is_waking
    if evidence.axis == "width":
        layers = layers_of(evidence)
        constants = find_width_faults(evidence, layers, diagnosis.shares)
        is_wrong = constants.forward or constants.lr_faults
        if is_wrong and (name := name_parametrization(layers)):
            diagnosis.notes.append(name)
    else:
        constants = find_depth_faults(evidence)
    if constants.made_up_for:
        diagnosis.notes.append(
            f"The constants of {names.summarize(constants.made_up_for)} read as off, but outputs "
            "and shares are right, so a factor elsewhere is taken to make up for them."
        )
    unread = [*inconclusive.unread_attention(evidence), *inconclusive.several_models(evidence)]
    unclear, doubt = inconclusive.unclear_rates(evidence, constants, diagnosis.shares)
    if doubt:
        clear = [fault for fault in constants.lr_faults if fault not in unclear]
        constants = replace(constants, lr_faults=clear)
        unread.append(doubt)
    diagnosis.findings += _wrong_constants(evidence, constants)
    diagnosis.doubts += [*inconclusive.untested(evidence), *unread]
    # Shares and outputs that inherit a fault say nothing new. An overflow explains none.
    explained = any(finding.cause != "non-finite" for finding in diagnosis.findings)
    # A share has no known band without its attention's scale, one loss, and a true gradient.
    if not (explained or unread):
        _weigh_symptoms(evidence, constants.read, diagnosis)
    diagnosis.doubts += [
        *inconclusive.unjudged(evidence, constants.read),
        *inconclusive.unread_inits(evidence),
        *inconclusive.unpaired(evidence),
        *inconclusive.own_loop(evidence),
    ]
    if evidence.axis == "width":
        _look_ahead(evidence, constants, diagnosis)
    if not any(finding.cause == "clipping" for finding in diagnosis.findings):
        diagnosis.notes += clipping.notes(evidence)


def diagnose(
    records: Sequence[RunRecord],
    axis: Axis = "width",
    embedding_lr_exponent: float = 0.0,
    as_if_up_to: int | None = None,
    target_width: int | None = None,
) -> Diagnosis:
    """Judge the records of runs at several widths or depths, whoever made them.

    `as_if_up_to` applies the tolerances of a check that goes on to that size.
    """
    evidence = Evidence(records, axis, embedding_lr_exponent, as_if_up_to, target_width)
    diagnosis = Diagnosis(
        summary=summarize(evidence),
        subjects=dict(subjects(records, evidence)),
        findings=_broken_runs(records, axis),
        doubts=list(inconclusive.too_few_sizes(evidence)),
        unseen=list(unseen_schedule(evidence)),
    )
    if not diagnosis.doubts:
        _compare_sizes(evidence, diagnosis)
    diagnosis.findings = in_order(diagnosis.findings)
    diagnosis.notes += notes(records, evidence, diagnosis.findings)
    return diagnosis


def _is_gross(finding: Finding) -> bool:
    """Whether a finding is too large to be a term that fades as the sizes grow."""
    if finding.measured is None or finding.expected is None:
        return True
    return abs(finding.measured - finding.expected) > THRESHOLDS.max_tolerance


def is_clear(
    series: Mapping[Axis, RunsSoFar], findings: Sequence[Finding], embedding_lr_exponent: float
) -> bool:
    """Whether the `findings` of one seed and the smallest sizes will stand in the full check.

    A short span of sizes is given loose tolerances. So the runs are judged again by those of the
    full span, and must lead to the same first cause, from exact readings alone.
    """
    causes = [finding.cause for finding in findings]
    if "stale-graph" in causes:
        return True
    if any(cause in _UNSTEADY for cause in causes):
        return False
    if findings and not _is_gross(findings[0]):
        return False
    strict = [
        diagnose(runs, axis, embedding_lr_exponent, as_if_up_to=sizes[-1])
        for axis, (runs, sizes) in series.items()
    ]
    if any(diagnosis.has_symptoms for diagnosis in strict):
        return False
    strict_findings = in_order([finding for diagnosis in strict for finding in diagnosis.findings])
    return [finding.cause for finding in strict_findings[:1]] == causes[:1]
