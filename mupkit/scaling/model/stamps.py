"""Stamp a `state_dict` with the multipliers that its weights need, and refuse those of others.

The stamp is in the dict's metadata, so its keys stay the plain model's. `torch.save` keeps it.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mupkit.errors import MupkitError, is_diagnosing
from mupkit.scaling.model import forms, fresh_init, guarding
from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.runtime.samples import local_part, samples_of
from mupkit.scaling.runtime.updates import log
from mupkit.util import compat

_KEY = "mupkit_multipliers"
_PLAIN = "none"
UNGUARDED = "_mupkit_unguarded"


def _stamp(root: nn.Module) -> str:
    factors = {f"{m.reason} {m.factor:.6g}" for m in plan_of(root).in_forward}
    return ", ".join(sorted(factors)) or _PLAIN


def _on_save(root: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_KEY] = _stamp(root)


def _planned(root: nn.Module, tensors: Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
    named = ((compat.unwrap(name), value) for name, value in tensors)
    return {n: value for n, value in named if n in plan_of(root).tensors and torch.is_tensor(value)}


def _require_own_sizes(
    root: nn.Module, weights: dict[str, Tensor], *, is_stamped: bool
) -> list[str]:
    own = _planned(root, root.named_parameters())
    addresses = {local_part(parameter).data_ptr() for parameter in own.values()} - {0}
    # A distributed checkpoint is read into the model's own `state_dict`, stamp and all.
    if any(local_part(weight).data_ptr() in addresses for weight in weights.values()):
        return forms.require_own_form(plan_of(root), samples_of(weights), {})
    if is_stamped:
        return []
    trained = samples_of(own) if fresh_init.is_trained(root) else {}
    return forms.require_own_form(plan_of(root), samples_of(weights), trained)


def _on_load(root: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    ours = _stamp(root)
    theirs = metadata.get(_KEY, ours)
    if theirs != ours:
        way_out = forms.TO_FOLDED if theirs == _PLAIN else forms.TO_HOOKS
        if _PLAIN not in (ours, theirs):
            way_out = "Load them under their own plan, with apply_plan, or export them first."
        raise MupkitError(
            f"These weights are for other forward multipliers ({theirs}) than this model has "
            f"({ours}), and would give other logits. {way_out}"
        )
    if plan_of(root).multipliers and not (is_diagnosing() or UNGUARDED in vars(root)):
        given = ((key.removeprefix(prefix), value) for key, value in state.items())
        # Now, and not with the guard's line, since a model that is only evaluated gets none.
        for gap in _require_own_sizes(root, _planned(root, given), is_stamped=_KEY in metadata):
            log.warning("mupkit could not verify %s.", gap)
    fresh_init.mark_trained(root)
    if guard := guarding.guard_of(root):
        guard.note_load()


def guard_state_dict(root: nn.Module) -> None:
    root.register_state_dict_post_hook(_on_save)
    root.register_load_state_dict_pre_hook(_on_load)


def as_plain(weights: dict[str, Tensor], like: dict[str, Any]) -> dict[str, Tensor]:
    """Return the weights with the metadata of `like`, and a plain model's stamp."""
    stamped = OrderedDict(weights)
    metadata = compat.state_metadata(stamped)
    metadata |= {compat.unwrap(name): entry for name, entry in compat.state_metadata(like).items()}
    metadata.setdefault("", {})[_KEY] = _PLAIN
    return stamped
