"""Find the model's weights, by their values, in the other tensors that an optimizer steps.

Such a tensor is a master copy or a shard: one weight, a slice of one, or several in a row. Weights
that start as constants, as gains and biases do, are told apart by their gradients.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mupkit.trace.tensor_utils import cosine

_WINDOW = 16  # entries, by which a slice is placed inside its weight
_SAME_GRADIENT = 0.99
_RELATED_GRADIENT = 0.3  # one rank's, or one with a mock batch in it; chance gives far less


class Span(NamedTuple):
    """The same entries in a flattened weight, and in a flattened tensor of an optimizer's."""

    name: str
    start: int
    offset: int
    length: int

    def of_weight(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.length]

    def of_master(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.length]


class _Match(NamedTuple):
    is_distinct: bool
    """The values vary, so they cannot be equal by chance."""
    agreement: float
    """The cosine of the two gradients."""
    is_exact_fit: bool
    span: Span

    @property
    def is_certain(self) -> bool:
        return self.is_distinct or self.agreement > _SAME_GRADIENT


class WeightFinder:
    """Takes the weights as they were before a step, and their gradients, both by name."""

    def __init__(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        self._weights = {name: w.flatten() for name, w in weights.items() if w.numel()}
        self._gradients = {name: gradient.flatten() for name, gradient in gradients.items()}
        self._unclaimed = {name: float(weight[0]) for name, weight in self._weights.items()}
        """Each with its first entry."""

    def claim(self, name: str) -> None:
        self._unclaimed.pop(name, None)

    def _match(
        self, name: str, start: int, offset: int, master: Tensor, gradient: Tensor
    ) -> _Match | None:
        """Return how well a weight from `start` on fits a master from `offset` on, if it does."""
        weight = self._weights[name]
        span = Span(name, start, offset, min(len(weight) - start, len(master) - offset))
        values = span.of_weight(weight)
        if not torch.equal(values, span.of_master(master).to(values.dtype)):
            return None
        is_distinct = span.length > 1 and bool((values != values[0]).any())
        is_exact_fit = span.length == len(weight) == len(master)
        arrived = self._gradients.get(name)
        if arrived is None or not span.of_weight(arrived).any():
            return _Match(is_distinct, 0.0, is_exact_fit, span)
        agreement = cosine(span.of_weight(arrived), span.of_master(gradient))
        if is_distinct or is_exact_fit or agreement > _RELATED_GRADIENT:
            return _Match(is_distinct, agreement, is_exact_fit, span)
        return None

    def _inner_start(self, name: str, master: Tensor, gradient: Tensor) -> int | None:
        """Return the entry of a weight at which a shard is most likely to begin, if any."""
        weight, arrived = self._weights[name], self._gradients.get(name)
        if arrived is None:
            return None
        starts = (weight == master[0].to(weight.dtype)).nonzero().flatten()
        products, squares = arrived.new_zeros(2, len(starts))
        for step in range(min(_WINDOW, len(master))):
            is_inside = starts + step < len(weight)
            at = (starts + step).clamp_max(len(weight) - 1)
            fits = ~is_inside | (weight[at] == master[step].to(weight.dtype))
            products = (products + arrived[at] * is_inside * gradient[step])[fits]
            squares = (squares + arrived[at] ** 2 * is_inside)[fits]
            starts = starts[fits]
        if not len(starts):
            return None
        return int(starts[(products / squares.sqrt()).nan_to_num(0.0).argmax()])

    def _best_match(self, offset: int, master: Tensor, gradient: Tensor) -> _Match | None:
        first = float(master[offset])
        near = [n for n, own in self._unclaimed.items() if abs(own - first) <= abs(first) / 64]
        matches = [self._match(name, 0, offset, master, gradient) for name in near]
        if offset == 0 and not any(match and match.is_certain for match in matches):
            for name in self._unclaimed:
                if start := self._inner_start(name, master, gradient):
                    matches.append(self._match(name, start, 0, master, gradient))
        return max(filter(None, matches), key=lambda match: match[:-1], default=None)

    def spans_in(self, master: Tensor, gradient: Tensor) -> Iterator[Span]:
        """Yield the weights that a flat tensor holds, up to any padding at its end."""
        offset = 0
        while offset < len(master) and (match := self._best_match(offset, master, gradient)):
            self.claim(match.span.name)
            offset += match.span.length
            yield match.span
