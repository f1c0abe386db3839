"""What a report keeps beside its verdict: the fits, the schedule, and what was left out."""

from collections.abc import Iterator, Sequence

import numpy as np

from mupkit.check.diagnose import expected
from mupkit.check.diagnose.attention import fit_attention
from mupkit.check.diagnose.depth import fit_branches
from mupkit.check.diagnose.evidence import Evidence, TensorEvidence
from mupkit.check.diagnose.expected import ByModule
from mupkit.check.diagnose.fit import Fit, fit
from mupkit.check.diagnose.wording import power
from mupkit.check.records import RunRecord
from mupkit.util import names
from mupkit.util.stored import Data, Measured

_SCHEDULE_POINTS = 50


class TensorFits(Data):
    """One tensor's exponents. None is what could not be measured."""

    multiplier: dict[str, Fit | None]
    """By the module that uses it: a tied table has two."""
    init: Fit | None
    lr: Fit | None
    share: Fit | None
    update_model: str
    groups: dict[int, int]
    """By size, the index of its parameter group."""
    expected: ByModule | None = None
    """By the module that uses it, the exponents that muP asks for. Earlier reports have none."""


class Summary(Data):
    tensors: dict[str, TensorFits]
    attention: dict[str, Fit | None]
    branches: Fit | None
    schedule: dict[int, dict[int, list[Measured]]]
    """By size and step, each group's learning rate. The steps are a sample of those audited."""
    across_depths: "Summary | None" = None
    """In a check across widths and depths together, where the rest is across widths."""
    expected_attention: dict[str, float] | None = None
    expected_branches: float | None = None


def _tensor_fits(tensor: TensorEvidence, wanted: ByModule) -> TensorFits:
    uses = [(size, use) for size, reading in tensor.readings.items() for use in reading.uses]
    multipliers = {}
    for use in tensor.largest.uses:
        points = [(size, like.multiplier) for size, like in uses if like.kind == use.kind]
        multipliers[use.module or tensor.name] = fit(points)
    return TensorFits(
        multiplier=multipliers,
        init=tensor.fit(lambda reading: reading.rms),
        lr=tensor.lr_fit,
        share=tensor.share,
        update_model=tensor.behaviour.update_model,
        groups={size: group.index for size, group in tensor.groups.items()},
        expected=wanted,
    )


def summarize(evidence: Evidence) -> Summary:
    schedule = {}
    for size, audit in evidence.schedules.items():
        # Geometric steps show the warm-up, and even ones the decay.
        span = 1, audit.steps, _SCHEDULE_POINTS
        steps = sorted({0, *map(round, np.geomspace(*span)), *map(round, np.linspace(*span))})
        schedule[size] = {step: [series[step] for series in audit.lrs] for step in steps}
    if evidence.axis == "width":
        wanted, branches = expected.across_widths(evidence), None
    else:
        wanted, branches = expected.across_depths(evidence)
    attention = fit_attention(evidence)
    return Summary(
        tensors={n: _tensor_fits(t, wanted.get(n, {})) for n, t in evidence.tensors.items()},
        attention={key: scale for key, (scale, _) in attention.items()},
        branches=fit_branches(evidence),
        schedule=schedule,
        expected_attention={key: -head_growth for key, (_, head_growth) in attention.items()},
        expected_branches=branches,
    )


def notes(records: Sequence[RunRecord], evidence: Evidence) -> Iterator[str]:
    tensors, schedules = evidence.tensors, evidence.schedules.values()
    audits = [schedule for schedule in schedules if schedule.audited]
    if unseen := [n for n, t in tensors.items() if t.largest.trainable and t.share is None]:
        yield (
            "Not judged, since it has no gradient, or its update is lost in rounding: "
            f"{names.summarize(unseen, tensors)}."
        )
    if tensors and (lone := evidence.runs[-1].structure.tensors.keys() - tensors.keys()):
        yield f"Not judged, since only the largest model has it: {names.summarize(sorted(lone))}."
    if frozen := [name for name, tensor in tensors.items() if not tensor.largest.trainable]:
        yield f"Frozen: {names.summarize(frozen, tensors)}."
    if len(audits) > 1:
        yield f"The schedule was audited over {min(audit.steps for audit in audits)} steps."
        if not all(audit.stated_steps for audit in audits):
            advice = "" if evidence.watched else " If the run is longer, give schedule_steps."
            yield f"The scheduler states no length.{advice}"
    if first_step := max((record.first_step for record in records), default=0):
        yield f"Training began at the end of the warm-up, step {first_step}."
    if any(record.upcast_matmuls for record in records):
        yield "On this CPU, half-precision matmuls went through float32 and were rounded once."
    if evidence.embedding_lr_exponent and evidence.axis == "width":
        accepted = power("width", evidence.embedding_lr_exponent)
        yield f"An embedding learning rate of {accepted} is accepted, as asked, beside muP's."
