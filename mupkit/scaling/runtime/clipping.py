"""Notice clipping by the plain norm, which a folded model's steps under SGD do not survive."""

from __future__ import annotations

import math
from typing import Mapping

import torch
from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.scaling.runtime.samples import is_capturing

_SAME = 1e-5  # a norm in float32 is rounded by less than this
_PERIOD, _IN_A_ROW = 100, 3  # in steps; reading a norm waits for the device


class ClippingTest:
    """Notices that the gradients' plain norm is held at a limit from one update to the next.

    A weight that has absorbed a multiplier c has 1/c of the gradient. A readout's then takes over
    the plain norm as the model widens. Adam's step ignores that, and SGD's shrinks with it.
    """

    def __init__(self, advice: str) -> None:
        self.advice = advice
        self.is_needed = self.is_blind = False
        self._earlier: list[tuple[float, float]] = []
        self._latest: tuple[float, float] | None = None

    def read(self, absorbed: Mapping[Tensor, float]) -> None:
        """Take the plain norm and the unfolded one, once in an update that SGD takes."""
        if self._latest or all(factor == 1 for factor in absorbed.values()):
            return
        self.is_needed = True
        pairs = [(p.grad, factor) for p, factor in absorbed.items() if p.grad is not None]
        is_flattened = any(hasattr(parameter, "_fsdp_flattened") for parameter in absorbed)
        is_plain = all(type(g) is Tensor and not g.is_sparse for g, _ in pairs)
        if is_flattened or not is_plain or any(g.element_size() < 4 for g, _ in pairs):
            self.is_blind = True
            return
        norms = [(float(torch.linalg.vector_norm(g.detach())), factor) for g, factor in pairs]
        plain = math.hypot(*(norm for norm, _ in norms))
        self._latest = plain, math.hypot(*(norm * factor for norm, factor in norms))

    def end_update(self, *, has_moved: bool) -> None:
        latest, self._latest = self._latest, None
        if not (latest and has_moved and 0 < latest[0] < math.inf):
            return
        plain, unfolded = latest
        tolerance = _SAME + 1e-6 / plain  # torch adds 1e-6 to the norm that it divides by
        repeats = sum(
            math.isclose(plain, then, rel_tol=tolerance)
            and not math.isclose(unfolded, unfolded_then, rel_tol=10 * tolerance)
            for then, unfolded_then in self._earlier
        )
        self._earlier.append(latest)
        # Once in thousands of runs two norms agree by chance, but not on a round number.
        is_round = math.isclose(plain, float(f"{plain:.2g}"), rel_tol=tolerance)
        if repeats >= (1 if is_round else 2):
            raise MupkitError(
                f"The gradients are clipped to a norm of {plain:.3g}. Folded weights have larger "
                "gradients in a wider model, so that clipping shrinks SGD's steps with the width. "
                f"{self.advice}"
            )


class LaterClipping:
    """Repeats that test now and then, since a limit may start to bite late in a run."""

    def __init__(self, advice: str) -> None:
        self._test = ClippingTest(advice)
        self._steps = 0
        self._has_found = False

    def is_due(self) -> bool:
        """Count a step, and return whether to look at its gradients."""
        self._steps += 1
        if self._steps % _PERIOD == 0:
            self._test = ClippingTest(self._test.advice)
        is_due = self._steps >= _PERIOD and self._steps % _PERIOD < _IN_A_ROW
        return is_due and not self._has_found and not is_capturing()

    def look(self, absorbed: Mapping[Tensor, float]) -> str | None:
        """Return the fault, once. To raise it would lose all since the last checkpoint."""
        self._test.read(absorbed)
        try:
            self._test.end_update(has_moved=True)
        except MupkitError as error:
            self._has_found = True
            return str(error)
        return None
