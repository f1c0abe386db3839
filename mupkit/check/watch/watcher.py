"""Follow someone else's loop through its first steps, and hand over a record of them."""

import gc
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mupkit.check.observe.activations import Totals
from mupkit.check.records import Ending, RunRecord, Structure, Watched
from mupkit.check.watch.backward import Backward, Loss, watching_backward
from mupkit.check.watch.learning_rates import LearningRates, joint_schedule
from mupkit.check.watch.optimizers import OptimizerWatch
from mupkit.check.watch.passes import PassWatch
from mupkit.check.watch.steps import OptimizerStep, StepWatch
from mupkit.check.watch.tensors import TensorWatch
from mupkit.check.watch.trained_model import TrainedModel, find_trained_model
from mupkit.check.watch.training import Training
from mupkit.errors import MupkitError
from mupkit.trace.training_tape import TrainingTape
from mupkit.util import compat, limits, ranks

_NO_LOSS = (
    "No backward pass starts from the scalar loss of an nn.Module, so the loop cannot be watched."
)
_PIPELINE = (
    "A backward pass starts from an activation, as in a pipeline, where no rank sees the whole "
    "model. Check with one stage."
)
_HIDDEN_PASSES = (
    "The loop steps an optimizer twice with no training pass in sight between. Its passes are "
    "hidden, as in a CUDA graph or another thread. Turn that off for the check."
)


def _without_graphs(make: Any, callables: Any, *args: Any, **kwargs: Any) -> Any:
    return callables


class Watcher(StepWatch):
    """Records `steps` training passes and the updates between them, and then calls `finish`."""

    structure: Structure
    """Known once there is a `training`."""

    def __init__(
        self,
        *,
        width: int,
        depth: int | None,
        seed: int | None,
        steps: int,
        audit: bool,
        schedule_steps: int | None = None,
    ) -> None:
        super().__init__()
        self.width, self.depth, self.seed, self.steps = width, depth, seed, steps
        self.tensors = TensorWatch()
        self.passes = PassWatch(self.tensors)
        self.optimizers = OptimizerWatch(audit, schedule_steps)
        self.training: Training | None = None
        self.lr_boosts: list[float] = []
        self._ranks = 1
        self._strays = 0
        self._other_passes = 0
        self._stepped: set[tuple[int, int]] = set()
        """Each optimizer with each tensor that it has stepped since the last pass."""

    def finish(self, record: RunRecord) -> None:
        raise NotImplementedError

    def attach(self) -> None:
        super().attach()
        for hook in (
            self.tensors.hooks,
            self.optimizers.hooks,
            self.passes.attached(),
            watching_backward(self._around_backward),
            compat.wrapping(Optimizer, "add_param_group", self._add_group),
            compat.wrapping(torch.cuda, "make_graphed_callables", _without_graphs),
        ):
            self.hooks.enter_context(hook)

    def _add_group(self, add: Callable[..., None], optimizer: Optimizer, param_group: Any) -> None:
        if self.in_step:
            add(optimizer, param_group)
        else:
            self.optimizers.add_group(add, optimizer, param_group)
            self.yet_to_step.add(optimizer)

    def _count_stray(self) -> None:
        """Raise after too many steps that train no model. A loop may try its model out first."""
        self._strays += 1
        if self._strays > limits.STRAY_STEPS:
            raise MupkitError(_NO_LOSS)

    def begin_step(self, step: OptimizerStep) -> None:
        if self.training or step.has_closure:
            self.optimizers.begin(step)

    def before_update(self, step: OptimizerStep) -> None:
        if not self.training:
            self._count_stray()
            return
        tensors = (tensor for group in step.tensors for tensor in group if tensor.grad is not None)
        stepped = {(id(step.optimizer), id(tensor)) for tensor in tensors}
        if stepped & self._stepped:
            raise MupkitError(_HIDDEN_PASSES)
        self._stepped |= stepped
        self.optimizers.before(step)

    def after_update(self, step: OptimizerStep) -> None:
        if self.training:
            self.training.add_optimizer_step(self.optimizers.after(step))
            self.tensors.new_pass()  # an evaluation may have read the weights before the step

    def _around_backward(self, backward: Backward) -> AbstractContextManager[None]:
        if self.is_measuring or not (backward.accumulates or self.passes.is_complete):
            return nullcontext()
        self.between_steps()
        if self.passes.is_complete:
            with self.measuring():
                loss = backward.loss()
            if loss:
                self._end_pass(loss)
            elif not self.training and ranks.count() > 1:
                self.fail(MupkitError(_PIPELINE))
        if not self.training:
            return nullcontext()
        sums = self.training.accumulation.parts[-1].gradients
        return self.tensors.adding_gradients(sums, self.training.loss_scale)

    def _end_pass(self, loss: Loss) -> None:
        outputs, tape = self.passes.end_pass()
        self._stepped.clear()
        with self.measuring():
            logits = self._read_first_pass(tape, loss) if tape else {}
            if self.training:
                self._add_pass(self.training, self.training.model.labelled(outputs) | logits, loss)

    def _read_first_pass(self, tape: TrainingTape, loss: Loss) -> Totals:
        """Find and read the model, if the pass trains one. Return its attention logits."""
        model = find_trained_model(tape, loss, self.tensors, list(self.optimizers.built_with))
        if model is None:
            tape.release()
            self._count_stray()
            return {}
        first = model.read_tape(tape, loss.terms[0], by_depth=self.depth is not None)
        self.structure, self.training = first.structure, Training(model, self.tensors)
        self.passes.tracing, self.passes.attention = False, first.attention
        self.seed = torch.initial_seed() if self.seed is None else self.seed
        self._ranks = ranks.count()
        self.on_first_pass(model)
        return first.logits

    def on_first_pass(self, model: TrainedModel) -> None:
        """Called before any update."""

    def _add_pass(self, training: Training, outputs: Totals, loss: Loss) -> None:
        if outputs:
            training.add_pass(outputs, loss)
        else:
            self._other_passes += 1
        if max(self._other_passes, training.accumulation.count) > limits.IDLE_PASSES:
            raise MupkitError(f"In {limits.IDLE_PASSES:,} training passes, no weight was updated.")
        values = [total for total, _ in outputs.values()]
        if outputs and loss.scale == 1:  # a scaled loss may overflow, and the loop then tries again
            values.append(loss.value)
        is_last = len(training.recorder.recording.losses) + 1 >= self.steps
        if is_last or not all(map(math.isfinite, values)):
            training.end_without_update()
            self.finish(self.record())

    @property
    def learning_rates(self) -> dict[Optimizer, LearningRates]:
        """Those of the optimizers that have stepped the model."""
        optimizers = self.training.recorder.optimizers if self.training else {}
        return {optimizer: watched.rates for optimizer, watched in optimizers.items()}

    def record_so_far(self, ending: Ending) -> RunRecord | None:
        """Return the record of a loop that ends early, or None if it has made no update."""
        if not self.training:
            return None
        if self._ranks == 1:  # other ranks may be gone, so their last step is left out
            with self.measuring():
                self.tensors.new_pass()
                self.training.end_step()
        return self.record(ending) if self.training.recorder.recording.losses else None

    def _describe(self, training: Training) -> str:
        """Return the engine, the ranks and the device, in a few words."""
        parts = ["one process" if self._ranks == 1 else f"{self._ranks} ranks"]
        if (engine := training.recorder.engine) is not None:
            parts.insert(0, f"DeepSpeed ZeRO {engine.zero_optimization_stage()}")
        return ", ".join([*parts, training.model.device.type])

    def _waiting(self) -> set[Tensor]:
        """Return the tensors of optimizers whose turn has not come, as a generator's may not."""
        if self.yet_to_step:
            gc.collect()  # one that the loop has dropped is waiting for nothing
        unstepped = (each for each in self.yet_to_step if each not in self.learning_rates)
        groups = (group for optimizer in unstepped for group in optimizer.param_groups)
        return {tensor for group in groups for tensor in group["params"] if tensor.requires_grad}

    def record(self, ending: Ending | None = None) -> RunRecord:
        """Return the record of the steps so far. `ending` is what cut the run short."""
        assert self.training and self.seed is not None
        recorder = self.training.recorder
        rates = list(self.learning_rates.values())
        first_over_peak = max((optimizer.first_over_peak for optimizer in rates), default=1.0)
        first_boost = self.lr_boosts[0] if self.lr_boosts else 1.0
        waiting = {tensor: recorder.model.name_of(tensor) for tensor in self._waiting()}
        outside = [tensor for tensor, name in waiting.items() if not name and tensor.ndim > 1]
        watched = Watched(
            setup=self._describe(self.training),
            lr_boosts=tuple(self.lr_boosts),
            warming_up=recorder.warms_up_by_hand or any(each.warming_up for each in rates),
            peak_fraction=first_boost * first_over_peak,
            resumed=any(each.is_resumed for each in recorder.optimizers.values()),
            unjudged=len(self.training.unjudged) + len(outside),
            takes_turns=recorder.takes_turns,
            is_split=recorder.is_split,
            by_hand=tuple(recorder.by_hand),
            ending=ending,
        )
        start = RunRecord(
            width=self.width,
            depth=self.depth,
            seed=self.seed,
            structure=self.structure,
            groups={},
            probe_error=recorder.probe_error,
            schedule=joint_schedule(rates, max(self.lr_boosts, default=1.0)) if rates else None,
            watched=watched,
        )
        skipped = recorder.model.labelled(self.passes.outputs.skipped)
        record = recorder.recording.record(start, skipped)
        # A weight that stands still until its optimizer's turn has had no update to judge.
        unstepped = set(waiting.values()) - {*record.groups, *recorder.by_hand}
        updates = {name: u for name, u in record.updates.items() if name not in unstepped}
        return replace(record, updates=updates)
