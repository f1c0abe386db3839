"""Whether two runs at one size can be of one set-up, and differ only in their seeds."""

import math
from collections.abc import Iterator, Mapping

from mupkit.check.records import RunRecord
from mupkit.util import names

# Each is a log ratio. A wrong power of the width is 0.35 or more at twice the base width.
_CONSTANT_TOLERANCE = 0.1
_STEP_TOLERANCE = 0.25
_INIT_SIGMAS = 8


def _apart(ours: float, theirs: float, tolerance: float) -> bool:
    """Whether two numbers differ by more than a log ratio. One that is not finite says nothing."""
    if not (math.isfinite(ours) and math.isfinite(theirs)):
        return False
    smaller, larger = sorted([abs(ours), abs(theirs)])
    return larger > smaller * math.exp(tolerance)


def _unequal(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]


def _far(ours: Mapping[str, float], theirs: Mapping[str, float], tolerance: float) -> list[str]:
    return [name for name in ours if name in theirs and _apart(ours[name], theirs[name], tolerance)]


def _multipliers(record: RunRecord) -> Iterator[dict[str, float]]:
    """Yield the forward pass's constants by name, one kind at a time."""
    structure = record.structure
    for kind in ("matmul", "lookup", "bias", "gain"):
        yield {
            name: use.multiplier
            for name, tensor in structure.tensors.items()
            for use in tensor.uses
            if use.kind == kind and use.computed is None  # a computed one is as random as an init
        }
    yield {name: site.scale for name, site in structure.attention.items()}
    yield {name: product.constant for name, product in structure.products.items()}
    yield structure.branches


def _between_layers(ours: RunRecord, theirs: RunRecord) -> Iterator[str]:
    """Yield the constants of no layer that differ. A record leaves out those that are 1."""
    first, second = (
        run.structure.onward | {name: c.factor for name, c in run.structure.loose.items()}
        for run in (ours, theirs)
    )
    for name in first | second:
        if _apart(first.get(name, 1.0), second.get(name, 1.0), _CONSTANT_TOLERANCE):
            yield name


def _first_steps(record: RunRecord) -> dict[str, float]:
    """Return, by tensor, the learning rate that explains its first update, where it is sharp."""
    updates = (item for item in record.updates.items() if not record.may_hide_clipping(item[0]))
    return {name: u.lr for name, u in updates if u.resolved and not u.has_momentum}


def _inits(ours: RunRecord, theirs: RunRecord) -> Iterator[str]:
    """Yield the tensors whose size at the start differs by more than chance."""
    for name, tensor in ours.structure.tensors.items():
        noise = _INIT_SIGMAS / math.sqrt(max(1, tensor.size))
        if _apart(tensor.rms, theirs.structure.tensors[name].rms, _CONSTANT_TOLERANCE + noise):
            yield name


def _schedules(ours: RunRecord, theirs: RunRecord) -> Iterator[str]:
    """Yield the groups whose learning rates differ."""
    if not (ours.schedule and theirs.schedule):
        return
    # A script's check audits one run at each size. The others hold the rates that it raised.
    if ours.schedule.audited != theirs.schedule.audited and ours.watched and ours.watched.lr_boosts:
        return
    for index, pair in enumerate(zip(ours.schedule.lrs, theirs.schedule.lrs, strict=False)):
        if any(_apart(*lrs, _CONSTANT_TOLERANCE) for lrs in zip(*pair, strict=False)):
            yield f"group {index}"


def _comparisons(ours: RunRecord, theirs: RunRecord) -> Iterator[tuple[str, list[str]]]:
    """Yield what is compared, with the tensors or modules in which it differs."""
    yield "the shape", _unequal(ours.structure.shapes, theirs.structure.shapes)
    yield "the optimizer's settings", _unequal(ours.groups, theirs.groups)
    kinds = [{n: run.behaviour(n).update_model for n in run.groups} for run in (ours, theirs)]
    yield "the optimizer", _unequal(*kinds)
    yield "the init", [*_inits(ours, theirs)]
    for pair in zip(_multipliers(ours), _multipliers(theirs), strict=True):
        yield "the multiplier", _far(*pair, _CONSTANT_TOLERANCE)
    yield "the multiplier", [*_between_layers(ours, theirs)]
    yield "the weight decay", _far(ours.decays, theirs.decays, _CONSTANT_TOLERANCE)
    yield "the schedule", [*_schedules(ours, theirs)]
    yield "the first update", _far(_first_steps(ours), _first_steps(theirs), _STEP_TOLERANCE)


def disagreement(ours: RunRecord, theirs: RunRecord) -> str | None:
    """Return the first difference that no seed explains, as in "the init of head.weight"."""
    for subject, odd in _comparisons(ours, theirs):
        if odd:
            return f"{subject} of {names.summarize(odd)}"
    return None
