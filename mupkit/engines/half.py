"""Half-precision products on a CPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

_HALF = (torch.bfloat16, torch.float16)
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "bmm", "addmm", "baddbmm")}


class _ThroughFloat(TorchDispatchMode):
    """The same sums, which the half kernels also take in float32, rounded once at the end."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        plain = func in _PRODUCTS and not types and len({arg.dtype for arg in args}) == 1
        if plain and args[0].dtype in _HALF:
            return func(*map(Tensor.float, args), **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


def quick_products(optimizer: Optimizer, precision: str) -> AbstractContextManager[Any]:
    """Without bf16 instructions a CPU takes 100 times as long over them, and Muon is all bf16."""
    groups = optimizer.param_groups
    weights = [weight for group in groups for weight in group["params"][:1]]
    muon = any("ns_steps" in group for group in groups)
    half = muon or precision != "fp32" or any(weight.dtype in _HALF for weight in weights)
    return _ThroughFloat() if half and all(weight.is_cpu for weight in weights) else nullcontext()
