"""Put one training step together: each weight before and after it, and its gradient."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from mupkit.check.watch.accumulation import Accumulation, Named
from mupkit.check.watch.masters import Span, WeightFinder
from mupkit.check.watch.optimizers import Stepped, TakenStep
from mupkit.check.watch.tensors import Values
from mupkit.check.watch.trained_model import TrainedModel
from mupkit.trace.tensor_utils import cosine, widened
from mupkit.util import ranks

_SAME_DIRECTION = 0.9  # of two readings of one gradient, as a cosine
_UNDONE = 0.01  # of a matrix's norm: what half precision leaves of a step that was taken back


class Piece(NamedTuple):
    """The part of a weight that one tensor of an optimizer holds."""

    name: str
    start: int
    step_index: int
    """Among the optimizers' steps since the last pass."""
    stepped: Stepped


def _piece(span: Span, step_index: int, whole: Stepped) -> Piece:
    # These are copies, since a view would travel between ranks with all that it looks into.
    before, after = (span.of_master(flat).clone() for flat in (whole.before, whole.after))
    gradient = None if whole.gradient is None else span.of_master(whole.gradient).clone()
    stepped = replace(whole, before=before, after=after, gradient=gradient)
    return Piece(span.name, span.start, step_index, stepped)


def _joined(pieces: list[Piece], like: Tensor) -> Piece | None:
    """Return the pieces of one weight as one, in its shape, if they cover it."""
    distinct = {piece.start: piece.stepped for piece in pieces}
    parts, end = [], 0
    while end in distinct:
        parts.append(distinct[end])
        end += len(parts[-1].before)
    if end != like.numel() or not parts:
        return None

    def join(flats: list[Tensor]) -> Tensor:
        return (flats[0] if len(flats) == 1 else torch.cat(flats)).view(like.shape)

    gradients = [part.gradient for part in parts if part.gradient is not None]
    stepped = replace(
        parts[0],
        before=join([part.before for part in parts]),
        after=join([part.after for part in parts]),
        gradient=join(gradients) if len(gradients) == len(parts) else None,
    )
    return pieces[0]._replace(start=0, stepped=stepped)


def _rounds_to(master: Tensor, weight: Tensor) -> bool:
    precision = torch.finfo(weight.dtype)
    return torch.allclose(master, weight.to(master), rtol=precision.eps, atol=precision.tiny)


class Movement:
    """One step of a model, from the weights of two passes. Every rank must make one."""

    def __init__(
        self,
        model: TrainedModel,
        before: Values,
        after: Values,
        accumulation: Accumulation,
        steps: Sequence[TakenStep],
    ) -> None:
        self._model, self.pass_count = model, accumulation.count
        self.before, self.after = model.named(before), model.named(after)
        self._are_replicas = ranks.count() > 1 and self._is_alike_on_all_ranks()
        self.is_split = ranks.count() > 1 and not self._are_replicas
        self.passes, self.gradients = accumulation.behind(self.falls(), self._read_gradients)
        self.pieces = self._find_pieces(steps)
        """By name, the whole of each weight that a torch optimizer has stepped."""
        self._take_masters()
        self.clipping = self._compare_gradients()
        """The factor that all gradients got on their way to the optimizer."""

    def falls(self) -> Named:
        """Return, for each weight that has moved, how far it fell."""
        moved = (n for n, w in self.before.items() if not torch.equal(w, self.after.get(n, w)))
        return {name: widened(self.before[name]) - widened(self.after[name]) for name in moved}

    def starts_where_optimizers_did(self) -> bool:
        """Whether the optimizers found the matrices as they were in the earlier pass."""
        for name in self.pieces.keys() & self.before.keys():
            own, found = widened(self.before[name]), self.pieces[name].stepped.before
            if own.ndim > 1 and own.any() and (own - found).norm() > _UNDONE * own.norm():
                return False
        return True

    def _is_alike_on_all_ranks(self) -> bool:
        """Whether the ranks differ in their data alone, and not in their part of the model."""
        sums = {name: repr(float(w.sum(dtype=torch.float64))) for name, w in self.before.items()}
        return all(theirs == sums for theirs in ranks.gather(sums))

    def _read_gradients(self, sums: Values) -> Named:
        gradients = self._model.named(sums)
        if not self._are_replicas:
            return gradients
        reached = {name for names in ranks.gather(list(gradients)) for name in names}
        means = {}
        for name in sorted(reached & self.before.keys()):
            own = gradients.get(name, torch.zeros_like(widened(self.before[name])))
            means[name] = ranks.mean(own, self._model.device)
        return means

    def _own_pieces(self, steps: Sequence[TakenStep]) -> Iterator[Piece]:
        """Yield the pieces of this rank's optimizers: the weights themselves, and then copies."""
        finder = WeightFinder(self.before, self.gradients)
        others = []
        for index, taken in enumerate(steps):
            for tensor, stepped in taken.tensors.items():
                name = self._model.name_of(tensor)
                if name and len(stepped.before) == self._model.parameters[name].numel():
                    finder.claim(name)
                    yield Piece(name, 0, index, stepped)
                elif stepped.gradient is not None:
                    others.append((index, stepped, stepped.gradient))
        for index, stepped, gradient in others:
            for span in finder.spans_in(stepped.before, gradient):
                yield _piece(span, index, stepped)

    def _wholes(self, pieces: list[Piece]) -> dict[str, Piece]:
        by_name = defaultdict(list)
        for piece in pieces:
            by_name[piece.name].append(piece)
        joined = (_joined(own, self._model.parameters[name]) for name, own in by_name.items())
        return {piece.name: piece for piece in joined if piece}

    def _find_pieces(self, steps: Sequence[TakenStep]) -> dict[str, Piece]:
        pieces = list(self._own_pieces(steps))
        wholes = self._wholes(pieces)
        if not self._are_replicas:
            return wholes
        lacking = set().union(*ranks.gather(self.before.keys() - wholes.keys()))
        shared = ranks.gather([piece for piece in pieces if piece.name in lacking])
        return self._wholes([piece for theirs in shared for piece in theirs]) | wholes

    def _take_masters(self) -> None:
        """Read each update from the optimizer's copy, if the weight is only a rounding of that."""
        for name, (*_, stepped) in self.pieces.items():
            if name not in self.before:
                continue
            before, after = self.before[name], self.after.get(name)
            is_finer = stepped.before.element_size() > before.element_size()
            if after is None or (
                is_finer and _rounds_to(stepped.before, before) and _rounds_to(stepped.after, after)
            ):
                self.before[name], self.after[name] = stepped.before, stepped.after

    def _compare_gradients(self) -> float:
        """Return the factor that the optimizers' gradients have in common, against the arrived.

        What was done to single tensors is left to show in their learning rates. A gradient that
        did not come through autograd, as from a kernel that accumulates it, is the optimizer's.
        """
        ratios, unlike = [], {}
        for name, piece in self.pieces.items():
            taken, arrived = piece.stepped.gradient, self.gradients.get(name)
            if taken is None or not taken.any():
                continue
            if arrived is not None and cosine(taken, arrived) > _SAME_DIRECTION:
                ratios.append(float(taken.abs().sum() / arrived.abs().sum()))
            else:
                unlike[name] = taken
        factor = median(ratios or [1.0])
        self.gradients = self.gradients | {name: g / factor for name, g in unlike.items()}
        return factor
