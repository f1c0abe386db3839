"""Make the report of some records, whoever made them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mupkit.check.diagnose.coverage import coverage
from mupkit.check.diagnose.doubts import Remedy
from mupkit.check.diagnose.verdict import Diagnosis, diagnose, in_order
from mupkit.check.records import Axis, RunRecord
from mupkit.check.render.table import curves
from mupkit.check.report import Report, provenance
from mupkit.check.sizes import OTHER_AXIS, count_sizes, ladders

INTERRUPTED = "Interrupted: only the sizes that finished are shown."


class Judgement(NamedTuple):
    report: Report
    remedies: set[Remedy]
    """What to add, if more evidence could change the verdict."""
    records: Sequence[RunRecord]


def _both_at_once(
    records: Sequence[RunRecord], axes: Sequence[Axis], embedding_lr: float
) -> Diagnosis | None:
    """The first fault that shows only where the model has grown the other way too."""
    for axis in axes:
        for runs in ladders(records, axis)[1:]:
            diagnosis = diagnose(runs, axis, embedding_lr)
            if diagnosis.findings:
                place = f"at {OTHER_AXIS[axis]} {runs[0].size(OTHER_AXIS[axis])}"
                findings = [replace(f, symptom=f"{place}, {f.symptom}") for f in diagnosis.findings]
                return replace(diagnosis, findings=findings, doubts=[], notes=[], shares=[])
    return None


def _coverage(
    records: Sequence[RunRecord], axes: Sequence[Axis], diagnoses: Sequence[Diagnosis]
) -> list[str]:
    subjects: dict[str, bool] = {}
    for diagnosis in diagnoses:
        subjects |= {
            key: done and subjects.get(key, True) for key, done in diagnosis.subjects.items()
        }
    if len(axes) == 1:
        subjects[f"scaling with {OTHER_AXIS[axes[0]]}"] = False
    else:
        is_run = any(count_sizes(runs, "width") > 1 for runs in ladders(records, "width")[1:])
        subjects["a model that is both wider and deeper"] = is_run
    steps = max((len(record.activations) for record in records), default=0)
    lacking = [subject for subject, done in subjects.items() if not done]
    examined = [subject for subject, done in subjects.items() if done]
    return coverage(examined, [*lacking, f"training after step {steps}"])


def judge(
    records: Sequence[RunRecord],
    axes: Sequence[Axis],
    settings: dict[str, Any],
    unfinished: Sequence[str],
) -> Judgement:
    """`unfinished` says why runs are missing."""
    embedding_lr = settings["embedding_lr_exponent"]
    diagnoses = [diagnose(ladders(records, axis)[0], axis, embedding_lr) for axis in axes]
    summary = diagnoses[0].summary
    if len(axes) > 1:
        summary = summary.model_copy(update={"across_depths": diagnoses[1].summary})
        if not any(diagnosis.findings for diagnosis in diagnoses):
            diagnoses += filter(None, [_both_at_once(records, axes, embedding_lr)])
    notes = dict.fromkeys(note for diagnosis in diagnoses for note in diagnosis.notes)
    doubts = dict.fromkeys(doubt.text for diagnosis in diagnoses for doubt in diagnosis.doubts)
    report = Report(
        findings=in_order([finding for diagnosis in diagnoses for finding in diagnosis.findings]),
        doubts=[*unfinished, *doubts],
        notes=[*notes, *_coverage(records, axes, diagnoses[: len(axes)])],
        frame=curves(records, axes),
        shares=[share for diagnosis in diagnoses for share in diagnosis.shares],
        skipped={label: reason for record in records for label, reason in record.skipped.items()},
        settings={"axis": " and ".join(axes)} | settings,
        evidence=summary,
        **provenance(),
    )
    deciding = [d for d in diagnoses if d.findings] or [d for d in diagnoses if d.doubts]
    if unfinished or not all(diagnosis.remedies for diagnosis in deciding):
        return Judgement(report, set(), records)
    remedies = {remedy for diagnosis in deciding or diagnoses for remedy in diagnosis.remedies}
    return Judgement(report, remedies, records)


def judge_watched(
    records: Sequence[RunRecord],
    axes: Sequence[Axis],
    embedding_lr_exponent: float = 0.0,
    interrupted: bool = False,
) -> Judgement:
    """For runs of the user's own loop. A copy of a run is no evidence, and is left out."""
    distinct: list[RunRecord] = []
    for record in sorted(records, key=lambda record: (record.width, record.depth or 0)):
        if not any(map(record.repeats, distinct)):
            distinct.append(record)
    settings = {
        "widths": sorted({record.width for record in distinct}),
        "depths": sorted({record.size("depth") for record in distinct})
        if "depth" in axes
        else None,
        "steps": max(len(record.activations) for record in distinct),
        "seeds": sorted({record.seed for record in distinct}),
        "engine": "; ".join(dict.fromkeys(r.watched.setup for r in distinct if r.watched)),
        "interrupted": interrupted,
        "embedding_lr_exponent": embedding_lr_exponent,
    }
    judgement = judge(distinct, axes, settings, [INTERRUPTED] if interrupted else [])
    if len(distinct) < len(records):
        note = "Seeds were not varied: runs that came out the same count once."
        judgement.report.notes.insert(0, note)
    return judgement
