"""What the plan says of one kind of tensor."""

from __future__ import annotations

from typing import NamedTuple


class Rule(NamedTuple):
    # Which tensors:
    names: list[str]  # how their names end; * stands for a number
    shape: tuple[int | None, ...]  # None may be any length
    count: int | None = 1  # type: ignore[assignment]
    # What the script does with them:
    drawn: float | None = None  # the size of their random init, or
    constant: float | None = None  # the magnitude at which all their entries start
    offset: float = 0.0  # they act as offset + w
    step: str = "adam"  # or "sgd", "muon" or "other"
    group: int | None = 0  # tensors with one number and one kind of step have one learning rate
    # muP's factors on the script's own values:
    init: float = 1.0
    lr: float = 1.0
    decay: float = 1.0
    eps: float = 1.0
    clip: float = 1.0  # their gradient's weight in the norm that clipping takes
    fold: float = 1.0  # the multiplier that is in all of these
    zeros: tuple[int, int, int, int] | None = None  # queries to clear: axis, period, first, count

    @property
    def unfolded_lr(self) -> float:
        """The factor on the learning rate, if the multiplier were in the forward pass."""
        return self.lr / self.fold ** (2 if self.step == "sgd" else 1)

    def absorbs(self, c: float) -> Rule:
        """Return the rule that trains as if the tensors' output were multiplied by c.

        They are then c times as large, and get 1/c of the gradient. The model needs no hook.
        """
        on_lr = c**2 if self.step == "sgd" else c
        # Decay would pull offset + w back to the offset, which is no longer where it starts.
        decay = 0.0 if self.offset and c != 1 else self.decay / on_lr
        return self._replace(
            init=self.init * c,
            lr=self.lr * on_lr,
            decay=decay,
            eps=self.eps / c,
            clip=self.clip * c,
            fold=self.fold * c,
        )
