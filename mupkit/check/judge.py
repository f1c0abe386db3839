"""Make the report of some records, whoever made them."""

from collections.abc import Sequence
from typing import Any

from mupkit.check.diagnose.verdict import diagnose
from mupkit.check.records import Axis, RunRecord
from mupkit.check.render.table import curves
from mupkit.check.report import Report, provenance

INTERRUPTED = "Interrupted: only the {}s that finished are shown."


def judge(
    records: Sequence[RunRecord], axis: Axis, settings: dict[str, Any], unfinished: Sequence[str]
) -> Report:
    """`unfinished` says why runs are missing."""
    diagnosis = diagnose(records, axis)
    return Report(
        findings=diagnosis.findings,
        doubts=[*unfinished, *diagnosis.doubts],
        notes=diagnosis.notes,
        frame=curves(records, axis),
        shares=diagnosis.shares,
        skipped={label: reason for record in records for label, reason in record.skipped.items()},
        settings={"axis": axis} | settings,
        evidence=diagnosis.summary,
        **provenance(),
    )


def judge_watched(records: Sequence[RunRecord], axis: Axis, interrupted: bool = False) -> Report:
    """For runs of the user's own loop. A copy of a run is no evidence, and is left out."""
    distinct: list[RunRecord] = []
    for record in sorted(records, key=lambda record: record.size(axis)):
        if not any(map(record.repeats, distinct)):
            distinct.append(record)
    settings = {
        "widths": sorted({record.width for record in distinct}),
        "depths": sorted({record.size(axis) for record in distinct}) if axis == "depth" else None,
        "steps": max(len(record.activations) for record in distinct),
        "seeds": sorted({record.seed for record in distinct}),
        "engine": "; ".join(dict.fromkeys(r.watched.setup for r in distinct if r.watched)),
        "interrupted": interrupted,
    }
    report = judge(distinct, axis, settings, [INTERRUPTED.format(axis)] if interrupted else [])
    if len(distinct) < len(records):
        report.notes.insert(0, "Seeds were not varied: runs that came out the same count once.")
    return report
