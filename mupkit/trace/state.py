"""Run a model for measurement without leaving a mark on it, or on the caller's process."""

import os
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from mupkit.errors import MupkitError
from mupkit.util import compat


def require_module(built: Any) -> nn.Module:
    if not isinstance(built, nn.Module):
        raise MupkitError(f"build must return a torch.nn.Module, not {type(built).__name__}.")
    return built


def hookable_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the named modules, less TorchScript ones, which take no hooks."""
    return [(n, m) for n, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)]


def _accelerator_in_use() -> Any:
    """Return `torch.cuda`, `torch.mps` or the like, if it has started: starting it takes long."""
    if (module := compat.accelerator_module()) is None:
        return None
    return module if getattr(module, "is_initialized", module.is_available)() else None


def reseed(seed: int) -> None:
    """Seed Python, NumPy and torch. `torch.manual_seed` would take long over unused devices."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):  # torch imports it, if it is installed
        numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if accelerator := _accelerator_in_use():
        accelerator.manual_seed(seed)


@contextmanager
def forked_rng(seed: int | None = None) -> Iterator[None]:
    """Give the block its own random streams, in Python, NumPy and torch."""
    with ExitStack() as stack:
        for home in filter(None, (torch, _accelerator_in_use())):
            stack.callback(home.set_rng_state, home.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        if seed is not None:
            reseed(seed)
        yield


def _refill(mapping: MutableMapping[Any, Any], content: dict[Any, Any]) -> None:
    """Give a mapping this content again.

    It writes only what has changed, and as the built-in class does: a subclass may be read-only.
    """
    kind: Any = next((k for k in (OrderedDict, dict) if isinstance(mapping, k)), type(mapping))
    for key in mapping.keys() - content.keys():
        kind.__delitem__(mapping, key)
    for key, value in content.items():
        if key not in mapping or mapping[key] is not value:
            kind.__setitem__(mapping, key, value)


def _refill_list(items: list[Any], content: list[Any]) -> None:
    if list(map(id, items)) != list(map(id, content)):
        items[:] = content


@contextmanager
def preserve_environment() -> Iterator[None]:
    """Put `os.environ` back afterwards: torch and DeepSpeed write to it on first use."""
    with ExitStack() as stack:
        stack.callback(_refill, os.environ, dict(os.environ))
        yield


def _snapshot(value: Any, depth: int, undo: Callable[..., Any]) -> None:
    """Give `undo` the calls that restore a value's containers, down to `depth`."""
    children: Any = ()
    if isinstance(value, dict):
        undo(_refill, value, dict(value))
        children = value.values()
    elif isinstance(value, list):
        undo(_refill_list, value, list(value))
        children = value
    elif hasattr(value, "__dict__") and not (callable(value) or torch.is_tensor(value)):
        children = [vars(value)]
    if depth:
        for child in children:
            _snapshot(child, depth - 1, undo)


@contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """Run eagerly in evaluation mode, and afterwards put modes, attributes and caches back."""
    with forked_rng(0), compat.running_eagerly(), ExitStack() as stack:
        values: dict[int, Any] = {}
        for _, module in hookable_modules(model):
            _snapshot(vars(module), 0, stack.callback)
            values |= {id(value): value for value in compat.own_attributes(module).values()}
        for value in values.values():
            _snapshot(value, 2, stack.callback)
        model.eval()
        yield
