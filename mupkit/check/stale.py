"""Catch a module that keeps one step's graph alive into the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from mupkit import names
from mupkit.check.findings import Finding
from mupkit.compat import own_attributes
from mupkit.trace.state import hookable_modules


class StaleGraphError(Exception):
    def __init__(self, holders: list[tuple[str, str]]) -> None:
        places = [f"{module}.{attribute}".lstrip(".") for module, attribute in holders]
        self.finding = Finding(
            "stale-graph",
            tuple(dict.fromkeys(module or attribute for module, attribute in holders)),
            f"{names.summarize(places)} holds a tensor from the previous step, graph and all, and "
            "the next step reads it.",
            "Turn the cache off in training, clear it between steps, or store detached tensors.",
        )
        super().__init__(self.finding.message)


def _graphs(item: Any, depth: int = 4) -> Iterator[Any]:
    if isinstance(item, Tensor):
        if item.grad_fn is not None:
            yield item.grad_fn
    elif depth and not callable(item):
        inner = item if isinstance(item, dict | list | tuple) else getattr(item, "__dict__", ())
        for child in inner.values() if hasattr(inner, "values") else inner:
            yield from _graphs(child, depth - 1)


class GraphWatch:
    """Keeping attention maps for a plot is harmless; only a graph that is read again counts."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.held: dict[Any, tuple[str, str]] = {}

    def _note_graphs(self) -> None:
        self.held = {}
        for name, module in hookable_modules(self.model):
            attributes = own_attributes(module)
            for key, value in (attributes.pop("") | attributes).items():
                self.held |= dict.fromkeys(_graphs(value), (name, key))

    def check(self, loss: Tensor) -> None:
        pending, seen = [loss.grad_fn] if self.held else [], set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                pending += [] if node in self.held else [after for after, _ in node.next_functions]
        if stale := [place for node, place in self.held.items() if node in seen]:
            raise StaleGraphError(stale)

    @contextmanager
    def step(self) -> Iterator[None]:
        """A cache that grows can break the forward pass before any backward pass is reached."""
        try:
            yield
        except RuntimeError as error:
            symptoms = ("second time", "inplace", "must match", "size", "shape")
            if self.held and any(symptom in str(error) for symptom in symptoms):
                raise StaleGraphError(list(self.held.values())) from error
            raise
        self._note_graphs()
