"""Make the report of some records, whoever made them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from mupkit.check.diagnose.coverage import coverage
from mupkit.check.diagnose.inconclusive import Remedy
from mupkit.check.diagnose.verdict import Diagnosis, diagnose, in_order
from mupkit.check.records import LOGITS, Axis, RunRecord, Structure, module_of
from mupkit.check.report import Report, provenance
from mupkit.check.sizes import OTHER_AXIS, count_sizes, ladders, require_widths


class Judgement(NamedTuple):
    report: Report
    remedies: set[Remedy]
    """What to add, if more evidence could change the verdict."""
    records: Sequence[RunRecord]


def _attention_weights(structure: Structure) -> set[str]:
    """Return the weights of attention: those of its module, as far as its output projection.

    The module may be a whole block, whose MLP comes after that.
    """
    order = {name: index for index, name in enumerate(structure.tensors)}
    found = set()
    for site in structure.attention.values():
        end = min((order[name] for name in site.outputs if name in order), default=len(order))
        # A result that several weights read has joined the residual stream unprojected.
        projection = site.outputs if len(site.outputs) == 1 else ()
        found |= {name for name in [*order][:end] if name.startswith(f"{site.module}.")}
        found |= {*site.projections, *projection}
    return found


def _module_kinds(smallest: Structure, largest: Structure, axis: Axis) -> dict[str, str]:
    """Return what each module is, for the figure's colours."""
    attention = _attention_weights(largest)
    narrower = smallest if axis == "width" and smallest != largest else None
    kinds = {}
    for name, tensor in largest.tensors.items():
        for use in tensor.uses:
            if use.kind == "matmul":
                inner = "attention" if name in attention else "hidden"
                kinds[use.module] = "readout" if use.is_last(name, narrower) else inner
            elif use.kind in ("lookup", "gain"):
                kinds[use.module] = "embedding" if use.kind == "lookup" else "norm"
    return kinds


def _frame(records: Sequence[RunRecord], axes: Sequence[Axis]) -> pd.DataFrame:
    """Return a row for each run, step and output. The records are in order of size."""
    kinds: dict[str, str] = {}
    for axis in reversed(axes):
        if runs := ladders(records, axis)[0]:
            kinds |= _module_kinds(runs[0].structure, runs[-1].structure, axis)

    def kind(label: str) -> str:
        return "attention logits" if LOGITS in label else kinds.get(module_of(label), "other")

    rows = [
        (run.width, run.depth, run.seed, t, label, l1, kind(label))
        for run in records
        for t, values in enumerate(run.activations, 1)
        for label, l1 in values.items()
    ]
    frame = pd.DataFrame(rows, columns=["width", "depth", "seed", "t", "module", "l1", "kind"])
    return frame if "depth" in axes else frame.drop(columns="depth")


def _both_at_once(
    records: Sequence[RunRecord], axes: Sequence[Axis], embedding_lr: float
) -> Diagnosis | None:
    """Return the first fault that shows only where the model has grown the other way too."""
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
    """Return the lines that say what was examined along every axis, and what was not."""
    subjects: dict[str, bool] = {}
    for diagnosis in diagnoses:
        for subject, done in diagnosis.subjects.items():
            subjects[subject] = done and subjects.get(subject, True)
    if len(axes) == 1:
        subjects[f"scaling with {OTHER_AXIS[axes[0]]}"] = False
    else:
        is_run = any(count_sizes(runs, "width") > 1 for runs in ladders(records, "width")[1:])
        subjects["a model that is both wider and deeper"] = is_run
    steps = max((len(record.activations) for record in records), default=0)
    lacking = [subject for subject, done in subjects.items() if not done]
    examined = [subject for subject, done in subjects.items() if done]
    return coverage(examined, [*lacking, f"training after step {steps}"])


def _remedies(diagnoses: Sequence[Diagnosis]) -> set[Remedy]:
    """Return what to add, if that could settle every diagnosis that decides the verdict."""
    deciding = [d for d in diagnoses if d.findings] or [d for d in diagnoses if d.doubts]
    if not all(diagnosis.remedies for diagnosis in deciding):
        return set()
    return {remedy for diagnosis in deciding or diagnoses for remedy in diagnosis.remedies}


def judge(
    records: Sequence[RunRecord],
    axes: Sequence[Axis],
    settings: dict[str, Any],
    unfinished: Sequence[str] = (),
) -> Judgement:
    """Return the report of some records. `unfinished` says why runs are missing."""
    if settings["interrupted"]:
        unfinished = [*unfinished, "Interrupted: only the sizes that finished are shown."]
    embedding_lr = settings["embedding_lr_exponent"]
    target = settings.get("target_width")
    require_widths(axes, target)
    diagnoses = [
        diagnose(ladders(records, axis)[0], axis, embedding_lr, target_width=target)
        for axis in axes
    ]
    summary = diagnoses[0].summary
    if len(axes) > 1:
        summary = summary.model_copy(update={"across_depths": diagnoses[1].summary})
        is_sound = not any(diagnosis.findings for diagnosis in diagnoses)
        if is_sound and (both := _both_at_once(records, axes, embedding_lr)):
            diagnoses.append(both)
    notes = dict.fromkeys(note for diagnosis in diagnoses for note in diagnosis.notes)
    doubts = dict.fromkeys(doubt.text for diagnosis in diagnoses for doubt in diagnosis.doubts)
    report = Report(
        findings=in_order([finding for diagnosis in diagnoses for finding in diagnosis.findings]),
        doubts=[*unfinished, *doubts],
        notes=[*notes, *_coverage(records, axes, diagnoses[: len(axes)])],
        frame=_frame(records, axes),
        shares=[share for diagnosis in diagnoses for share in diagnosis.shares],
        skipped={label: reason for record in records for label, reason in record.skipped.items()},
        settings={"axis": " and ".join(axes)} | settings,
        evidence=summary,
        projections=diagnoses[0].projections,
        unseen=diagnoses[0].unseen,
        **provenance(),
    )
    return Judgement(report, set() if unfinished else _remedies(diagnoses), records)


def judge_watched(
    records: Sequence[RunRecord],
    axes: Sequence[Axis],
    embedding_lr_exponent: float = 0.0,
    interrupted: bool = False,
    target_width: int | None = None,
) -> Judgement:
    """Judge runs of the user's own loop. A copy of a run is no evidence, and is left out."""
    distinct: list[RunRecord] = []
    for record in sorted(records, key=lambda record: (record.width, record.depth or 0)):
        if not any(map(record.repeats, distinct)):
            distinct.append(record)
    depths = sorted({record.size("depth") for record in distinct}) if "depth" in axes else None
    settings = {
        "widths": sorted({record.width for record in distinct}),
        "depths": depths,
        "steps": max(len(record.activations) for record in distinct),
        "seeds": sorted({record.seed for record in distinct}),
        "engine": "; ".join(dict.fromkeys(r.watched.setup for r in distinct if r.watched)),
        "interrupted": interrupted,
        "embedding_lr_exponent": embedding_lr_exponent,
        "target_width": target_width,
    }
    judgement = judge(distinct, axes, settings)
    if len(distinct) < len(records):
        note = "Seeds were not varied: runs that came out the same count once."
        judgement.report.notes.insert(0, note)
    return judgement
