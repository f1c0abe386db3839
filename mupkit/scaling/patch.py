"""Put a plan's forward multipliers on a model.

Hooks are small classes that hold plain data, so a patched model can be copied, pickled and
compiled, and its `state_dict` keys stay as they were.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mupkit import compat
from mupkit.errors import MupkitError
from mupkit.scaling import scores
from mupkit.scaling.parts import scale_columns, scale_part
from mupkit.scaling.pickles import former_names
from mupkit.scaling.plan import Multiplier, Plan

_PLAN = "_mupkit_plan"

__getattr__ = former_names(__name__)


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


class _BeginScores(_Hook):
    def __call__(self, module: nn.Module, args: Any) -> None:
        scores.begin(self.multiplier.factor)


class _EndScores(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        scores.end(self.multiplier.module, has_failed=output is None)


def has_hook(module: nn.Module, multiplier: Multiplier) -> bool:
    hooks = compat.forward_hooks(module)
    return any(isinstance(hook, _Hook) and hook.multiplier == multiplier for hook in hooks)


def apply_multiplier(module: nn.Module, multiplier: Multiplier) -> None:
    """A hook that the module has already is not added again."""
    if has_hook(module, multiplier):
        return
    compat.compile_apart(module)
    if multiplier.attribute:
        vars(module)[multiplier.attribute] *= multiplier.factor
    elif multiplier.site == "input":
        module.register_forward_pre_hook(_ScaleInput(multiplier))
    elif multiplier.site == "output":
        module.register_forward_hook(_ScaleOutput(multiplier))
    elif multiplier.site == "scores":
        module.register_forward_pre_hook(_BeginScores(multiplier))
        module.register_forward_hook(_EndScores(multiplier), always_call=True)
    else:
        module.register_forward_pre_hook(_ShadowParameters(multiplier))
        module.register_forward_hook(_RevealParameters(multiplier), always_call=True)


def apply_multipliers(model: nn.Module, multipliers: Sequence[Multiplier]) -> None:
    modules = [find_module(model, multiplier.module) for multiplier in multipliers]
    for module, multiplier in zip(modules, multipliers, strict=True):
        if module is None or not hasattr(module, multiplier.attribute or "forward"):
            raise MupkitError(f"The plan scales {multiplier.module}, which this model lacks.")
    for module, multiplier in zip(modules, multipliers, strict=True):
        assert module is not None
        apply_multiplier(module, multiplier)


def remove_hooks(module: nn.Module, multiplier: Multiplier | None = None) -> None:
    """Remove one multiplier's hooks, or those of all."""

    def stays(hook: Any) -> bool:
        return not (isinstance(hook, _Hook) and multiplier in (None, hook.multiplier))

    compat.replace_forward_hooks(module, stays)


def find_module(root: nn.Module, name: str) -> nn.Module | None:
    """The module that a plan's name means now, inside any wrappers that keep its behaviour."""
    module = root
    for key in name.split(".") if name else ():
        child = getattr(module, key, None)
        if not isinstance(child, nn.Module):
            return None
        module = compat.unwrapped(child)
    return module


def patch(model: nn.Module, plan: Plan) -> None:
    """Apply the forward multipliers and attach the plan. No weight changes."""
    apply_multipliers(model, plan.in_forward)
    vars(model)[_PLAN] = plan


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
