"""Tell folded weights from those of the hooked form by their sizes, where no stamp says which.

Training changes sizes too. Under muP all tensors move alike, so those that absorb no multiplier
show how far the others can have moved.
"""

import math
from collections.abc import Mapping
from statistics import median

from torch import Tensor

from mupkit import names
from mupkit.errors import MupkitError
from mupkit.scaling.folding import folds_of
from mupkit.scaling.init import std_of
from mupkit.scaling.optim.samples import has_structure
from mupkit.scaling.plan import Plan, TensorPlan

_LEAST_ENTRIES = 256  # of a random tensor whose size shows how far it has moved
_MOVE_RATIO = 3.0  # one tensor may move this many times as far as all others, or as the usual one
_MARGIN = 1.3

TO_HOOKS = "Pass fold=False to parametrize, or apply the plan that they were trained under."
TO_FOLDED = "Load them into the plain model, or a folded one: leave out fold=False."


def _start(plan: Plan, tensor: TensorPlan) -> float:
    return tensor.std * plan.init_scale or tensor.constant + tensor.offset


def _size(values: Tensor, tensor: TensorPlan) -> float:
    return std_of(values.double() + tensor.offset, centered=False) / tensor.absorbed


def _move(plan: Plan, tensor: TensorPlan, values: Tensor) -> float:
    """Return how far the entries have moved, as they would have at the base learning rate."""
    if tensor.std:
        moved = math.sqrt(abs(_size(values, tensor) ** 2 - _start(plan, tensor) ** 2))
    else:
        moved = std_of(values.double().abs() - tensor.constant, centered=False)
    return moved / tensor.factors["adam"].lr


def require_own_form(plan: Plan, samples: Mapping[str, Tensor]) -> None:
    """Raise if the tensors that absorb a multiplier can only be those of the other form."""
    folds = folds_of(plan.in_weights or plan.multipliers)
    # Attention's multiplier can be folded in several ways, so its tensors tell nothing.
    telling = folds_of(m for m in plan.in_weights or plan.multipliers if m.reason != "attention")
    others = {
        name: values
        for name, values in samples.items()
        if name not in folds and plan.tensors[name].absorbed == 1
        if values.numel() >= _LEAST_ENTRIES or not plan.tensors[name].std
    }
    if not others or not all(values.isfinite().all() for values in samples.values()):
        return
    moves = [_move(plan, plan.tensors[name], values) for name, values in others.items()]
    drawn = [(plan.tensors[n], values) for n, values in others.items() if plan.tensors[n].std]
    decayed = min(
        [1.0, *(_size(values, tensor) / _start(plan, tensor) for tensor, values in drawn)]
    )
    is_frozen = not any(
        has_structure(values) or (not plan.tensors[name].std and values.min() != values.max())
        for name, values in others.items()
    )

    votes = {}
    for name in telling.keys() & samples.keys():
        tensor, values = plan.tensors[name], samples[name]
        if is_frozen and has_structure(values):
            continue  # it was trained alone
        is_zeroed = any(part.parameter == name for part in plan.zeroed)
        start, rate = 0.0 if is_zeroed else _start(plan, tensor), tensor.factors["adam"].lr
        farthest = max(moves) * rate * _MOVE_RATIO
        if tensor.std:
            low = math.hypot(start * decayed, median(moves) * rate / _MOVE_RATIO)
            high = math.hypot(start, farthest)
        else:
            low, high = start - farthest, start + farthest
        factor = math.prod(factor for _, factor in telling[name])
        own = _size(values, tensor)
        other = own * factor if plan.folded else own / factor
        is_own, is_other = (low / _MARGIN <= size <= high * _MARGIN for size in (own, other))
        if is_own != is_other:
            votes[name] = is_other
    if votes and all(votes.values()):
        form, lack = ("hooked", "lacks") if plan.folded else ("folded", "has")
        raise MupkitError(
            f"These weights are of the {form} form, and would give other logits here: by its size, "
            f"{names.summarize(sorted(votes))} {lack} its multiplier. "
            f"{TO_HOOKS if plan.folded else TO_FOLDED} If they are this model's, pass guard=False."
        )
