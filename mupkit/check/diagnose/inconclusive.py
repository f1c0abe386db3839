"""What keeps a check without findings from passing, one function a reason."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from mupkit.check.diagnose.between_layers import first_growing
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.layers import ConstantFaults, Fault
from mupkit.check.diagnose.shares import Share
from mupkit.check.diagnose.training_faults import progress
from mupkit.check.records import ROOT, Schedule
from mupkit.check.thresholds import THRESHOLDS
from mupkit.trace.identity import stand_ins
from mupkit.util import names

Remedy = Literal["seeds", "steps"]


class Doubt(NamedTuple):
    text: str
    remedy: Remedy | None = None
    """What the check itself can add to settle it."""


def too_few_sizes(evidence: Evidence) -> Iterator[Doubt]:
    """Yield a doubt if the sizes that finished are too few, or too close, to fit."""
    axis, sizes = evidence.axis, evidence.sizes
    span = THRESHOLDS.min_span
    if len(sizes) < 2:
        yield Doubt(f"Fewer than two {axis}s finished, so nothing could be fitted.")
    elif sizes[-1] < span * sizes[0]:
        yield Doubt(f"The {axis}s span less than a factor of {span:g}. Raise the largest {axis}.")


def _cut_short(schedule: Schedule) -> bool:
    """Whether the audit ended before the schedule did, while learning rates still changed."""
    too_long = (schedule.stated_steps or 0) > max(schedule.steps, THRESHOLDS.max_audit_steps)
    return too_long and any(series[-1] != series[-2] for series in schedule.lrs)


def untested(evidence: Evidence) -> Iterator[Doubt]:
    """Yield a doubt for each way in which the set-up leaves the scaling untested."""
    axis, tensors = evidence.axis, evidence.tensors.values()
    largest = evidence.structures[evidence.sizes[-1]]
    if axis == "width" and not any(tensor.grows for tensor in tensors):
        yield Doubt("No parameter grows: build must use the width that it is given.")
    if error := next((s.error for s in evidence.structures.values() if s.error), None):
        yield Doubt(f"The forward pass could not be traced, so no constant was read ({error}).")
    elif axis == "depth" and not any(tensor.id for tensor in tensors):
        yield Doubt("No layer is added: build must use the depth that it is given.")
    elif axis == "depth" and not largest.branches:
        yield Doubt("No residual branch was found, and the depth rules need some.")
    hidden = [t for t in tensors if t.is_hidden]
    if hidden and not any(t.largest.trainable for t in hidden):
        yield Doubt("Every hidden matrix is frozen, so muP's main rule is not tested.")
    if len(evidence.runs[0].activations) < 2 and not evidence.runs[0].updates:
        yield Doubt("With steps=1 nothing is trained. Raise steps.")
    if any(_cut_short(schedule) for schedule in evidence.schedules.values()):
        yield Doubt("The schedule may outlast its audit. Give its length as schedule_steps.")


def unread_attention(evidence: Evidence) -> Iterator[Doubt]:
    """Yield a doubt for attention whose scale matters and could not be read."""
    first = evidence.structures[evidence.sizes[0]]
    last = evidence.structures[evidence.sizes[-1]]
    unread = [site.module for site in last.attention.values() if not site.scale]
    if unread:
        yield Doubt(f"The attention scale of {names.summarize(unread)} could not be read.")
    growing = [
        module or ROOT
        for module, head_sizes in last.matmuls.items()
        if set(head_sizes) != set(first.matmuls.get(module, head_sizes))
    ]
    if growing:
        yield Doubt(
            f"{names.summarize(growing)} calls an attention kernel whose scale cannot be read. "
            "Check it with a fixed head size."
        )


def may_grow(evidence: Evidence) -> Iterator[Doubt]:
    """Yield a doubt if an output seems to grow, though not beyond chance."""
    if evidence.axis == "width" and (growth := first_growing(evidence, THRESHOLDS.errors_to_doubt)):
        text = f"The output of {growth.label} may grow. Raise seeds, or the largest width."
        yield Doubt(text, "seeds")


def noisy(evidence: Evidence, unsure: list[str]) -> Iterator[Doubt]:
    """Yield a doubt that names the shares in `unsure`, if there are any."""
    if unsure:
        yield Doubt(
            f"The evidence on {names.summarize(unsure)} is too noisy. Raise seeds, the batch size, "
            f"or the largest {evidence.axis}.",
            "seeds",
        )


def unjudged(evidence: Evidence, read: Collection[str]) -> Iterator[Doubt]:
    """Yield a doubt on the tensors in use that nothing has judged. `read` have their constants."""
    with_share = {name for name, tensor in evidence.tensors.items() if tensor.share}
    alike = stand_ins(evidence.runs[-1].structure.shapes, with_share)
    missing = {}
    for name, tensor in evidence.tensors.items():
        is_used = tensor.largest.uses or (tensor.updates and not tensor.is_faint)
        if name in with_share or not (tensor.largest.trainable and is_used):
            continue
        unreached = len(tensor.updates) < len(evidence.runs)
        # An expert that got no token in some run trains as the others do.
        is_spare = unreached and name in alike and not evidence.is_waking
        # A hidden matrix with the right rate must also be seen to move.
        must_move = tensor.is_hidden and not (tensor.largest.scores_only or tensor.is_faint)
        if not is_spare and (name not in read or must_move):
            missing[name] = unreached
    if missing:
        yield Doubt(
            f"No update of {names.summarize(missing)} could be measured. Raise steps, the learning "
            "rate or the weights' precision, or freeze what is not meant to train.",
            "steps" if all(missing.values()) else None,
        )


def unread_inits(evidence: Evidence) -> Iterator[Doubt]:
    """Yield a doubt on hidden matrices whose init only a constant in a kernel could make right."""
    odd = []
    for name, tensor in evidence.tensors.items():
        if not tensor.is_hidden_in_kernel:
            continue
        columns = tensor.exponent(lambda r: r.shape[1]) or 0.0
        size = tensor.exponent(lambda r: r.rms * r.uses[0].multiplier)
        if size is not None and abs(size + columns / 2) > THRESHOLDS.max_tolerance:
            odd.append(name)
    if odd:
        yield Doubt(
            f"The initial std of {names.summarize(odd)} does not go as fan-in^-0.5, and a kernel "
            "that cannot be read uses it. Rescale it, or check with that kernel written out."
        )


def unpaired(evidence: Evidence) -> Iterator[Doubt]:
    """Yield a doubt on tensors that only the largest model has, unless others stand for them."""
    run = evidence.runs[-1]
    tensors = run.structure.tensors
    alike = stand_ins(run.structure.shapes, evidence.tensors)

    def is_like(name: str, peer: str) -> bool:
        starts = sorted([tensors[name].rms, tensors[peer].rms])
        is_tiny = tensors[name].size < THRESHOLDS.tiny_tensor_entries
        starts_alike = is_tiny or starts[1] <= THRESHOLDS.like_init * starts[0]
        return starts_alike and run.rates.get(name) == run.rates.get(peer)

    lone = [name for name in tensors if name not in evidence.tensors and tensors[name].trainable]
    if odd := [name for name in lone if not any(is_like(name, p) for p in alike.get(name, ()))]:
        yield Doubt(
            f"Only the largest model has {names.summarize(odd)}, and no tensor that was judged has "
            f"that init and learning rate. Add another {evidence.axis} that has it."
        )


def unclear_rates(
    evidence: Evidence, constants: ConstantFaults, shares: list[Share]
) -> tuple[list[Fault], Doubt | None]:
    """Return the faults of SGD's learning rates that may be none, and the doubt that they leave.

    A wrong rate moves its share the same way. A factor on the gradient that was not seen, such as
    clipping by hand or a backward pass that rescales, reads as a rate too, and does not.
    """
    if constants.forward or any(run.gradients and not run.gradients.error for run in evidence.runs):
        return [], None
    by_label = {share.tensor: share for share in shares if evidence.axis == "width"}

    def is_gross(fault: Fault) -> bool:
        return abs(fault.excess) > THRESHOLDS.min_missed_constant

    def may_be_clipped(fault: Fault) -> bool:
        share = by_label.get(fault.tensor.label)
        is_clear = is_gross(fault) and (share is None or share.bears_out(fault.excess))
        return evidence.runs[-1].may_hide_clipping(fault.tensor.name) and not is_clear

    def may_be_made_up_for(fault: Fault) -> bool:
        share = by_label.get(fault.tensor.label)
        is_opposed = share is not None and share.bears_out(-fault.excess)
        return fault.tensor.behaviour.model.power == 2 and is_gross(fault) and is_opposed

    faults = constants.lr_faults
    if clipped := list(filter(may_be_clipped, faults)):
        text = (
            f"The steps of {names.summarize([fault.tensor.name for fault in clipped])} are written "
            "by hand, and scale slightly wrongly or with the gradient's size. Clipping does that "
            "too, and cannot be told from a wrong learning rate. Check without it, or with "
            "torch.optim.SGD."
        )
        return clipped, Doubt(text, "seeds")
    if faults and all(map(may_be_made_up_for, faults)):
        text = (
            f"The learning rate of {names.summarize([fault.tensor.name for fault in faults])} is "
            "off, and so is the gradient, the other way. A backward pass may do that on purpose, "
            "as unit scaling does, and it was not examined. coord_check examines it, if the model "
            "runs in float64."
        )
        return faults, Doubt(text)
    return [], None


def several_models(evidence: Evidence) -> Iterator[Doubt]:
    """Yield a doubt if what was judged as one model may be two."""
    if any(run.takes_turns for run in evidence.watched):
        yield Doubt(
            "The loop's optimizers take turns, as a GAN's do. Their models were judged as one, in "
            "which the first one's readout is an inner layer. Check each with coord_check."
        )


def _unrisen_boost(evidence: Evidence) -> float:
    """Return the factor that a learning rate was raised by, though it was not seen to warm up."""
    return max((run.first_boost for run in evidence.watched if not run.warming_up), default=1.0)


def own_loop(evidence: Evidence) -> Iterator[Doubt]:
    """Yield what runs of the user's own loop leave open."""
    if not evidence.watched:
        return
    if any(run.resumed for run in evidence.watched):
        yield Doubt(
            "The optimizer had stepped before, so these are later steps. Start from scratch."
        )
    if unjudged := max(run.unjudged for run in evidence.watched):
        yield Doubt(
            f"The loop also trains {unjudged} matrices that its first pass did not use, and they "
            "were not judged. Check one model at a time."
        )
    untraced = [
        name
        for name, tensor in evidence.tensors.items()
        if tensor.updates and len(tensor.largest.shape) > 1
        if not any(reading.uses for reading in tensor.readings.values())
    ]
    if untraced:
        yield Doubt(
            f"{names.summarize(untraced)} is used before any module is called, where constants "
            "cannot be read. Call model(...), not its forward."
        )
    boost = _unrisen_boost(evidence)
    tensors = list(evidence.tensors.values())
    if boost > 1 and progress(evidence, tensors) < THRESHOLDS.min_progress * boost:
        yield Doubt(
            "At the learning rate that the loop writes, the weights barely move. If that is a "
            "warm-up, check without it."
        )
