"""Match a plan to its model as that is now: perhaps resized, wrapped, or given adapters."""

import math
from collections import defaultdict
from typing import NamedTuple

from torch import distributed as dist
from torch import nn

from mupkit.errors import MupkitError
from mupkit.scaling.model import lora
from mupkit.scaling.model.patch import patched_root, plan_of
from mupkit.scaling.plan import Multiplier, Part, Plan, TensorPlan
from mupkit.scaling.plan.folding import folds_of
from mupkit.util import compat, names, sharding_compat

Parameters = dict[str, nn.Parameter]


class Matched(NamedTuple):
    plan: Plan
    """With entries for adapters, and for copies of a planned tensor."""
    parameters: Parameters
    """Under that plan's names."""
    strays: dict[str, tuple[int, ...]]
    """The shapes of the trainable parameters that have no rule."""

    def require_rules(self, *, only_wide: bool = False) -> None:
        """Raise if a trainable tensor has no rule. `only_wide` spares those that lack the width."""
        if any("_flat_param" in name for name in self.strays):
            raise MupkitError(
                "FSDP has joined tensors that need different learning rates. Give it "
                "use_orig_params=True."
            )
        widths = {t.shape[axis] for t in self.plan.tensors.values() for axis in t.width_axes}
        strays = [n for n, shape in self.strays.items() if widths & {*shape} or not only_wide]
        if strays:
            raise MupkitError(
                f"{names.summarize(strays)} came after the model was parametrized, or lost a "
                "tie, and has no rule. Make that change inside build, or tie the weights again."
            )


def _keeps_width(parameter: nn.Parameter, tensor: TensorPlan) -> bool:
    shape = sharding_compat.full_shape(parameter)
    return len(shape) == len(tensor.shape) and all(
        shape[axis] == tensor.shape[axis] for axis in tensor.width_axes
    )


def _require_width(name: str, parameter: nn.Parameter, tensor: TensorPlan) -> None:
    """Raise if a tensor's width is not the planned one. A vocabulary may be resized."""
    shape = sharding_compat.full_shape(parameter)
    split = dist.is_initialized() and dist.get_world_size() > 1  # as by tensor parallelism
    is_part = sharding_compat.is_flattened(parameter) or (
        split and math.prod(shape) < math.prod(tensor.shape)
    )
    if not (_keeps_width(parameter, tensor) or is_part):
        raise MupkitError(
            f"{name} was planned with shape {tensor.shape} and has {shape}, so its factors no "
            "longer hold. Make that change inside build."
        )


def _refuse_new_ties(root: nn.Module, plan: Plan) -> None:
    first_names: dict[int, str] = {}
    for place, parameter in root.named_parameters(remove_duplicate=False):
        if (name := compat.unwrap(place)) in plan.tensors:
            first = first_names.setdefault(id(parameter), name)
            if first != name and (plan.multipliers or not plan.is_at_base):
                raise MupkitError(
                    f"{name} was tied to {first} after the model was parametrized, and the two "
                    "have different rules. Tie them inside build."
                )


def _in_wrapper(name: str, tensor: TensorPlan, unplanned: Parameters) -> list[str]:
    """Return a tensor's name inside its layer's wrapper, and those of the wrapper's copies."""
    owner, _, key = name.rpartition(".")
    inside = {
        other: sharding_compat.full_shape(parameter)
        for other, parameter in unplanned.items()
        if other.startswith(f"{owner}.") and other.endswith(f".{key}")
        if _keeps_width(parameter, tensor)
    }
    shape = tensor.shape if tensor.shape in inside.values() else next(iter(inside.values()), None)
    return [other for other in inside if inside[other] == shape]


def _added_to_layers(
    root: nn.Module, planned: Parameters, unplanned: Parameters
) -> dict[tuple[str, str], list[nn.Parameter]]:
    """Unplanned tensors, by the smallest module around them and its one planned matrix."""
    matrices = {
        id(p): name for name, p in planned.items() if len(sharding_compat.full_shape(p)) > 1
    }
    modules = {compat.unwrap(name): module for name, module in root.named_modules()}
    added = defaultdict(list)
    for place, parameter in unplanned.items():
        held: list[str] = []
        while place and not held:
            place = names.owner(place)
            held = [matrices[id(p)] for p in modules[place].parameters() if id(p) in matrices]
        if len(held) == 1:
            added[place, held[0]].append(parameter)
    return added


def _with_heirs(
    multiplier: Multiplier, heirs: dict[str, list[str]], parameters: Parameters
) -> Multiplier:
    """Return a multiplier that also folds into its tensors' copies, and their adapters' B."""
    parts: list[Part] = []
    for part in multiplier.folds:
        for heir in heirs.get(part.parameter, ()):
            shape = sharding_compat.full_shape(parameters[heir])
            axis = part.axis
            if part.columns and shape != sharding_compat.full_shape(parameters[part.parameter]):
                axis = shape.index(part.columns.size)
            parts.append(part.model_copy(update={"parameter": heir, "axis": axis}))
    return multiplier.model_copy(update={"folds": (*multiplier.folds, *parts)})


def match_plan(model: nn.Module) -> Matched:
    root = patched_root(model)
    plan = plan_of(model)
    _refuse_new_ties(root, plan)
    current = {compat.unwrap(name): p for name, p in root.named_parameters()}
    parameters = {name: p for name, p in current.items() if name in plan.tensors}
    unplanned = {name: p for name, p in current.items() if name not in plan.tensors}
    for name, parameter in parameters.items():
        _require_width(name, parameter, plan.tensors[name])

    tensors = dict(plan.tensors)
    heirs = defaultdict(list)
    for name, tensor in plan.tensors.items():
        if name not in parameters and (places := _in_wrapper(name, tensor, unplanned)):
            parameters[name] = unplanned.pop(places[0])
            heirs[name] = places[1:]
            for copy in places[1:]:
                parameters[copy] = unplanned.pop(copy)
                tensors[copy] = tensor

    name_of = {id(p): name for name, p in unplanned.items()}
    folds = folds_of(plan.in_weights)
    for (_, base), added in _added_to_layers(root, parameters, unplanned).items():
        shape = sharding_compat.full_shape(parameters[base])
        absorbed = math.prod(factor for _, factor in folds.get(base, ()))
        for a, b in lora.find_pairs(added, shape):
            first = name_of[id(a)]
            second = name_of[id(b)]
            tensors[first], output_side = lora.plan_pair(a, b, tensors[base], shape)
            tensors[second] = output_side.model_copy(update={"absorbed": absorbed})
            parameters |= {first: unplanned[first], second: unplanned[second]}
            heirs[base].append(second)

    if tensors.keys() != plan.tensors.keys():
        multipliers = tuple(_with_heirs(m, heirs, parameters) for m in plan.multipliers)
        plan = Plan.model_validate(dict(plan) | {"tensors": tensors, "multipliers": multipliers})
    known = {id(parameter) for parameter in parameters.values()}
    trainable = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    strays = {name: sharding_compat.full_shape(p) for name, p in trainable if id(p) not in known}
    return Matched(plan, parameters, strays)
