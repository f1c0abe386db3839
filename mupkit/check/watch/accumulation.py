"""The training passes since the last update, and the gradient that they add up to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import mean

from torch import Tensor, nn

from mupkit.check.observe.activations import Totals
from mupkit.check.watch.tensors import Values
from mupkit.trace.tensor_utils import cosine

_CLEARLY_BETTER = 1.02  # leaving out one of many real micro-batches gains less, by chance

Named = dict[str, Tensor]


@dataclass
class Passes:
    """Some passes in a row."""

    outputs: list[Totals] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    gradients: Values = field(default_factory=dict)

    def extend(self, later: "Passes") -> None:
        self.outputs += later.outputs
        self.losses += later.losses
        for weight, gradient in later.gradients.items():
            self.gradients[weight] = self.gradients.get(weight, 0) + gradient


def _alignment(gradients: Named, falls: Mapping[str, Tensor]) -> float:
    cosines = [cosine(gradients[name], fall) for name, fall in falls.items() if name in gradients]
    return mean(cosines) if cosines else 0.0


class Accumulation:
    """A loop may throw its first gradients away, as those of a mock batch, and tell nobody.

    So before the first update the sum is kept in parts. They begin where `.grad` was last cleared,
    and for loops with buffers of their own after 1, 2, 4, ... passes. The update then shows from
    which part on they count.
    """

    def __init__(self, *, in_parts: bool) -> None:
        self.parts = [Passes()]
        self.count = 0
        self._in_parts = in_parts
        self._last_cleared = 0
        """The index of the part that began only because `.grad` was cleared, if there is one."""

    def add_pass(self, outputs: Totals, loss: float, was_cleared: Callable[[], bool]) -> None:
        """`was_cleared` asks all ranks, so not in the first pass, which may be a pipeline's."""
        if self._in_parts and self.count.bit_count() == 1:
            self.parts.append(Passes())
        elif self._in_parts and self.count and was_cleared():
            if self._last_cleared:  # each part is a copy of the model, and a loop may always clear
                self.parts[self._last_cleared - 1].extend(self.parts.pop(self._last_cleared))
            self._last_cleared = len(self.parts)
            self.parts.append(Passes())
        self.count += 1
        self.parts[-1].outputs.append(outputs)
        self.parts[-1].losses.append(loss)

    def reached(self) -> set[nn.Parameter]:
        """Return the weights whose gradients are not zero."""
        return {weight for part in self.parts for weight, g in part.gradients.items() if g.any()}

    @property
    def has_overflowed(self) -> bool:
        return not all(g.isfinite().all() for g in self.parts[-1].gradients.values())

    def behind(
        self, falls: Mapping[str, Tensor], read: Callable[[Values], Named]
    ) -> tuple[list[Passes], Named]:
        """Return the parts that best explain how the weights fell, and their gradient.

        `read` names one part's gradients, and averages them over ranks.
        """
        total: Named = {}
        choices = []
        for start in reversed(range(len(self.parts))):
            part = read(self.parts[start].gradients)
            total = total | {n: total[n] + g if n in total else g for n, g in part.items()}
            choices.append((self.parts[start:], total))
        if len(choices) == 1:
            return choices[0]
        scores = [_alignment(gradients, falls) for _, gradients in choices]
        scores[-1] *= _CLEARLY_BETTER
        return choices[max(range(len(scores)), key=lambda index: (scores[index], index))]
