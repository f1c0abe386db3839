"""Stand-ins for CUDA, so that Megatron Core trains on a CPU. Importing this installs them."""

import contextlib
import sys

import torch
from megatron.core import utils
from megatron.core.optimizer import clip_grads, optimizer
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import utils as transformer_utils

_real_type = torch.Tensor.type


class TorchOnCpu:
    """The torch module, except that `device="cuda"` means the CPU."""

    def __getattr__(self, name):
        real = getattr(torch, name)
        if name not in ("tensor", "zeros", "ones"):
            return real
        return lambda *args, **kwargs: real(*args, **{**kwargs, "device": "cpu"})


def tensor_type(tensor, *args, **kwargs):
    """Name a CUDA type to Megatron's optimizers, which refuse any other."""
    result = _real_type(tensor, *args, **kwargs)
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if isinstance(result, str) and caller.startswith("megatron.core.optimizer"):
        return result.replace("torch.", "torch.cuda.")
    return result


for module in (clip_grads, optimizer, schedules, transformer_utils, utils):
    module.torch = TorchOnCpu()
torch.Tensor.type = tensor_type
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda device=None: None
# There is no GPU generator to fork. Initialize on the CPU, and use no dropout.
CudaRNGStatesTracker.fork = lambda self, name=None: contextlib.nullcontext()
