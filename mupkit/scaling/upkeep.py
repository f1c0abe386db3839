"""Keep the multipliers on a model whose layers are replaced, resized or wrapped in adapters."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mupkit import compat
from mupkit.errors import MupkitError
from mupkit.scaling import low_rank, patch
from mupkit.scaling.plan import Multiplier, Plan
from mupkit.scaling.skips import Watch, Witness
from mupkit.scaling.stock_trainer import warn_if_in_stock_trainer
from mupkit.scaling.weak import HoldsModel
from mupkit.trace.state import hookable_modules

_UPKEEP = "_mupkit_upkeep"
_SITE = "_mupkit_site"
"""On a module that has its multipliers: its name in the plan."""


@dataclass
class _Upkeep:
    watch: Watch
    attributes: dict[Multiplier, float]
    """What each scaled attribute should be."""


def _sites(plan: Plan) -> dict[str, list[Multiplier]]:
    sites: dict[str, list[Multiplier]] = {}
    for multiplier in plan.in_forward:
        sites.setdefault(multiplier.module, []).append(multiplier)
    return sites


def _equip(module: nn.Module, name: str, multipliers: list[Multiplier], upkeep: _Upkeep) -> None:
    for multiplier in multipliers:
        if multiplier.attribute:
            scaled, value = upkeep.attributes[multiplier], vars(module).get(multiplier.attribute, 0)
            if math.isclose(value, scaled):
                continue
            if not math.isclose(value * multiplier.factor, scaled):
                raise _replaced(multiplier)
        patch.apply_multiplier(module, multiplier)
    witness = Witness(upkeep.watch, name, tuple(multiplier.reason for multiplier in multipliers))
    hooked = any(not multiplier.attribute for multiplier in multipliers)
    if hooked and witness not in compat.forward_hooks(module):
        module.register_forward_hook(witness)
        compat.compile_apart(module)
    vars(module)[_SITE] = name


def _replaced(multiplier: Multiplier) -> MupkitError:
    return MupkitError(
        f"{multiplier.module} was replaced by another kind of layer, which cannot take its "
        f"{multiplier.reason} multiplier. Make that change inside build."
    )


def _has_adapter(wrapper: nn.Module, layer: nn.Module) -> bool:
    inside = {id(parameter): compat.full_shape(parameter) for parameter in layer.parameters()}
    added = [parameter for parameter in wrapper.parameters() if id(parameter) not in inside]
    matrices = [shape for shape in inside.values() if len(shape) > 1]
    return len(matrices) == 1 and bool(low_rank.find_pairs(added, matrices[0]))


def _is_like_planned(module: nn.Module, name: str, plan: Plan) -> bool:
    """A frozen or quantized stand-in is taken for the same layer."""
    trainable = [key for key, p in module.named_parameters(name) if p.requires_grad]
    # The plan knows a tied readout's weight by its embedding's name.
    return all(key in plan.tensors or key == f"{name}.weight" for key in trainable) or any(
        key.endswith("weight") and key in plan.tensors for key in trainable
    )


def _repair(root: nn.Module, name: str, module: nn.Module, multipliers: list[Multiplier]) -> None:
    """`module` has taken the place of one that had these multipliers."""
    upkeep: _Upkeep = vars(root)[_UPKEEP]
    earlier = [other for other in root.modules() if vars(other).get(_SITE) == name]
    wrapped = [other for other in earlier if other in module.modules()]
    if len(wrapped) == 1 and _has_adapter(module, wrapped[0]):
        # Around the adapter too, so that merging it into the weight changes nothing.
        if stuck := [m for m in multipliers if m.site == "parameters"]:
            raise _replaced(stuck[0])
        patch.remove_hooks(wrapped[0])
        del vars(wrapped[0])[_SITE]
        _equip(module, name, multipliers, upkeep)
    elif not earlier and module.state_dict():  # else it has only moved, or was taken out
        if not _is_like_planned(module, name, patch.plan_of(root)):
            raise _replaced(multipliers[0])
        _equip(module, name, multipliers, upkeep)


def _repair_all(root: nn.Module) -> None:
    for name, multipliers in _sites(patch.plan_of(root)).items():
        module = patch.find_module(root, name)
        if module is not None and _SITE not in vars(module):
            _repair(root, name, module, multipliers)


def _before_forward(root: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and _UPKEEP in vars(root):
        vars(root)[_UPKEEP].watch.ran.clear()
        warn_if_in_stock_trainer()


def _after_forward(root: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and _UPKEEP in vars(root):
        vars(root)[_UPKEEP].watch.after_forward(root, patch.plan_of(root), output)


class _Repair(HoldsModel):
    """A forward pre-hook. Compiled code is traced again for a replaced layer, and repairs then."""

    def __call__(self, module: nn.Module, args: Any) -> None:
        self.repair()

    @compat.at_compile_time
    def repair(self) -> None:
        if (root := self.model) is not None and _UPKEEP in vars(root):
            _repair_all(root)


def _install(root: nn.Module, plan: Plan) -> None:
    sites, upkeep = _sites(plan), _Upkeep(Watch.of(plan), {})
    vars(root)[_UPKEEP] = upkeep
    for name, multipliers in sites.items():
        if (module := patch.find_module(root, name)) is not None:
            upkeep.attributes |= {m: vars(module)[m.attribute] for m in multipliers if m.attribute}
            _equip(module, name, multipliers, upkeep)
    compat.compile_apart(root)  # a hooked module may have no table that its forward reads
    root.register_forward_pre_hook(_Repair(root))
    root.register_forward_pre_hook(_before_forward)
    root.register_forward_hook(_after_forward)
    # peft calls the model's `forward` itself, which runs no hook of the model's own.
    for name, child in hookable_modules(root):
        is_list = type(child).forward is nn.Module.forward
        if name and name not in sites and list(child.parameters()) and not is_list:
            child.register_forward_pre_hook(_Repair(root))
            break


def maintain(model: nn.Module) -> None:
    """Put the multipliers back wherever a layer was replaced, now and before every later pass."""
    root, plan = patch.patched_root(model), patch.plan_of(model)
    if _UPKEEP in vars(root):
        _repair_all(root)
    elif plan.in_forward:
        _install(root, plan)


def expect_training(model: nn.Module) -> None:
    """Have the next backward pass show that it came through every multiplier."""
    maintain(model)
    root = patch.patched_root(model)
    if _UPKEEP in vars(root):
        vars(root)[_UPKEEP].watch.expect_backward(root, patch.plan_of(root))


def remove_multipliers(root: nn.Module) -> None:
    """For a model that is `borrowed`, and so gets them back."""
    for _, hooked in hookable_modules(root):
        patch.remove_hooks(hooked)
    for multiplier in patch.plan_of(root).in_forward:
        module = patch.find_module(root, multiplier.module)
        if multiplier.attribute and module is not None and _SITE in vars(module):
            vars(module)[multiplier.attribute] /= multiplier.factor
