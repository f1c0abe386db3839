"""The notes that end a report: how the runs went, what was examined, and what was not."""

from collections.abc import Collection, Iterator, Sequence

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.wording import power
from mupkit.check.findings import Finding
from mupkit.check.records import ROOT, RunRecord
from mupkit.check.update_models import ROTATED
from mupkit.util import names

EXAMINED = "Examined: "
NOT_EXAMINED = "Not examined: "
_ENDINGS = {
    "checkpoint": "was stopped as it was about to save",
    "exit": "ended",
    "graph": "went on in a CUDA graph",
}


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


def _blind_spots(evidence: Evidence) -> Iterator[str]:
    """Yield what this model or this optimizer keeps from being measured."""
    tensors = evidence.tensors
    trained = [tensor for tensor in tensors.values() if tensor.largest.trainable]
    if any(run.is_split for run in evidence.watched):
        yield "the weights that only ranks other than the first hold"
    if opaque := [t.name for t in trained if t.use_kinds == {("opaque",)} and not t.is_vector]:
        yield f"the multiplier of {names.summarize(opaque, tensors)}, inside an opaque kernel"
    faint = (tensor for tensor in trained if tensor.is_faint)
    if with_eps := [t.name for t in faint if any(update.over_eps for _, update in t.updates)]:
        yield f"Adam's eps for {names.summarize(with_eps, tensors)}, whose gradient is faint"
    rotated = [t.name for t in trained if t.behaviour.update_model == ROTATED and t.is_hidden]
    if rotated and evidence.axis == "width":
        yield (
            f"whether the learning rate of {names.summarize(rotated, tensors)} is too low by up to "
            f"{power('width', -0.5)}, which depends on the blocks of a step like SOAP's"
        )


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
    for subject in _blind_spots(evidence):
        yield subject, False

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
    if by_hand := [name for run in evidence.watched for name in run.by_hand]:
        unheld = names.summarize(by_hand, evidence.tensors)
        yield f"the optimizer, eps and master weights of {unheld}", False
    else:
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
    last = evidence.runs[-1] if evidence.runs else None
    if last and last.watched and (by_hand := last.watched.by_hand):
        kinds = sorted({last.behaviour(name).update_model for name in by_hand})
        yield (
            f"No torch optimizer was seen to step {names.summarize(by_hand, evidence.tensors)}. "
            f"Going by the first update, the rules for {' and '.join(kinds)} were applied."
        )
    for run in evidence.runs:
        if run.watched and run.watched.ending:
            yield f"The loop {_ENDINGS[run.watched.ending]}, after step {len(run.losses)}."
            return


def _unjudged_notes(evidence: Evidence) -> Iterator[str]:
    """Yield the tensors that were left out or judged in part, by reason."""
    tensors = evidence.tensors
    without_share = [t for t in tensors.values() if t.largest.trainable and t.share is None]
    if unused := [t.name for t in without_share if not (t.largest.uses or t.updates)]:
        yield f"Not judged, since no pass uses it: {names.summarize(unused, tensors)}."
    read = [tensor for tensor in without_share if tensor.lr_fit and tensor.name not in unused]
    if faint := [tensor.name for tensor in read if not tensor.inferred_lr]:
        yield (
            "Judged by its constants alone, since its gradient is faint: "
            f"{names.summarize(faint, tensors)}."
        )
    if stated := [tensor.name for tensor in read if tensor.inferred_lr]:
        yield (
            "Judged by its constants and its group's learning rate, since no update of it could "
            f"be read: {names.summarize(stated, tensors)}."
        )
    if tensors and (lone := evidence.runs[-1].structure.tensors.keys() - tensors.keys()):
        yield f"Only the largest model has {names.summarize(sorted(lone))}."
    if frozen := [name for name, tensor in tensors.items() if not tensor.largest.trainable]:
        yield f"Frozen: {names.summarize(frozen, tensors)}."


def _base_model_notes(evidence: Evidence) -> Iterator[str]:
    """Yield a note if the models say that they are scaled from different base models."""
    if len(evidence.sizes) < 2 or evidence.axis != "width":
        return
    narrow, wide = evidence.runs[0], evidence.runs[-1]
    first, last = narrow.base_shapes, wide.base_shapes
    if odd := [name for name in first if first[name] != last.get(name, first[name])]:
        yield (
            f"build gives each width another base model: the base shape of {odd[0]} is "
            f"{first[odd[0]]} at width {narrow.width}, and {last[odd[0]]} at {wide.width}. So the "
            f"growth of {names.summarize(odd)} is not scaled for. Keep one base width, and derive "
            "every size of a model from the width that it is built at."
        )


def unseen_schedule(evidence: Evidence) -> Iterator[str]:
    """Yield the part of the schedule that was not seen, and how to see it."""
    schedules = list(evidence.schedules.values())
    audits = [schedule for schedule in schedules if schedule.audited]
    if len(audits) > 1 and all(audit.stated_steps for audit in audits):
        return
    if len(audits) > 1:
        steps = min(audit.steps for audit in audits)
        part = f"The schedule after step {steps}, since the scheduler states no length."
        how = "If the run is longer, give its length as --schedule-steps, or schedule_steps=."
    elif evidence.watched:
        steps = min((schedule.steps + 1 for schedule in schedules), default=1)
        part = f"The schedule after step {steps}, where a minimum rate may undo the scaling."
        how = "To follow it for N steps, add --schedule-steps N, or give mupkit.observe steps=N."
    else:
        part = "The schedule, whose warm-up or minimum rate may undo the scaling."
        how = "To audit it, give the real run's as --scheduler, or scheduler=."
    yield f"{part} {how}"


def _schedule_notes(records: Sequence[RunRecord], evidence: Evidence) -> Iterator[str]:
    """Yield how much of the schedule was audited, and where in it training began."""
    audits = [schedule for schedule in evidence.schedules.values() if schedule.audited]
    if len(audits) > 1:
        yield f"The schedule was audited over {min(audit.steps for audit in audits)} steps."
    if first_step := max((record.first_step for record in records), default=0):
        yield f"Training began at the end of the warm-up, step {first_step}."


def notes(
    records: Sequence[RunRecord], evidence: Evidence, findings: Sequence[Finding]
) -> Iterator[str]:
    """Yield what was assumed, changed or left out."""
    yield from _base_model_notes(evidence)
    yield from _gradient_notes(evidence, findings)
    yield from _own_loop_notes(evidence)
    yield from _unjudged_notes(evidence)
    yield from _schedule_notes(records, evidence)
    if any(record.upcast_matmuls for record in records):
        yield "On this CPU, half-precision matmuls went through float32 and were rounded once."
    if evidence.embedding_lr_exponent and evidence.axis == "width":
        accepted = power("width", evidence.embedding_lr_exponent)
        yield f"An embedding learning rate of {accepted} is accepted, as asked, beside muP's."
