"""Tell folded weights from those of the hooked form by their sizes, where no stamp says which.

Training changes sizes too. Under muP all tensors move alike, so those that absorb no multiplier
show what sizes the others can have come to.
"""

import math
from statistics import median
from typing import NamedTuple

from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.scaling.model.fresh_init import Samples
from mupkit.scaling.plan import Plan, TensorPlan
from mupkit.scaling.plan.folding import folds_of
from mupkit.scaling.plan.init import planned_size, std_of
from mupkit.scaling.runtime.samples import has_structure
from mupkit.util import names

_LEAST_ENTRIES = 256  # of a random tensor whose size shows how far it has moved
# How many times as far as any other tensor a readout, or the gain before it, may move.
_MATRIX_LEAD, _GAIN_LEAD = 3.5, 8.0
_MARGIN = 1.3

TO_HOOKS = "Pass fold=False to parametrize, or apply the plan that they were trained under."
TO_FOLDED = "Load them into the plain model, or a folded one: leave out fold=False."


class _Training(NamedTuple):
    """What has happened to the other tensors. Moves are as they would be at the base rate."""

    farthest: float
    usual: float
    decay: float
    """The least fraction of its size that any has kept."""
    has_begun: bool


def _size(values: Tensor, tensor: TensorPlan) -> float:
    return std_of(values.double() + tensor.offset, centered=False) / tensor.absorbed


def _excess(size: float, start: float) -> float:
    """Return the size of what was added, since independent parts add up in their squares."""
    return math.sqrt(max(0.0, size**2 - start**2))


def _noise(tensor: TensorPlan, values: Tensor) -> float:
    """Return the factor by which a fresh tensor's size may be off the plan's."""
    return 1 + 2 / math.sqrt(values.numel()) if tensor.std else 1.0


def _read_training(plan: Plan, samples: Samples) -> _Training:
    tensors = [(plan.tensors[name], values) for name, values in samples.items()]
    kept = (
        _size(v, t) * _noise(t, v) / planned_size(plan, t)
        for t, v in tensors
        if planned_size(plan, t)
    )
    decay = min([1.0, *kept])
    at_least = []
    at_most = []
    hidden_moves = []
    has_begun = False
    for tensor, values in tensors:
        size = _size(values, tensor)
        start = planned_size(plan, tensor)
        rate = tensor.factors["adam"].lr
        if tensor.std:
            noise = _noise(tensor, values)
            least, most = (_excess(size, start * decay * f) for f in (noise, 1 / noise))
            has_begun |= has_structure(values)
        else:
            spread = float(values.double().std(correction=0)) / tensor.absorbed
            least = most = max(spread, size - start)
            has_begun |= spread > 0
        at_least.append(least / rate)
        at_most.append(most / rate)
        if tensor.role == "hidden" and size > start * _MARGIN:
            hidden_moves.append(_excess(size, start) / rate)
    # A large init hides a small move, so the tensor that shows it best gives the bound.
    farthest = max(*at_least, min(filter(None, at_most), default=0.0))
    return _Training(farthest, median(hidden_moves or [0.0]), decay, has_begun)


def _size_range(
    plan: Plan, name: str, tensor: TensorPlan, training: _Training
) -> tuple[float, float]:
    """Return the sizes that a tensor can have come to, apart from any multiplier in it."""
    is_zeroed = any(part.parameter == name for part in plan.zeroed)
    start = 0.0 if is_zeroed else planned_size(plan, tensor)
    rate = tensor.factors["adam"].lr
    if not tensor.std:
        low = start * training.decay - training.farthest * rate
        return low / _MARGIN, start * _MARGIN + training.farthest * rate * _GAIN_LEAD
    low = math.hypot(start * training.decay, training.usual * rate / 2)
    return low / _MARGIN, math.hypot(start * _MARGIN, training.farthest * rate * _MATRIX_LEAD)


def require_own_form(plan: Plan, samples: Samples, replaced: Samples) -> list[str]:
    """Raise if the tensors that absorb a multiplier can only be those of the other form.

    `replaced` are the trained weights that the model had until now, if it had any. Return
    what could not be verified, in words.
    """
    multipliers = plan.in_weights or plan.multipliers
    absorbing = folds_of(multipliers)
    others = {
        name: values
        for name, values in samples.items()
        if name not in absorbing
        and (values.numel() >= _LEAST_ENTRIES or not plan.tensors[name].std)
    }
    # Attention's multiplier can be folded in several ways, so its tensors tell nothing.
    telling = folds_of(m for m in multipliers if m.reason != "attention")
    telling = {name: folds for name, folds in telling.items() if name in samples}
    if not (others and telling and all(values.isfinite().all() for values in samples.values())):
        return []
    training = _read_training(plan, others)
    votes = {}
    for name, folds in telling.items():
        if has_structure(samples[name]) and not training.has_begun:
            continue  # it may have been trained alone
        # A hooked plan knows of a gain's offset only in its folds.
        tensor = plan.tensors[name].model_copy(update={"offset": folds[0][0].offset})
        if not planned_size(plan, tensor):
            continue  # a bias that starts at zero may have any small size
        factor = math.prod(factor for _, factor in folds)
        own, (low, high) = _size(samples[name], tensor), _size_range(plan, name, tensor, training)
        other = own * factor if plan.in_weights else own / factor
        if name in replaced and own / _MARGIN < _size(replaced[name], tensor) < own * _MARGIN:
            votes[name] = False
        elif (low <= own <= high) != (low <= other <= high):
            votes[name] = low <= other <= high
    if votes and all(votes.values()):
        form, has, way_out = "folded", "has", TO_FOLDED
        if plan.in_weights:
            form, has, way_out = "hooked", "lacks", TO_HOOKS
        raise MupkitError(
            f"These weights are of the {form} form, and would give other logits here: by its size, "
            f"{names.summarize(votes)} {has} its multiplier. {way_out} If they are this model's "
            "own, pass guard=False."
        )
    return [] if votes else ["that the loaded weights were trained with this value of fold"]
