"""Run a model for measurement without leaving a mark on it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from mupkit.errors import MupkitError

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers"}


def require_module(built: Any) -> nn.Module:
    if not isinstance(built, nn.Module):
        raise MupkitError(f"build must return a torch.nn.Module, not {type(built).__name__}.")
    return built


def hookable_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Named modules, less TorchScript ones, which take no hooks."""
    return [(n, m) for n, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)]


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module keeps beside its parameters, children and hooks."""
    return {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}


def reseed(seed: int) -> None:
    """`torch.manual_seed`, for the devices in use only, which is far quicker."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def forked_rng(seed: int | None = None) -> Iterator[None]:
    """Give the block its own random stream."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        if seed is not None:
            reseed(seed)
        yield


def _refill(mapping: dict[Any, Any], content: dict[Any, Any]) -> None:
    for key in mapping.keys() - content.keys():
        del mapping[key]
    mapping.update(content)


def _snapshot(value: Any, depth: int, undo: Callable[..., Any]) -> None:
    children: Any = ()
    if isinstance(value, dict):
        undo(partial(_refill, value, dict(value)))
        children = value.values()
    elif isinstance(value, list):
        undo(partial(value.__setitem__, slice(None), list(value)))
        children = value
    elif hasattr(value, "__dict__") and not (callable(value) or torch.is_tensor(value)):
        children = [vars(value)]
    for child in children if depth else ():
        _snapshot(child, depth - 1, undo)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, eagerly; afterwards modes, attributes and caches are put back."""
    with ExitStack() as stack:
        stack.enter_context(forked_rng(0))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        seen: set[int] = set()
        for _, module in hookable_modules(model):
            _snapshot(vars(module), 0, stack.callback)
            for value in own_attributes(module).values():
                if id(value) not in seen:
                    seen.add(id(value))
                    _snapshot(value, 2, stack.callback)
        model.eval()
        yield
