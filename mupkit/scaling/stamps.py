"""Stamp a `state_dict` with the multipliers that its weights need, and refuse another stamp.

The stamp is in the dict's metadata, so its keys stay the plain model's. `torch.save` keeps it.
"""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from mupkit import compat
from mupkit.errors import MupkitError, is_diagnosing
from mupkit.scaling import forms, fresh_init, guarding
from mupkit.scaling.optim.samples import local_part, sample
from mupkit.scaling.patch import plan_of

_KEY = "mupkit_multipliers"
_PLAIN = "none"
UNGUARDED = "_mupkit_unguarded"


def _stamp(root: nn.Module) -> str:
    factors = {f"{m.reason} {m.factor:.6g}" for m in plan_of(root).in_forward}
    return ", ".join(sorted(factors)) or _PLAIN


def _on_save(root: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_KEY] = _stamp(root)


def _was_filled_in_place(root: nn.Module, weights: dict[str, Tensor]) -> bool:
    """A distributed checkpoint is read into the model's own `state_dict`, stamp and all."""
    own = {local_part(p).data_ptr() for p in root.parameters()} - {0}
    return any(local_part(weight).data_ptr() in own for weight in weights.values())


def _on_load(root: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    plan, ours = plan_of(root), _stamp(root)
    theirs = metadata.get(_KEY, ours)
    if theirs != ours:
        way_out = forms.TO_FOLDED if theirs == _PLAIN else forms.TO_HOOKS
        if _PLAIN not in (ours, theirs):
            way_out = "Load them under their own plan, with apply_plan, or export them first."
        raise MupkitError(
            f"These weights are for other forward multipliers ({theirs}) than this model has "
            f"({ours}), and would give other logits. {way_out}"
        )
    given = {compat.unwrap(key.removeprefix(prefix)): state[key] for key in state}
    weights = {n: given[n] for n in plan.tensors if isinstance(given.get(n), Tensor)}
    is_wanted = not (is_diagnosing() or UNGUARDED in vars(root))
    if is_wanted and (_KEY not in metadata or _was_filled_in_place(root, weights)):
        samples = {name: sample(weight) for name, weight in weights.items()}
        forms.require_own_form(plan, {n: s for n, s in samples.items() if s is not None})
    fresh_init.mark_trained(root)
    if guard := guarding.guard_of(root):
        guard.note_load()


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
