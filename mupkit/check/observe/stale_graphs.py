"""Catch a module that keeps one step's graph alive into the next."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mupkit.trace.state import hookable_modules
from mupkit.trace.tensor_utils import tensors_in
from mupkit.util.compat import own_attributes

_PLAIN = {bool, int, float, str, type(None)}


class StaleGraphError(Exception):
    def __init__(self, holders: Iterable[tuple[str, str]]) -> None:
        self.holders = tuple(holders)
        """Each module, with its attribute."""


def _with_graphs(item: Any, depth: int = 4) -> Iterator[Tensor]:
    """Yield the tensors in or under an attribute that hold a graph."""
    if type(item) in _PLAIN:
        return
    if isinstance(item, Tensor):
        if item.grad_fn is not None:
            yield item
    elif depth and not callable(item):
        inner = item if isinstance(item, dict | list | tuple) else getattr(item, "__dict__", ())
        for child in inner.values() if hasattr(inner, "values") else inner:
            yield from _with_graphs(child, depth - 1)


class GraphWatch(TorchFunctionMode):
    """Raises `StaleGraphError` if a held graph is read again. Keeping one for a plot is fine."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.held: dict[Tensor, tuple[str, str]] = {}
        self.graphs: dict[Any, tuple[str, str]] = {}
        self.read: dict[tuple[str, str], None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Note each held graph that an operation builds on, or fails on."""
        inputs = [self.held[t] for t in tensors_in((args, kwargs)) if t in self.held]
        earlier = self.read
        self.read = earlier | dict.fromkeys(inputs)
        result = func(*args, **(kwargs or {}))
        if not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(result))):
            self.read = earlier
        return result

    def check(self, loss: Tensor) -> None:
        """Raise if the loss depends on a held graph."""
        pending = [loss.grad_fn] if self.graphs else []
        visited = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in visited:
                visited.add(node)
                if node not in self.graphs:
                    pending += [after for after, _ in node.next_functions]
        if stale := [place for node, place in self.graphs.items() if node in visited]:
            raise StaleGraphError(stale)
        self._note_graphs()  # the next micro-batch must not read these either

    @contextmanager
    def step(self) -> Iterator[None]:
        """Watch one step, since a growing cache can break its forward pass before `check` runs."""
        try:
            with self if self.held else nullcontext():
                yield
        except RuntimeError as error:
            if self.read:
                raise StaleGraphError(self.read) from error
            raise
        self._note_graphs()

    def _note_graphs(self) -> None:
        self.held, self.read = {}, {}
        found: dict[int, list[Tensor]] = {}  # many modules hold the same config
        for name, module in hookable_modules(self.model):
            attributes = own_attributes(module)
            for key, value in (attributes.pop("") | attributes).items():
                if type(value) not in _PLAIN:
                    if id(value) not in found:
                        found[id(value)] = list(_with_graphs(value))
                    self.held |= dict.fromkeys(found[id(value)], (name, key))
        # Now, since an in-place update in the next step would give a tensor another graph.
        self.graphs = {tensor.grad_fn: place for tensor, place in self.held.items()}
