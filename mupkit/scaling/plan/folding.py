"""Move multipliers into the weights that can absorb them."""

import math
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from mupkit.scaling.plan.columns import scale_part
from mupkit.scaling.plan.entries import Multiplier, Part
from mupkit.scaling.plan.plan import Plan
from mupkit.util import names

Folds = dict[str, list[tuple[Part, float]]]
"""By parameter name, each part of it that is scaled, with the factor."""

_PLAIN_WEIGHT = "Use its weight as it is, or with a learned magnitude."
_LINEAR_END = "End that module in a linear layer or a learned gain."
_UNTIE = "Untie the readout, or give it a norm of its own with a learned gain."
_WAYS_OUT = {
    "embedding": "Leave embedding_mult at 1, or untie the readout.",
    "readout": _PLAIN_WEIGHT,
    "router": _PLAIN_WEIGHT,
    "latent": _PLAIN_WEIGHT,
    "attention": "Keep the head size fixed and attention_mult at 1, or give the queries a gain.",
    "branch": _LINEAR_END,
    "custom": _LINEAR_END,
}


def folds_of(multipliers: Iterable[Multiplier]) -> Folds:
    distinct = {}
    for multiplier in multipliers:
        # Modules that share a weight each have the multiplier, and the weight takes it once.
        origin = multiplier.module if multiplier.reason == "custom" else multiplier.reason
        for part in multiplier.folds:
            distinct[origin, part, multiplier.factor] = multiplier.factor**part.power
    folds: Folds = {}
    for (_, part, _), factor in distinct.items():
        folds.setdefault(part.parameter, []).append((part, factor))
    return folds


def fold_tensor(tensor: Tensor, folds: Sequence[tuple[Part, float]]) -> Tensor:
    """Return a scaled copy, or with nothing to fold the tensor itself."""
    if not folds:
        return tensor
    precise = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    for part, factor in folds:
        precise = scale_part(precise, part, factor)
    return precise.to(tensor.dtype)


def obstacle(plan: Plan) -> str | None:
    """Return why no plain model has this one's logits, if none has."""
    stuck = [multiplier for multiplier in plan.multipliers if not multiplier.folds]
    if not stuck:
        return None
    reason = stuck[0].reason
    modules = names.summarize(m.module for m in stuck if m.reason == reason)
    tied = reason == "readout" and any(tensor.tied_readout for tensor in plan.tensors.values())
    way_out = _UNTIE if tied else _WAYS_OUT[reason]
    return f"No weight can absorb the {reason} multiplier of {modules}. {way_out}"


def folded(plan: Plan, hooked_reasons: Collection[str] = ()) -> Plan:
    """Return the same model, with each multiplier in the weights that can absorb it."""

    def stays(m: Multiplier) -> bool:
        # A tensor has one lr, so in training it takes a factor whole or not at all.
        return not m.folds or any(part.columns for part in m.folds) or m.reason in hooked_reasons

    multipliers = tuple(m.model_copy(update={"hooked": stays(m)}) for m in plan.multipliers)
    tensors = dict(plan.tensors)
    notes = [*plan.notes]
    for name, folds in folds_of(m for m in multipliers if not m.hooked).items():
        absorbed = tensors[name].absorbed * math.prod(factor for _, factor in folds)
        changes = {"absorbed": float(f"{absorbed:.15g}"), "offset": folds[0][0].offset}
        tensors[name] = tensors[name].model_copy(update=changes)
    for reason in dict.fromkeys(m.reason for m in multipliers if m.hooked):
        modules = names.summarize(m.module for m in multipliers if m.hooked and m.reason == reason)
        why = "no whole weight can absorb it"
        if reason in hooked_reasons:
            why = "folding would scale the hidden states that the model returns"
        notes.append(f"The {reason} multiplier of {modules} stays a forward hook: {why}.")
    fields = {"tensors": tensors, "multipliers": multipliers, "notes": tuple(notes)}
    return plan.model_copy(update={"folded": True, **fields})
