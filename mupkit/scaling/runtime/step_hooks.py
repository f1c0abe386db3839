"""One pair of torch's global optimizer hooks, which is there only while someone listens."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_REGISTER = {
    "before_step": register_optimizer_step_pre_hook,
    "after_step": register_optimizer_step_post_hook,
}


class StepHooks:
    """Calls each listener's `before_step` and `after_step`, with the optimizer and its closure."""

    def __init__(self) -> None:
        self._listeners: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._handles: dict[str, Any] = {}
        self._running: str | None = None

    def add(self, listener: Any) -> None:
        if listener not in self._listeners:
            self._listeners[listener] = weakref.finalize(listener, self._tidy)
        for event in _REGISTER.keys() - self._handles.keys():
            hook = torch.compiler.disable(functools.partial(self._call, event))
            self._handles[event] = _REGISTER[event](hook)

    def remove(self, listener: Any) -> bool:
        """Return False if a hook must stay until this is called again, outside a step."""
        if listener in self._listeners:
            self._listeners.pop(listener).detach()
        return self._tidy()

    def _call(self, event: str, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._running, closure = event, kwargs.get("closure", args[1] if len(args) > 1 else None)
        try:
            for listener in list(self._listeners):
                getattr(listener, event)(optimizer, closure)
            self._tidy()
        finally:
            self._running = None

    def _tidy(self) -> bool:
        if list(self._listeners):
            return True
        for event, handle in list(self._handles.items()):
            # While torch walks a table of hooks, only the last of them may leave it.
            if event != self._running or list(handle.hooks_dict_ref())[-1] == handle.id:
                self._handles.pop(event).remove()
        return not self._handles


step_hooks = StepHooks()
