"""Stamp a `state_dict` with the multipliers that its weights need, and refuse another stamp.

The stamp is in the dict's metadata, so its keys stay the plain model's. `torch.save` keeps it.
"""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from mupkit import compat
from mupkit.errors import MupkitError
from mupkit.scaling.fresh_init import forget_init
from mupkit.scaling.patch import plan_of

_KEY = "mupkit_multipliers"
_PLAIN = "none"


def _stamp(root: nn.Module) -> str:
    factors = {f"{m.reason} {m.factor:.6g}" for m in plan_of(root).in_forward}
    return ", ".join(sorted(factors)) or _PLAIN


def _on_save(root: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_KEY] = _stamp(root)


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
