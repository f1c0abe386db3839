"""Half-precision matmuls on a CPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.util.compat import OperatorMode

_HALF = (torch.bfloat16, torch.float16)
_MATMULS = {getattr(torch.ops.aten, name).default for name in ("mm", "bmm", "addmm", "baddbmm")}


class _Upcast(OperatorMode):
    """The same sums, which the half kernels also take in float32, rounded once at the end."""

    used = False

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        plain = operator in _MATMULS and all(type(arg) in (Tensor, nn.Parameter) for arg in args)
        if plain and len({arg.dtype for arg in args}) == 1 and args[0].dtype in _HALF:
            self.used = True
            return operator(*map(Tensor.float, args), **kwargs).to(args[0].dtype)
        return operator(*args, **kwargs)


def fp32_matmul_on_cpu(optimizer: Optimizer, precision: str) -> AbstractContextManager[Any]:
    """Take half-precision matmuls through float32. Yields None where none is to be expected.

    A CPU without bf16 instructions takes 100 times as long over them, and Newton-Schulz steps run
    in bf16 whatever the weights' precision.
    """
    groups = optimizer.param_groups
    weights = [weight for group in groups for weight in group["params"][:1]]
    orthogonalizes = any("ns_steps" in group for group in groups)
    half = orthogonalizes or precision != "fp32" or any(w.dtype in _HALF for w in weights)
    return _Upcast() if half and all(weight.is_cpu for weight in weights) else nullcontext()
