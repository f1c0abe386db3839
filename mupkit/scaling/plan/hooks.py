"""Multipliers that stay in the forward pass, as hooks.

Hooks are small classes that hold plain data, so a patched model can be copied, pickled and
compiled, and its `state_dict` keys stay as they were.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mupkit.errors import MupkitError
from mupkit.scaling.plan.columns import scale_columns, scale_part
from mupkit.scaling.plan.entries import Multiplier
from mupkit.util import compat

# By function, the position of its first factor.
_PRODUCTS = {
    F.scaled_dot_product_attention: 0,
    torch.matmul: 0,
    Tensor.matmul: 0,
    Tensor.__matmul__: 0,
    torch.bmm: 0,
    Tensor.bmm: 0,
    torch.baddbmm: 1,
    Tensor.baddbmm: 1,
    torch.einsum: 1,
}


def _is_activation(value: Any) -> bool:
    is_batched = isinstance(value, Tensor) and value.ndim > 2
    return is_batched and not isinstance(compat.base_of(value), nn.Parameter)


class _FirstProduct(TorchFunctionMode):
    """Multiplies the first product of two activations, which is that of queries and keys."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor, self.is_done = factor, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_done and func in _PRODUCTS:
            at = _PRODUCTS[func]
            if "query" in kwargs:
                self.is_done = True
                kwargs = kwargs | {"query": kwargs["query"] * self.factor}
            elif len(args) > at and all(map(_is_activation, args[at : at + 2])):
                self.is_done = True
                args = (*args[:at], args[at] * self.factor, *args[at + 1 :])
        # torch.compile cannot follow the method, which is written in Python, from inside a mode.
        return (torch.unflatten if func is Tensor.unflatten else func)(*args, **kwargs)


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
    """Scales attention's scores where no module's output can: after a norm that has no gain."""

    def __call__(self, module: nn.Module, args: Any) -> None:
        _FirstProduct(self.multiplier.factor).__enter__()


class _EndScores(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        mode = compat.innermost_function_mode()
        if not isinstance(mode, _FirstProduct):
            return
        mode.__exit__(None, None, None)
        has_failed = output is None
        if not (mode.is_done or has_failed):
            raise MupkitError(
                f"{self.multiplier.module} ran its attention in another way than when it was "
                "planned, and so skipped its multiplier. Scale the scores in the model, and pass "
                "keep_attention."
            )


def has_hook(module: nn.Module, multiplier: Multiplier) -> bool:
    hooks = compat.forward_hooks(module)
    return any(isinstance(hook, _Hook) and hook.multiplier == multiplier for hook in hooks)


def apply_multiplier(module: nn.Module, multiplier: Multiplier) -> None:
    """Put a multiplier on a module, unless it has that hook already."""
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
    """Return the module that a plan's name means now, inside any transparent wrappers."""
    module = root
    for key in filter(None, name.split(".")):
        child = getattr(module, key, None)
        if not isinstance(child, nn.Module):
            return None
        module = compat.unwrapped(child)
    return module
