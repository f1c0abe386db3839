"""Cut a model's training passes into steps: one is over once a pass shows new weights."""

import torch
from torch import Tensor

from mupkit.check.observe.activations import Totals
from mupkit.check.watch.accumulation import Accumulation
from mupkit.check.watch.backward import Loss
from mupkit.check.watch.movement import Movement
from mupkit.check.watch.optimizers import TakenStep
from mupkit.check.watch.step_recorder import StepRecorder
from mupkit.check.watch.tensors import TensorWatch, Values
from mupkit.check.watch.trained_model import TrainedModel
from mupkit.errors import MupkitError
from mupkit.util import ranks

_ROUNDING = 5e-7  # a few of float32's last bits
_LATE_INIT = (
    "The weights change between the first backward pass and the optimizer's first step, so their "
    "init is unknown. Initialize them before any backward pass."
)


class Training:
    """The steps of one model. Every rank must make the same calls.

    A step at a learning rate of zero, or one that loss scaling throws away, does not count.
    """

    def __init__(self, model: TrainedModel, tensors: TensorWatch) -> None:
        self.model, self.tensors = model, tensors
        self.recorder = StepRecorder(model)
        self.accumulation = Accumulation(in_parts=True)
        self.loss_scale = 1.0
        self.unjudged: set[Tensor] = set()
        """Matrices that are trained too, and were not in the first pass."""
        self._first_weights = self._weights = tensors.values()
        """As they were at the start, and before the step in progress."""
        self._taken: list[TakenStep] = []
        """The optimizers' steps since the last pass."""

    def add_pass(self, outputs: Totals, loss: Loss) -> None:
        self.end_step()
        self.loss_scale = loss.scale
        self.accumulation.add_pass(outputs, loss.value, self._were_gradients_cleared)

    def _were_gradients_cleared(self) -> bool:
        return all(ranks.gather(self.tensors.were_gradients_cleared))

    def add_optimizer_step(self, taken: TakenStep) -> None:
        self._taken.append(taken)

    def _moved(self, weights: Values) -> dict[Tensor, bool]:
        """Return, for each weight that got a gradient, whether it has moved since."""
        moved: dict[Tensor, bool] = {}
        for weight in self.accumulation.reached() & weights.keys() & self._weights.keys():
            before, after = self._weights[weight], weights[weight]
            moved[weight] = not torch.allclose(before, after, _ROUNDING, 0.0, equal_nan=True)
        return moved

    def _is_by_hand(self, moved: dict[Tensor, bool]) -> bool:
        """Whether the model was updated with no optimizer: most of its matrices have moved.

        One layer may rescale itself in each pass, and rounding may keep all gains as they were.
        """
        own = [weight for weight in moved if weight in self.model.names]
        matrices = [weight for weight in own if weight.ndim > 1] or own
        count = sum(moved[weight] for weight in matrices)
        return not self.recorder.optimizers and count > len(matrices) / 2

    def _record_update(self, taken: list[TakenStep]) -> bool:
        """Record how the model has moved since the passes so far. Return whether it has."""
        has_stepped = any(step.tensors for step in taken)
        if self.recorder.optimizers and not has_stepped:
            return False
        weights = self.tensors.values()
        moved = self._moved(weights)
        is_by_hand = self._is_by_hand(moved)
        if not (has_stepped or is_by_hand):
            return False
        movement = Movement(self.model, self._weights, weights, self.accumulation, taken)
        if not (movement.pieces or is_by_hand):
            return False
        if movement.pieces and not self.recorder.optimizers:
            if self.recorder.by_hand:  # that was a trial step, which SAM takes back
                self.recorder, first = StepRecorder(self.model), self._first_weights
                movement = Movement(self.model, first, weights, self.accumulation, taken)
            if not movement.starts_where_optimizers_did():
                raise MupkitError(_LATE_INIT)
        self.recorder.add_step(movement, taken)
        matrices = {weight for weight, moves in moved.items() if moves and weight.ndim > 1}
        self.unjudged |= matrices - self.model.names.keys()
        self._weights = self._weights | weights
        return True

    def _are_gradients_spent(self, taken: list[TakenStep]) -> bool:
        """Whether the gradients so far went into a step that does not count."""
        if any(each.step.is_idle or each.step.skipped for each in taken):
            return True
        return self.loss_scale > 1 and any(ranks.gather(self.accumulation.has_overflowed))

    def end_step(self) -> None:
        """Record the step that the passes so far made up, if it is over."""
        taken, self._taken = self._taken, []
        if not self.accumulation.count:
            return
        if self._record_update(taken) or self._are_gradients_spent(taken):
            recording = self.recorder.recording
            recording.meter.has_idled |= any(each.keeps_idle_state for each in taken)
            self.accumulation = Accumulation(in_parts=not recording.losses)

    def end_without_update(self) -> None:
        """Record the passes so far as the last step."""
        self.recorder.add_passes(self.accumulation.parts)
        self.recorder.recording.end_step()
