"""What a check examined, and what it did not."""

from collections.abc import Collection, Iterator, Sequence

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.records import ROOT, RunRecord
from mupkit.util import names

EXAMINED, NOT_EXAMINED = "Examined: ", "Not examined: "


def coverage(examined: Sequence[str], lacking: Sequence[str]) -> list[str]:
    """The two lines that end every report."""
    return [
        f"{EXAMINED}{'; '.join(examined) or 'nothing'}.",
        f"{NOT_EXAMINED}{'; '.join(lacking)}.",
    ]


def _because(what: str, errors: Collection[str | None]) -> str:
    error = next(filter(None, errors), None)
    return f"{what} ({error})" if error else what


def subjects(records: Sequence[RunRecord], evidence: Evidence) -> Iterator[tuple[str, bool]]:
    """Each thing that a check can examine, and whether this one did."""
    axis, compared = evidence.axis, bool(evidence.tensors)
    structures = [record.structure for record in records]
    traced = compared and not any(structure.error for structure in structures)
    yield _because(f"multipliers and inits across {axis}s", [s.error for s in structures]), traced
    moved = any(tensor.share for tensor in evidence.tensors.values())
    yield f"learning rates and the effect of first updates across {axis}s", moved
    if axis == "width" and any(structure.attention for structure in structures):
        yield (
            "the attention scale",
            traced
            and all(
                site.scale for structure in structures for site in structure.attention.values()
            ),
        )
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
