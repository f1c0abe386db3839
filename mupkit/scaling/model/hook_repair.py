"""Keep the hooks of an unfolded plan on layers that are replaced, resized or given adapters."""

import math
import weakref
from typing import Any

from torch import nn

from mupkit.errors import MupkitError
from mupkit.scaling.model import lora, patch
from mupkit.scaling.plan import Multiplier, hooks
from mupkit.trace.state import hookable_modules
from mupkit.util import compat, sharding_compat

_SCALED = "_mupkit_scaled_attributes"
_SITE = "_mupkit_site"
"""On a module whose attribute has had its multiplier, and is the user's to change from then on."""


class HoldsModel:
    """Holds a model weakly, so that deleting it frees its memory at once. A copy holds a copy."""

    def __init__(self, model: Any = None) -> None:
        self._model = None if model is None else weakref.ref(model)

    @property
    def model(self) -> Any:
        return None if self._model is None else self._model()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        HoldsModel.__init__(self, state["model"])


def _scaled_attributes(root: nn.Module) -> dict[Multiplier, float]:
    """Return what each scaled attribute should be, which is what it was when first asked."""
    if _SCALED not in vars(root):
        multipliers = patch.plan_of(root).in_forward
        sites = ((m, hooks.find_module(root, m.module)) for m in multipliers)
        vars(root)[_SCALED] = {
            m: vars(module)[m.attribute]
            for m, module in sites
            if m.attribute and module is not None
        }
    scaled: dict[Multiplier, float] = vars(root)[_SCALED]
    return scaled


def _has_multiplier(root: nn.Module, module: nn.Module, multiplier: Multiplier) -> bool:
    if not multiplier.attribute:
        return hooks.has_hook(module, multiplier)
    value = vars(module).get(multiplier.attribute, 0)
    return _SITE in vars(module) or math.isclose(value, _scaled_attributes(root)[multiplier])


def _has_adapter(wrapper: nn.Module, layer: nn.Module) -> bool:
    inside = {
        id(parameter): sharding_compat.full_shape(parameter) for parameter in layer.parameters()
    }
    added = [parameter for parameter in wrapper.parameters() if id(parameter) not in inside]
    matrices = [shape for shape in inside.values() if len(shape) > 1]
    return len(matrices) == 1 and bool(lora.find_pairs(added, matrices[0]))


def _is_like_planned(root: nn.Module, module: nn.Module, name: str) -> bool:
    """Whether a module is the planned layer. A frozen or quantized stand-in counts as it."""
    planned = patch.plan_of(root).tensors
    trainable = [key for key, p in module.named_parameters(name) if p.requires_grad]
    # The plan knows a tied readout's weight by its embedding's name.
    return all(key in planned or key == f"{name}.weight" for key in trainable) or any(
        key.endswith("weight") and key in planned for key in trainable
    )


def _repair(root: nn.Module, module: nn.Module, multiplier: Multiplier) -> None:
    """Give a module the hook that the one in whose place it stands had."""
    earlier = [other for other in root.modules() if hooks.has_hook(other, multiplier)]
    wrapped = [other for other in earlier if other in module.modules()]
    if len(wrapped) == 1 and _has_adapter(module, wrapped[0]):
        # Around the adapter too, so that merging it into the weight changes nothing.
        fits = multiplier.site != "parameters"
        hooks.remove_hooks(wrapped[0], multiplier)
    elif earlier or not module.state_dict():
        return  # it has only moved, or was taken out
    elif multiplier.attribute:
        value = vars(module).get(multiplier.attribute, 0)
        fits = math.isclose(value * multiplier.factor, _scaled_attributes(root)[multiplier])
    else:
        fits = _is_like_planned(root, module, multiplier.module)
    if not fits:
        raise MupkitError(
            f"{multiplier.module} was replaced by another kind of layer, which cannot take its "
            f"{multiplier.reason} multiplier. Make that change inside build."
        )
    hooks.apply_multiplier(module, multiplier)


def repair(model: nn.Module) -> None:
    """Put the hooks back wherever a layer was replaced."""
    root = patch.patched_root(model)
    for multiplier in patch.plan_of(root).in_forward:
        module = hooks.find_module(root, multiplier.module)
        if module is None:
            continue
        if not _has_multiplier(root, module, multiplier):
            _repair(root, module, multiplier)
        if multiplier.attribute and _has_multiplier(root, module, multiplier):
            vars(module)[_SITE] = multiplier.module


class Repair(HoldsModel):
    """A forward pre-hook. Compiled code is traced again for a replaced layer, and repairs then."""

    def __call__(self, module: nn.Module, args: Any) -> None:
        self.run()

    @compat.at_compile_time
    def run(self) -> None:
        if self.model is not None:
            repair(self.model)


def install(root: nn.Module) -> None:
    repair(root)
    compat.compile_apart(root)  # a hooked module may have no table that its forward reads
    root.register_forward_pre_hook(Repair(root))
    # peft calls the model's `forward` itself, which runs no hook of the model's own.
    hooked = {multiplier.module for multiplier in patch.plan_of(root).in_forward}
    for name, child in hookable_modules(root):
        is_list = type(child).forward is nn.Module.forward
        if name and name not in hooked and list(child.parameters()) and not is_list:
            child.register_forward_pre_hook(Repair(root))
            break


def remove_multipliers(root: nn.Module) -> None:
    """Leave a model plain. It must be `borrowed`, and so get them back."""
    for multiplier in patch.plan_of(root).in_forward:
        module = hooks.find_module(root, multiplier.module)
        if (
            multiplier.attribute
            and module is not None
            and _has_multiplier(root, module, multiplier)
        ):
            vars(module)[multiplier.attribute] /= multiplier.factor
    for _, hooked in hookable_modules(root):
        hooks.remove_hooks(hooked)
        compat.replace_forward_hooks(hooked, lambda hook: not isinstance(hook, Repair))
