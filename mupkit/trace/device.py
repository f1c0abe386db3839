"""Where, and in what precision, a model runs while it is planned and probed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")

_DEVICE: ContextVar[torch.device | None] = ContextVar("mupkit_device", default=None)
_HALF: ContextVar[torch.dtype | None] = ContextVar("mupkit_half", default=None)
_SHARDED: ContextVar[bool] = ContextVar("mupkit_sharded", default=False)


@contextmanager
def running_on(
    device: torch.device | None, half: torch.dtype | None, *, sharded: bool
) -> Iterator[None]:
    """Make the block's plans on `device`, and run its traces under autocast to `half`.

    `sharded` says that the model is to be sharded, and may not fit that device whole.
    """
    with ExitStack() as stack:
        stack.callback(_SHARDED.reset, _SHARDED.set(sharded))
        stack.callback(_DEVICE.reset, _DEVICE.set(device))
        stack.callback(_HALF.reset, _HALF.set(half))
        if device and device.type == "cuda":
            torch.cuda.init()  # only then can its random stream be seeded and put back
            stack.enter_context(torch.cuda.device(device))
        yield


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), CPU)


def planning_device(model: nn.Module) -> torch.device:
    """Return the model's accelerator, or else that of `running_on`, or else the CPU."""
    own = device_of(model)
    return (_DEVICE.get() or CPU) if own.type in ("cpu", "meta") else own


def waits_for_sharding(model: nn.Module) -> bool:
    """Whether the model must not be moved to the planning device whole."""
    return _SHARDED.get() and planning_device(model) != device_of(model)


def leave_cpu(model: nn.Module, device: torch.device) -> bool:
    """Move a model, unless its own code has placed some of it. Returns whether it moved."""
    moves = device.type != "cpu" and all(parameter.is_cpu for parameter in model.parameters())
    if moves:
        model.to(device)
    return moves


def is_autocast(device: torch.device) -> bool:
    """Whether a measuring pass on this device runs in half precision."""
    available = torch.amp.is_autocast_available(device.type)
    return available and (_HALF.get() is not None or torch.is_autocast_enabled(device.type))


@contextmanager
def in_precision(device: torch.device) -> Iterator[None]:
    """Enter the autocast of `running_on`, if there is one, for a measuring pass."""
    with ExitStack() as stack:
        # A cast that is cached beforehand hides its parameter. One cached here has no gradient.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        if _HALF.get() and is_autocast(device):
            stack.enter_context(torch.autocast(device.type, _HALF.get()))
        yield


@contextmanager
def float32_if(runs: Callable[[], bool]) -> Iterator[None]:
    """Leave the autocast of `running_on` if the model then `runs`: rounding blurs a comparison."""
    half = _HALF.get()
    with ExitStack() as stack:
        stack.callback(_HALF.reset, _HALF.set(None))
        if half and not runs():
            _HALF.set(half)
        yield


@cache
def float64_device(device: torch.device) -> torch.device:
    """Return the device itself, or the CPU if it has no float64, as Apple's MPS has not."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return CPU
    return device


def in_float64(tensor: Tensor, *, copy: bool = False) -> Tensor:
    return tensor.to(float64_device(tensor.device)).to(torch.float64, copy=copy)
