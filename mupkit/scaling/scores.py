"""Scale attention's scores where no module's output can: after a norm that has no gain."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mupkit.compat import base_of, innermost_function_mode
from mupkit.errors import MupkitError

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
    return is_batched and not isinstance(base_of(value), nn.Parameter)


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
                self.is_done, kwargs = True, kwargs | {"query": kwargs["query"] * self.factor}
            elif len(args) > at and all(map(_is_activation, args[at : at + 2])):
                self.is_done, args = True, (*args[:at], args[at] * self.factor, *args[at + 1 :])
        # torch.compile cannot follow the method, which is written in Python, from inside a mode.
        return (torch.unflatten if func is Tensor.unflatten else func)(*args, **kwargs)


def begin(factor: float) -> None:
    _FirstProduct(factor).__enter__()


def end(module: str, *, has_failed: bool) -> None:
    mode = innermost_function_mode()
    if isinstance(mode, _FirstProduct):
        mode.__exit__(None, None, None)
        if not (mode.is_done or has_failed):
            raise MupkitError(
                f"{module} ran its attention in another way than when it was planned, and so "
                "skipped its multiplier. Scale the scores in the model, and pass keep_attention."
            )
