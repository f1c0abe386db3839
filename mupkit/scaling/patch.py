"""Put a plan's forward multipliers on a model.

Hooks are small classes that hold plain data, so a patched model can be copied, pickled and
compiled, and its `state_dict` keys stay as they were.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mupkit import compat, names
from mupkit.errors import MupkitError
from mupkit.scaling.parts import scale_columns, scale_part
from mupkit.scaling.plan import Multiplier, Plan

_PLAN = "_mupkit_plan"
_PENDING = "_mupkit_init_pending"


@dataclass(frozen=True)
class _Hook:
    multiplier: Multiplier


class _ScaleInput(_Hook):
    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args:
            raise MupkitError(f"{self.multiplier.module} must be called with a positional input.")
        return (args[0] * self.multiplier.factor, *args[1:])


class _ScaleOutput(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        factor, columns = self.multiplier.factor, self.multiplier.columns
        if isinstance(output, Tensor):
            return scale_columns(output, factor, columns)
        # Megatron's layers return their bias for the caller to add, and it must scale too.
        first, *rest = output
        rest = [
            scale_columns(item, factor, columns)
            if isinstance(item, Tensor) and item.shape == first.shape[-1:]
            else item
            for item in rest
        ]
        return (scale_columns(first, factor, columns), *rest)


class _ShadowParameters(_Hook):
    """An instance attribute is found before a registered parameter of the same name."""

    def __call__(self, module: nn.Module, args: Any) -> None:
        for part in self.multiplier.folds:
            key = part.parameter.rpartition(".")[2]
            module.__dict__[key] = scale_part(getattr(module, key), part, self.multiplier.factor)


class _RevealParameters(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        for part in self.multiplier.folds:
            module.__dict__.pop(part.parameter.rpartition(".")[2], None)


def hook_modules(model: nn.Module, plan: Plan) -> None:
    """Hook each module that lacks its hook. Tensor parallelism replaces modules, and loses them."""
    modules = {compat.unwrap(name): module for name, module in model.named_modules()}
    for multiplier in plan.multipliers:
        module = modules[multiplier.module]
        present = compat.forward_hooks(module)
        if any(isinstance(hook, _Hook) and hook.multiplier == multiplier for hook in present):
            continue
        if multiplier.site == "input":
            module.register_forward_pre_hook(_ScaleInput(multiplier))
        elif multiplier.site == "output":
            module.register_forward_hook(_ScaleOutput(multiplier))
        elif multiplier.site == "parameters":
            module.register_forward_pre_hook(_ShadowParameters(multiplier))
            module.register_forward_hook(_RevealParameters(multiplier), always_call=True)


def patch(model: nn.Module, plan: Plan) -> None:
    """Apply the forward multipliers and attach the plan. No weight changes."""
    modules = dict(model.named_modules())
    for multiplier in plan.multipliers:
        module = modules.get(multiplier.module)
        if module is None or not hasattr(module, multiplier.attribute or "forward"):
            raise MupkitError(f"The plan scales {multiplier.module}, which this model lacks.")
    hook_modules(model, plan)
    for multiplier in plan.multipliers:
        if multiplier.attribute:
            vars(modules[multiplier.module])[multiplier.attribute] *= multiplier.factor
    vars(model)[_PLAN] = plan


def _mark_initialized(model: nn.Module, *_: Any) -> None:
    vars(model).pop(_PENDING, None)


def set_init_pending(model: nn.Module, pending: bool) -> None:
    """A meta-device build still needs `rescale_init`, unless a checkpoint is loaded instead."""
    _mark_initialized(root := patched_root(model))
    if pending:
        vars(root)[_PENDING] = True
        root.register_load_state_dict_post_hook(_mark_initialized)


def init_is_pending(model: nn.Module) -> bool:
    return _PENDING in vars(patched_root(model)) and not any(p.is_meta for p in model.parameters())


def is_patched(model: nn.Module) -> bool:
    return any(_PLAN in vars(module) for module in model.modules())


def patched_root(model: nn.Module) -> nn.Module:
    """The patched model itself, inside wrappers such as DDP, DeepSpeed and `torch.compile`."""
    for module in model.modules():
        if _PLAN in vars(module):
            return module
    raise MupkitError("This model has no muP plan. Build it with mupkit.parametrize.")


def plan_of(model: nn.Module) -> Plan:
    """Look up the plan that a model was patched with.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped or sharded.

    Returns:
        The plan.

    Raises:
        MupkitError: If the model has none.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> mupkit.plan_of(mupkit.parametrize(build, 128, 32)).tensors["1.weight"].role
        'hidden'
    """
    plan: Plan = vars(patched_root(model))[_PLAN]
    return plan


def planned_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The model's parameters under the plan's names. One that the plan lacks is an error."""
    root, plan = patched_root(model), plan_of(model)
    parameters = {compat.unwrap(name): p for name, p in root.named_parameters()}
    known = {id(p) for name, p in parameters.items() if name in plan.tensors}
    strays = [n for n, p in model.named_parameters() if id(p) not in known and p.requires_grad]
    if strays:
        raise MupkitError(
            f"{names.summarize(strays)} came after the model was parametrized, or lost a tie, and "
            "has no rule. Make that change inside build, or tie the weights again."
        )
    return parameters
