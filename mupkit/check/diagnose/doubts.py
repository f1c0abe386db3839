"""What keeps a check without findings from passing, one function a reason."""

from collections.abc import Iterator

from mupkit import names
from mupkit.check.diagnose.bands import Share
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import Layer
from mupkit.check.records import ROOT, Schedule
from mupkit.check.thresholds import THRESHOLDS
from mupkit.trace.identity import stand_ins


def too_few_sizes(evidence: Evidence) -> Iterator[str]:
    axis, sizes, span = evidence.axis, evidence.sizes, THRESHOLDS.min_span
    if len(sizes) < 2:
        yield f"Fewer than two {axis}s finished, so nothing could be fitted."
    elif sizes[-1] < span * sizes[0]:
        yield f"The {axis}s span less than a factor of {span:g}. Raise the largest {axis}."


def _cut_short(schedule: Schedule) -> bool:
    too_long = (schedule.stated_steps or 0) > max(schedule.steps, THRESHOLDS.max_audit_steps)
    return too_long and any(series[-1] != series[-2] for series in schedule.lrs)


def untested(evidence: Evidence) -> Iterator[str]:
    axis, tensors = evidence.axis, evidence.tensors.values()
    if axis == "width" and not any(tensor.grows for tensor in tensors):
        yield "No parameter grows: build must use the width that it is given."
    if axis == "depth" and not any(tensor.id for tensor in tensors):
        yield "No layer is added: build must use the depth that it is given."
    elif axis == "depth" and not evidence.structures[evidence.sizes[-1]].branches:
        yield "No residual branch was found, and the depth rules need some."
    hidden = [t for t in tensors if t.is_hidden]
    if hidden and not any(t.largest.trainable for t in hidden):
        yield "Every hidden matrix is frozen, so muP's main rule is not tested."
    if len(evidence.runs[0].activations) < 2 and not evidence.runs[0].updates:
        yield "With steps=1 nothing is trained. Raise steps."
    if any(_cut_short(schedule) for schedule in evidence.schedules.values()):
        yield "The schedule may outlast its audit. Give its length as schedule_steps."


def unread_attention(evidence: Evidence) -> Iterator[str]:
    first, last = (evidence.structures[evidence.sizes[at]] for at in (0, -1))
    if unread := [site.module for site in last.attention.values() if not site.scale]:
        yield f"The attention scale of {names.summarize(unread)} could not be read."
    growing = [
        module or ROOT
        for module, lengths in last.matmuls.items()
        if set(lengths) != set(first.matmuls.get(module, lengths))
    ]
    if growing:
        yield (
            f"{names.summarize(growing)} sums products of activations over a size that grows, in "
            "a form whose scale cannot be read. Check it with a fixed head size."
        )


def noisy(evidence: Evidence, shares: list[Share], layers: list[Layer]) -> Iterator[str]:
    # A layer whose constants and lr were read exactly does not rest on its share alone.
    read = {layer.tensor.name for layer in layers if layer.lr_error is not None}
    limit = THRESHOLDS.max_standard_error
    unsure = [
        s.tensor
        for s in shares
        if (s.tensor not in read and (s.excess > 0 or s.error > 2 * limit))
        or s.excess > THRESHOLDS.errors_to_doubt * s.error
    ]
    fits = {t.label: t.share for t in evidence.tensors.values() if t.share}.values()
    errors = sorted(line.scatter * line.leverage for line in fits)
    if errors and errors[len(errors) // 2] > limit:
        unsure = [share.tensor for share in shares]
    if unsure:
        yield (
            f"The evidence on {names.summarize(unsure)} is too noisy. Raise seeds, the batch size, "
            f"or the largest {evidence.axis}."
        )


def unmeasured(evidence: Evidence) -> Iterator[str]:
    judged = {name for name, tensor in evidence.tensors.items() if tensor.share}
    alike = stand_ins(evidence.runs[-1].structure.shapes, judged)
    missing = []
    for name, tensor in evidence.tensors.items():
        needed = tensor.is_hidden and tensor.largest.trainable and not tensor.largest.scores_only
        # An expert that got no token in some run is judged by the others.
        unreached = len(tensor.updates) < len(evidence.runs)
        if needed and name not in judged and not (unreached and name in alike):
            missing.append(name)
    if missing:
        yield (
            f"No update of {names.summarize(missing)} could be measured. Raise steps, the learning "
            "rate or the weights' precision."
        )
