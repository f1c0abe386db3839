"""The notes that end a report: how the runs went, what was examined, and what was not."""

from collections.abc import Collection, Iterator, Sequence

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.wording import power
from mupkit.check.findings import Finding
from mupkit.check.records import ROOT, RunRecord
from mupkit.util import names

EXAMINED = "Examined: "
NOT_EXAMINED = "Not examined: "
_ENDINGS = {"checkpoint": "was stopped as it was about to save", "exit": "ended"}


def coverage(examined: Sequence[str], lacking: Sequence[str]) -> list[str]:
    """Return the two lines that end every report."""
    return [
        f"{EXAMINED}{'; '.join(examined) or 'nothing'}.",
        f"{NOT_EXAMINED}{'; '.join(lacking)}.",
    ]


def _because(what: str, errors: Collection[str | None]) -> str:
    """Return a subject with the first error that kept it from being examined, if any did."""
    error = next(filter(None, errors), None)
    return f"{what} ({error})" if error else what


def subjects(records: Sequence[RunRecord], evidence: Evidence) -> Iterator[tuple[str, bool]]:
    """Yield each thing that a check can examine, and whether this one did."""
    axis = evidence.axis
    structures = [record.structure for record in records]
    traced = bool(evidence.tensors) and not any(structure.error for structure in structures)
    yield _because(f"multipliers and inits across {axis}s", [s.error for s in structures]), traced
    moved = any(tensor.share for tensor in evidence.tensors.values())
    yield f"learning rates and the effect of first updates across {axis}s", moved
    if axis == "width" and any(structure.attention for structure in structures):
        sites = [site for structure in structures for site in structure.attention.values()]
        yield "the attention scale", traced and all(site.scale for site in sites)
    if axis == "width" and (kernels := {m or ROOT for s in structures for m in s.matmuls}):
        yield f"any attention scale in the kernels of {names.summarize(sorted(kernels))}", False

    schedules = evidence.schedules.values()
    if seen := [schedule.steps + 1 for schedule in schedules if not schedule.audited]:
        unseen = f"after step {min(seen)}, which no scheduler object could predict"
        yield f"the learning-rate schedule {unseen}", False
    else:
        yield "the learning-rate schedule", len(schedules) > 1
    if evidence.in_warmup:
        yield "whether the learning rate is large enough", False

    checks = [record.gradients for record in records if record.gradients]
    errors = [check.error and f"in float64, {check.error}" for check in checks]
    yield _because("the backward pass", errors), bool(checks) and not any(errors)
    probed = bool(records) and all(r.behaviours and not r.probe_error for r in records)
    errors = [record.probe_error for record in records]
    yield _because("the kind of optimizer and its decay", errors), probed
    if not all(run.losses for run in evidence.runs):
        yield "whether the loss falls", False


def _gradient_notes(evidence: Evidence, findings: Sequence[Finding]) -> Iterator[str]:
    """Yield a note on gradients that depart from the forward pass, unless that is a finding."""
    checks = [run.gradients for run in evidence.runs if run.gradients]
    wrong = [name for check in checks for name in check.wrong]
    if wrong and not any(finding.cause == "gradient" for finding in findings):
        yield (
            f"The gradients of {names.summarize(wrong, evidence.tensors)} are not those of the "
            "forward pass, as with a detach, a straight-through estimator or unit scaling. That is "
            "allowed for, and is not a scaling fault. If it is not meant, run the doctor."
        )


def _own_loop_notes(evidence: Evidence) -> Iterator[str]:
    """Yield what was changed in the user's own loop, and what cut it short."""
    boost = max((run.first_boost for run in evidence.watched), default=1.0)
    if boost > 1:
        yield f"To skip the warm-up, all learning rates were raised alike, by up to {boost:.3g}x."
    for run in evidence.runs:
        if run.watched and run.watched.ending:
            yield f"The loop {_ENDINGS[run.watched.ending]}, after step {len(run.losses)}."
            return


def _unjudged_notes(evidence: Evidence) -> Iterator[str]:
    """Yield the tensors that were left out, by reason."""
    tensors = evidence.tensors
    if unseen := [n for n, t in tensors.items() if t.largest.trainable and t.share is None]:
        yield (
            "Not judged, since it has no gradient, or its update is lost in rounding: "
            f"{names.summarize(unseen, tensors)}."
        )
    if tensors and (lone := evidence.runs[-1].structure.tensors.keys() - tensors.keys()):
        yield f"Not judged, since only the largest model has it: {names.summarize(sorted(lone))}."
    if frozen := [name for name, tensor in tensors.items() if not tensor.largest.trainable]:
        yield f"Frozen: {names.summarize(frozen, tensors)}."


def _schedule_notes(records: Sequence[RunRecord], evidence: Evidence) -> Iterator[str]:
    """Yield how much of the schedule was audited, and where in it training began."""
    audits = [schedule for schedule in evidence.schedules.values() if schedule.audited]
    if len(audits) > 1:
        yield f"The schedule was audited over {min(audit.steps for audit in audits)} steps."
        if not all(audit.stated_steps for audit in audits):
            advice = "" if evidence.watched else " If the run is longer, give schedule_steps."
            yield f"The scheduler states no length.{advice}"
    if first_step := max((record.first_step for record in records), default=0):
        yield f"Training began at the end of the warm-up, step {first_step}."


def notes(
    records: Sequence[RunRecord], evidence: Evidence, findings: Sequence[Finding]
) -> Iterator[str]:
    """Yield what was assumed, changed or left out."""
    yield from _gradient_notes(evidence, findings)
    yield from _own_loop_notes(evidence)
    yield from _unjudged_notes(evidence)
    yield from _schedule_notes(records, evidence)
    if any(record.upcast_matmuls for record in records):
        yield "On this CPU, half-precision matmuls went through float32 and were rounded once."
    if evidence.embedding_lr_exponent and evidence.axis == "width":
        accepted = power("width", evidence.embedding_lr_exponent)
        yield f"An embedding learning rate of {accepted} is accepted, as asked, beside muP's."
