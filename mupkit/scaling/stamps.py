"""Stamp a `state_dict` with the multipliers that its weights need, and refuse another stamp.

The stamp is in the dict's metadata, so its keys stay the plain model's. `torch.save` keeps it.
"""

import math
import warnings
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from mupkit import compat, names
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling.folding import folds_of
from mupkit.scaling.fresh_init import forget_init
from mupkit.scaling.init import std_of
from mupkit.scaling.patch import plan_of

_KEY = "mupkit_multipliers"
_PLAIN = "none"
# Weight decay and training change a weight's size by less than this, as a rule.
_TELLING = math.log(1.6)


def _stamp(root: nn.Module) -> str:
    factors = {f"{m.reason} {m.factor:.6g}" for m in plan_of(root).in_forward}
    return ", ".join(sorted(factors)) or _PLAIN


def _on_save(root: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_KEY] = _stamp(root)


def _scaled_as_in_an_export(root: nn.Module, state: Any, prefix: str) -> list[str]:
    """The tensors that would absorb a multiplier, if each differs from the model's own by it."""
    parameters, scaled = dict(root.named_parameters()), []
    for name, folds in folds_of(plan_of(root).in_forward).items():
        log_factor = sum(math.log(abs(factor)) for part, factor in folds if not part.columns)
        pair = parameters.get(name), state.get(prefix + name)
        whole = [
            t for t in pair if isinstance(t, Tensor) and not (t.is_meta or compat.is_sharded(t))
        ]
        if len(whole) < 2 or abs(log_factor) < _TELLING:
            continue
        own, loaded = (std_of(t.detach() + folds[0][0].offset, centered=False) for t in whole)
        if own and loaded:
            change = math.log(loaded / own)
            nearer_the_factor = abs(change - log_factor) < abs(log_factor) / 2
            if not (nearer_the_factor and abs(change) > _TELLING):
                return []
            scaled.append(name)
    return scaled


def _on_load(root: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    ours = _stamp(root)
    theirs = metadata.get(_KEY, ours)
    if theirs != ours:
        way_out = "Load them into the plain model, or one made with fold=True."
        if theirs != _PLAIN:
            way_out = "Load them under their own plan, with apply_plan, or export them first."
        raise MupkitError(
            f"These weights are for other forward multipliers ({theirs}) than this model has "
            f"({ours}), and would give other logits. {way_out}"
        )
    if _KEY not in metadata and (scaled := _scaled_as_in_an_export(root, state, prefix)):
        message = (
            f"These weights look like an export: the size of {names.summarize(scaled)} has its "
            "multiplier in it, and this model would apply that again. Load an export into the "
            "plain model, or one made with fold=True."
        )
        warnings.warn(message, MupkitWarning, stacklevel=2)
    forget_init(root)


def guard_state_dict(root: nn.Module) -> None:
    root.register_state_dict_post_hook(_on_save)
    root.register_load_state_dict_pre_hook(_on_load)


def as_plain(weights: dict[str, Tensor], like: dict[str, Any]) -> dict[str, Tensor]:
    """The weights, with the metadata of a model's own `state_dict` and a plain model's stamp."""
    stamped = OrderedDict(weights)
    metadata = compat.state_metadata(stamped)
    metadata |= {compat.unwrap(name): entry for name, entry in compat.state_metadata(like).items()}
    metadata.setdefault("", {})[_KEY] = _PLAIN
    return stamped
