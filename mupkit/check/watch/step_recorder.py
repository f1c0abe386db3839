"""Enter the steps of someone else's loop into a `Recording`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mupkit.check.observe.recording import Recording
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import ROTATED
from mupkit.check.watch.accumulation import Named, Passes
from mupkit.check.watch.by_hand import read_behaviours
from mupkit.check.watch.movement import Movement
from mupkit.check.watch.optimizers import TakenStep, WatchedOptimizer, probe_problem
from mupkit.check.watch.trained_model import TrainedModel


class _Copies:
    """The `Weights` that an `UpdateMeter` reads, long after the step."""

    def __init__(self, model: TrainedModel) -> None:
        self.model, self.parameters = model.root, model.parameters
        self.values: Named = {}
        self.gradients: Named = {}

    def weight(self, name: str) -> Tensor:
        return self.values[name]

    def gradient(self, name: str) -> Tensor | None:
        return self.gradients.get(name)


class StepRecorder:
    """Hands each `Movement` to a `Recording`, with what is known of the optimizers behind it."""

    def __init__(self, model: TrainedModel) -> None:
        self.model = model
        self._copies = _Copies(model)
        self.recording = Recording(self._copies, groups={}, behaviours={})
        self.optimizers: dict[Optimizer, WatchedOptimizer] = {}
        """Those that have stepped the model. A record numbers their groups in this order."""
        self.engine: Any = None
        """DeepSpeed's, if that takes the steps."""
        self.probe_error: str | None = None
        self.by_hand: list[str] = []
        """The weights that have moved, though no torch optimizer holds them."""
        self._sizes_by_hand: list[float] = []
        self._pass_counts: list[int] = []
        self.is_split = False
        self._turns: list[set[Optimizer]] = []
        """For each step that had any, the optimizers that took it."""

    @property
    def takes_turns(self) -> bool:
        return any(first.isdisjoint(second) for first, second in pairwise(self._turns))

    @property
    def warms_up_by_hand(self) -> bool:
        sizes = self._sizes_by_hand
        return bool(sizes) and max(sizes) > THRESHOLDS.warmup_growth * sizes[0]

    def add_passes(self, parts: Sequence[Passes]) -> None:
        for part in parts:
            for outputs, loss in zip(part.outputs, part.losses, strict=True):
                self.recording.add_pass(outputs, loss)

    def _first_group(self, optimizer: Optimizer) -> int:
        earlier = list(self.optimizers.values())[: list(self.optimizers).index(optimizer)]
        return sum(watched.group_count for watched in earlier)

    def _add_optimizers(self, movement: Movement, steps: Sequence[TakenStep]) -> None:
        """Note the group and the kind of step of each weight that has not been measured yet."""
        indices = sorted({piece.step_index for piece in movement.pieces.values()})
        if indices:
            self._turns.append({steps[index].step.optimizer for index in indices})
        for index in indices:
            self.optimizers[steps[index].step.optimizer] = steps[index].watched
            self.engine = steps[index].step.engine
            self.probe_error = probe_problem(steps[index]) or self.probe_error
        for name, _, index, stepped in movement.pieces.values():
            if not self.recording.meter.is_measured(name):
                number = self._first_group(steps[index].step.optimizer) + stepped.built.index
                self.recording.groups[name] = replace(stepped.built, index=number)
                if stepped.behaviour:
                    self.recording.behaviours[name] = stepped.behaviour

    def _add_by_hand(self, movement: Movement, falls: Named) -> None:
        """Note the kind of step of the weights that have moved in some other way."""
        unheld = {
            name: fall
            for name, fall in falls.items()
            if name not in self.recording.groups and name in movement.gradients
        }
        first = {
            name: fall
            for name, fall in unheld.items()
            if name not in self.by_hand and movement.gradients[name].any()
        }
        self.by_hand += first
        self.recording.behaviours |= read_behaviours(movement.before, movement.gradients, first)
        if self.by_hand and self.by_hand[0] in unheld:
            self._sizes_by_hand.append(float(unheld[self.by_hand[0]].norm()))

    def add_step(self, movement: Movement, steps: Sequence[TakenStep]) -> None:
        recording, meter, falls = self.recording, self.recording.meter, movement.falls()
        self.add_passes(movement.passes)
        self._add_optimizers(movement, steps)
        self._add_by_hand(movement, falls)
        self._copies.values, self._copies.gradients = movement.before, movement.gradients
        meter.read_gradients()
        limit = 0.0 if self.engine is None else self.engine.gradient_clipping()
        clipping = meter.clipping_to(limit) if limit else movement.clipping

        def is_readable(name: str) -> bool:
            """A weight that stands still is measured too, unless rounding may hide its step."""
            is_half = movement.after[name].element_size() < 4
            return name in falls or name in movement.pieces or not (is_half and self.by_hand)

        meter.before(set(filter(is_readable, movement.before.keys() & movement.after)), clipping)
        self._copies.values = movement.after
        pieces = movement.pieces.values()
        recording.after_update({p.name: p.stepped.settings for p in pieces if p.stepped.settings})
        self._pass_counts.append(movement.pass_count)
        self.is_split |= movement.is_split
        self._qualify_by_hand()

    def _qualify_by_hand(self) -> None:
        """Mark what is unknown of the updates by hand: any master weights, and any momentum."""
        meter = self.recording.meter
        # A step at a rate of zero shows only as a first step with too many passes.
        has_idled = self._pass_counts[0] > self._pass_counts[-1]
        for name in meter.updates.keys() & self.by_hand:
            update = meter.updates[name]
            has_momentum = update.has_momentum or has_idled
            # SOAP's first step only gathers statistics.
            is_second = has_idled and self.recording.behaviours[name].update_model == ROTATED
            step = max(update.step, 2) if is_second else update.step
            meter.updates[name] = replace(
                update, step=step, precision=None, has_momentum=has_momentum
            )
