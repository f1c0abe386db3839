"""An optimizer's `state_dict`, in a form that is right for any optimizer that loads it.

Its settings are the ones that are stepped with, as in `param_groups`, and its `base_lr` is None to
say so. A distributed checkpoint needs each key of the groups in it, and each value in it to have
been stored. So a key that version 1 lacked holds an empty dict, of which nothing is stored.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling.optim.construct import OWN_KEYS, Group
from mupkit.scaling.optim.probe import EPS_KEYS
from mupkit.scaling.runtime.group_step import GroupStep, frozen_members, stepped_settings
from mupkit.util import migrations

_RATES = ("lr", "initial_lr", "min_lr", "max_lr")
_UNSTORED = ("mup", "wd_mult", "step_rule")


def on_save(step: GroupStep, optimizer: Optimizer, state: dict[str, Any]) -> None:
    is_divided = step.is_divided(optimizer)
    for group in (group for group in state["param_groups"] if "width_mult" in group):
        group |= stepped_settings(group, is_divided=True) | {"base_lr": None}
        group |= {key: {} for key in _UNSTORED if key in group}
        if not is_divided:
            rates = [key for key in _RATES if group.get(key) is not None]
            group |= {key: group[key] / group["width_mult"] for key in rates}


def _is_divided(saved: Sequence[Group], own: Sequence[Group]) -> bool:
    """Whether the stored rates are divided by `width_mult`.

    A user may have written one base rate over all of them.
    """
    has_one_base = len({group.get("base_lr") for group in own}) == 1
    has_one_rate = len({float(group["lr"]) for group in saved}) == 1
    has_factors = len({group.get("width_mult") for group in saved}) > 1
    if has_one_base and has_one_rate and has_factors:
        return False
    return not migrations.holds_base_rates(saved)


def _add_frozen(saved: list[Group], own: Sequence[Group]) -> None:
    """Give the frozen tensors places in a state that was made without them."""
    unused = 1 + max((i for g in saved for i in g["params"] if isinstance(i, int)), default=0)
    for theirs, ours in zip(saved, own, strict=True):
        missing = len(ours["params"]) - len(theirs["params"])
        if missing == len(frozen_members(ours)):
            theirs["params"] = [*theirs["params"], *range(unused, unused + missing)]
            unused += missing


def _base_settings(theirs: Group, ours: Group) -> Group:
    """Return the stored decay and eps without their factors, and without the rounding of that."""
    factors = ours.get("mup", {}).get("factors", {})
    values = {key: theirs[key] / factors[key] for key in factors if key in theirs}
    return {k: ours[k] if math.isclose(v, ours[k], rel_tol=1e-12) else v for k, v in values.items()}


def on_load(step: GroupStep, optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Rewrite a state before it loads: its schedule is kept, under this optimizer's scaling."""
    own = optimizer.param_groups
    saved = [dict(group) for group in state["param_groups"]]
    if len(own) != len(saved) and all("width_mult" in group for group in saved):
        raise MupkitError(
            f"This state has {len(saved)} groups, and the optimizer {len(own)}. If it is of a "
            "model with forward hooks, pass fold=False to parametrize. Otherwise use the plan and "
            "the groups that it was trained with."
        )
    if len(own) != len(saved):
        return  # torch says so
    state["param_groups"] = saved
    _add_frozen(saved, own)
    is_divided = _is_divided(saved, own)
    is_foreign = False
    for theirs, ours in zip(saved, own, strict=True):
        if "width_mult" not in ours:
            continue
        their_mult = theirs.get("width_mult", 1.0)
        factor = (their_mult if is_divided else 1.0) / (ours["width_mult"] if step.stated else 1.0)
        theirs |= {key: theirs[key] * factor for key in _RATES if theirs.get(key) is not None}
        if isinstance(ours["lr"], Tensor):
            theirs["lr"] = ours["lr"].new_tensor(float(theirs["lr"]))
        if "width_mult" in theirs and math.isclose(their_mult, ours["width_mult"]):
            theirs |= _base_settings(theirs, ours)
        else:
            is_foreign |= their_mult != ours["width_mult"]
            theirs |= {key: ours[key] for key in ("weight_decay", *EPS_KEYS) if key in ours}
        theirs |= {key: ours[key] for key in OWN_KEYS if key in ours}
    if is_foreign:
        message = (
            "This state is of an optimizer with other muP factors, or none. Its learning rates are "
            "taken as the base model's, and this optimizer keeps its own factors, decay and eps."
        )
        warnings.warn(message, MupkitWarning, stacklevel=3)
