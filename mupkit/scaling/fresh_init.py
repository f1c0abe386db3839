"""Rescale a patched model's init, and notice if it is overwritten before training begins."""

import math
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit import compat, names
from mupkit.errors import MupkitError, MupkitWarning, is_diagnosing
from mupkit.scaling import init, patch
from mupkit.scaling.live import Live, read_live

_RESCALED = "_mupkit_rescaled_stds"
_UNTRAINED = "_mupkit_untrained"
"""Until a checkpoint or a step changes the weights: the next moment at which they are examined."""


def rescale(model: nn.Module) -> None:
    live, attributes = read_live(model), vars(patch.patched_root(model))
    live.require_rules()
    if any(parameter.is_meta for parameter in live.parameters.values()):
        raise MupkitError("The model is still on the meta device. Initialize its weights first.")
    sizes = attributes.get(_RESCALED, {})
    attributes[_RESCALED] = init.rescale(live.parameters, patch.plan_of(model), sizes)
    attributes[_UNTRAINED] = "optimizer"
    patch.set_init_pending(model, False)


def forget_init(root: nn.Module) -> None:
    vars(root).pop(_UNTRAINED, None)


def _planned_sizes(model: nn.Module) -> dict[str, float]:
    """The size that each tensor was given, unless a checkpoint or a step has changed them since."""
    attributes = vars(patch.patched_root(model))
    sizes: dict[str, float] = attributes[_RESCALED] if _UNTRAINED in attributes else {}
    return sizes


def _changed(
    live: Live, sizes: dict[str, float], read: Callable[[str], Tensor] | None = None
) -> dict[str, bool]:
    """The tensors that lost their planned size, each with whether it has the model's own init.

    `read` returns a whole tensor. Without it, sharded ones are passed over.
    """
    changed = {}
    for name, size in sizes.items():
        if name not in live.parameters or (not read and compat.is_sharded(live.parameters[name])):
            continue
        tensor, parameter = live.plan.tensors[name], read(name) if read else live.parameters[name]
        if parameter.shape != tensor.shape:
            continue
        # Five standard errors of the ratio of two stds. A tensor set to zero was meant to be.
        noise = max(0.1, 5 / math.sqrt(parameter.numel())) if tensor.std else 0.02
        if parameter.is_meta or not (now := init.size_of(parameter, tensor)):
            continue
        if not size or abs(math.log(now / size)) > noise:
            factor = tensor.absorbed * (
                live.plan.init_scale * tensor.init_factor if tensor.std else 1
            )
            changed[name] = not size or abs(math.log(now * factor / size)) < noise
    return changed


def departures(model: nn.Module, live: Live, read: Callable[[str], Tensor]) -> list[str]:
    """The tensors whose init is not the plan's. `read` returns a whole tensor."""
    if sizes := _planned_sizes(model):
        return list(_changed(live, sizes, read))
    # Loaded weights may have any size, but do not all have that of the model's own init by chance.
    plan, zeroed = live.plan, {part.parameter for part in live.plan.zeroed}
    sizes = {
        name: tensor.std * plan.init_scale * tensor.absorbed
        for name, tensor in plan.tensors.items()
        if tensor.std and name not in zeroed
    }
    changed = _changed(live, sizes, read)
    rescaled = [name for name in changed if plan.tensors[name].init_factor != 1]
    return rescaled if all(changed.values()) else []


def _require_planned_init(root: nn.Module) -> None:
    if is_diagnosing() or not (changed := _changed(read_live(root), _planned_sizes(root))):
        return
    where = names.summarize(changed)
    if all(changed.values()):
        raise MupkitError(
            f"{where} was initialized again after the patch, and has lost muP's scale. Call "
            "mupkit.rescale_init(model) after that init, or move the init into build."
        )
    # Weights that were copied in from a checkpoint look the same.
    message = (
        f"{where} no longer has the std that muP gave it. If that is an init, move it into build. "
        "If it is a checkpoint, load it with load_state_dict."
    )
    warnings.warn(message, MupkitWarning, stacklevel=5)


def examine_for_optimizer(model: nn.Module) -> None:
    root = patch.patched_root(model)
    if patch.init_is_pending(model):
        message = "This model was built on meta: load a checkpoint, or call mupkit.rescale_init."
        warnings.warn(message, MupkitWarning, stacklevel=4)
    elif vars(root).get(_UNTRAINED) == "optimizer":
        _require_planned_init(root)
        vars(root)[_UNTRAINED] = "step"


def _examine_for_step(reference: "weakref.ref[nn.Module]", *_: Any) -> None:
    root = reference()
    if root is not None and _UNTRAINED in vars(root):
        _require_planned_init(root)
        forget_init(root)


def examine_at_first_step(model: nn.Module, optimizer: Optimizer) -> None:
    """Some trainers initialize the model after they have built its optimizer."""
    reference = weakref.ref(patch.patched_root(model))
    optimizer.register_step_pre_hook(partial(_examine_for_step, reference))
