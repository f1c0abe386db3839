"""An optimizer's `state_dict`, in a form that is right for any optimizer that loads it.

Its learning rates are the ones that are stepped with, as in `param_groups`, and its `base_lr` is
None to say so. It has no key that version 1 lacked, or a distributed checkpoint would not load.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mupkit.errors import MupkitWarning
from mupkit.scaling.construct import OWN_KEYS, Group
from mupkit.scaling.frozen import FROZEN
from mupkit.scaling.optimizer_probe import EPS_KEYS
from mupkit.scaling.schedulers import Written, has_factors
from mupkit.scaling.stepping import ScaledSteps

_RATES = ("lr", "initial_lr", "min_lr", "max_lr")
_UNSAVED = ("wd_mult", "decay_mult", "step_rule", FROZEN, "trainable")


def on_save(steps: ScaledSteps, optimizer: Optimizer, state: dict[str, Any]) -> None:
    is_divided = steps.scheduler_divides()
    for group in state["param_groups"]:
        if "width_mult" in group:
            for key in _UNSAVED:
                group.pop(key, None)
            group["base_lr"] = None
            if not is_divided:
                rates = [key for key in _RATES if group.get(key) is not None]
                group |= {key: group[key] / group["width_mult"] for key in rates}


def _is_divided(saved: Sequence[Group], own: Sequence[Group]) -> bool:
    """The values have the last word, since a user may have written over them."""
    lrs = [
        Written(float(theirs["lr"]), 1 / theirs.get("width_mult", 1.0), ours.get("base_lr") or 0.0)
        for theirs, ours in zip(saved, own, strict=True)
    ]
    shown = has_factors(lrs)
    return not any(group.get("base_lr") for group in saved) if shown is None else shown


def _with_frozen(saved: list[Group], own: Sequence[Group]) -> None:
    """A state made without the frozen tensors has nothing to say of them."""
    unused = 1 + max((i for g in saved for i in g["params"] if isinstance(i, int)), default=0)
    for theirs, ours in zip(saved, own, strict=True):
        if len(theirs["params"]) == ours.get("trainable"):
            theirs["params"] = [*theirs["params"], *range(unused, unused + len(ours[FROZEN]))]
            unused += len(ours[FROZEN])


def on_load(steps: ScaledSteps, optimizer: Optimizer, state: dict[str, Any]) -> None:
    """The schedule comes from the state, and the scaling stays this optimizer's."""
    own, saved = optimizer.param_groups, [dict(group) for group in state["param_groups"]]
    if len(own) != len(saved):
        return  # torch says so
    state["param_groups"] = saved
    _with_frozen(saved, own)
    is_divided, is_foreign = _is_divided(saved, own), False
    for theirs, ours in zip(saved, own, strict=True):
        if "width_mult" not in ours:
            continue
        their_mult = theirs.get("width_mult", 1.0)
        factor = (their_mult if is_divided else 1.0) / (ours["width_mult"] if steps.stated else 1.0)
        theirs |= {key: theirs[key] * factor for key in _RATES if theirs.get(key) is not None}
        if isinstance(ours["lr"], Tensor):
            theirs["lr"] = ours["lr"].new_tensor(float(theirs["lr"]))
        if "width_mult" not in theirs or not math.isclose(their_mult, ours["width_mult"]):
            is_foreign |= their_mult != ours["width_mult"]
            theirs |= {key: ours[key] for key in ("weight_decay", *EPS_KEYS) if key in ours}
        theirs |= {key: ours[key] for key in (*OWN_KEYS, *_UNSAVED) if key in ours}
    if is_foreign:
        message = (
            "This state is of an optimizer with other muP factors, or none. Its learning rates are "
            "taken as the base model's, and this optimizer keeps its own factors, decay and eps."
        )
        warnings.warn(message, MupkitWarning, stacklevel=3)
