"""Follow someone else's loop through its first steps, and hand over a record of them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.optim import Optimizer

from mupkit.check.observe.groups import SteppedSettings, number, places_in
from mupkit.check.records import Ending, RunRecord, Watched
from mupkit.check.watch.gradients import loss_scale
from mupkit.check.watch.learning_rates import LearningRates, joint_schedule
from mupkit.check.watch.passes import PassWatch
from mupkit.check.watch.recording import Recording
from mupkit.check.watch.steps import OptimizerStep, StepWatch
from mupkit.check.watch.trained_model import find_trainee
from mupkit.errors import MupkitError
from mupkit.trace.training_tape import TrainingTape
from mupkit.util import compat, limits


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


class Watcher(StepWatch):
    """Records `steps` training passes and the updates between them, and then calls `finish`.

    A step at a learning rate of zero, or one that loss scaling throws away, does not count.
    """

    def __init__(
        self, *, width: int, depth: int | None, seed: int | None, steps: int, audit: bool
    ) -> None:
        super().__init__()
        self.width, self.depth, self.seed, self.steps, self.audit = width, depth, seed, steps, audit
        self.passes = PassWatch()
        self.recording: Recording | None = None
        self.lr_boosts: list[float] = []
        self._built_lrs: dict[int, float] = {}
        self._rates: dict[Optimizer, LearningRates] = {}
        self._stepped = SteppedSettings()
        self._resumed = False
        self._pass: tuple[Any, TrainingTape | None, Tensor] | None = None
        self._loss_scale = 1.0
        self._window_is_over = False
        """Whether the gradients so far were stepped on, or will be thrown away."""
        self._strays, self._idle_passes = 0, 0

    def finish(self, record: RunRecord) -> None:
        raise NotImplementedError

    def attach(self) -> None:
        super().attach()
        self.hooks.enter_context(self.passes.attached())
        self.hooks.enter_context(compat.wrapping(Optimizer, "add_param_group", self._add_group))

    def _add_group(self, add: Callable[..., None], optimizer: Optimizer, param_group: Any) -> None:
        add(optimizer, param_group)
        if not self.in_step:
            group = optimizer.param_groups[-1]
            self._built_lrs |= dict.fromkeys(map(id, group["params"]), number(group.get("lr")))

    def built_lrs(self, step: OptimizerStep) -> list[float]:
        """Each group's `lr` before any schedule wrote to it, so far as that is known."""
        lrs = []
        for group, members, lr in zip(step.groups, step.members, step.lrs, strict=True):
            built = self._built_lrs.get(id(members[0])) if members else None
            lrs.append(number(group.get("initial_lr")) or built or lr)
        return lrs

    def _count_stray(self, problem: str) -> None:
        """A loop may try its model out before it trains, but not for long."""
        self._strays += 1
        if self._strays > limits.STRAY_STEPS:
            raise MupkitError(problem)

    def before_backward(self, loss: Any) -> None:
        self._pass = None
        if self.passes.is_loss(loss):
            totals, tape = self.passes.end_pass()
            if tape:
                tape.close(loss)
            self._pass, self._loss_scale = (totals, tape, loss), loss_scale(loss)

    def _begin_recording(self, tape: TrainingTape, loss: Tensor) -> None:
        if trainee := find_trainee(tape):
            self.recording = Recording(trainee, tape, loss, by_depth=self.depth is not None)
            self.passes.tracing = False
            self.seed = torch.initial_seed() if self.seed is None else self.seed
        else:
            tape.release()
            self._count_stray(
                "No torch optimizer holds the parameters that the loop runs. Updates that are "
                "written by hand, or made to separate master weights, cannot be watched."
            )

    def after_backward(self) -> None:
        ended, self._pass = self._pass, None
        if ended and ended[1]:
            self._begin_recording(ended[1], ended[2])
        if not (recording := self.recording):
            return
        if ended:
            if self._window_is_over:
                recording.pass_losses, self._window_is_over = [], False
            recording.add_pass(ended[0], float(ended[2]) / self._loss_scale)
            broken = self._loss_scale == 1 and not math.isfinite(recording.pass_losses[-1])
            if broken or recording.has_overflowed or len(recording.losses) + 1 >= self.steps:
                recording.end_step()
                self.finish(self.record())
                return
        if recording.weights.engine is None:
            recording.meter.read_gradients(self._loss_scale)
            gradients = recording.meter.gradients.values()
            self._window_is_over = not all(gradient.isfinite().all() for gradient in gradients)
        self._idle_passes += 1
        if self._idle_passes > limits.IDLE_PASSES:
            raise MupkitError(
                f"In {limits.IDLE_PASSES:,} backward passes, the loop never stepped an optimizer "
                "with finite gradients and a learning rate above zero."
            )

    def begin_step(self, step: OptimizerStep) -> None:
        if step.optimizer not in self._rates and (self.recording or step.has_closure):
            self._rates[step.optimizer] = LearningRates(step, self.audit)
            self.hooks.enter_context(self._stepped.attached(step.optimizer))

    def read_structure(self, recording: Recording) -> None:
        """Read the model once, before any update."""
        if recording.structure is None:
            self.passes.attention = recording.read_structure()

    def before_update(self, step: OptimizerStep) -> None:
        if not (recording := self.recording):
            self._count_stray(
                "The loop steps an optimizer, but never calls backward() on the scalar loss of an "
                "nn.Module. Gradients that come in any other way cannot be watched."
            )
            return
        self.read_structure(recording)
        if step.optimizer not in recording.optimizers:
            self._resumed |= step.is_resumed and not self._rates[step.optimizer].seen
        if step.optimizer not in recording.optimizers and not step.is_idle:
            recording.add_optimizer(step, self.built_lrs(step))
        if step.optimizer in recording.optimizers and not step.is_idle:
            recording.before_update(step, self._loss_scale)

    def after_update(self, step: OptimizerStep) -> None:
        if not (recording := self.recording) or step.optimizer not in self._rates:
            return
        if not step.skipped:
            self._rates[step.optimizer].seen.append(step.lrs)
            recording.meter.has_idled |= step.is_idle
        self._window_is_over = True
        if step.optimizer in recording.optimizers and not (step.skipped or step.is_idle):
            recording.end_step()
            places = places_in(step.groups, step.members, recording.weights.names)
            self._stepped.fill(places, recording.groups, recording.decays)
            recording.meter.after(len(recording.losses))
            self._idle_passes = 0

    def record(self, ending: Ending | None = None) -> RunRecord:
        assert self.recording and self.seed is not None
        self.read_structure(self.recording)
        rates = [self._rates[o] for o in self.recording.optimizers if self._rates[o].seen]
        watched = Watched(
            setup=self.recording.describe(),
            lr_boosts=tuple(self.lr_boosts),
            warming_up=any(optimizer.warming_up for optimizer in rates),
            resumed=self._resumed,
            unjudged=len(self.recording.unjudged),
            ending=ending,
        )
        return RunRecord(
            width=self.width,
            depth=self.depth,
            seed=self.seed,
            schedule=joint_schedule(rates, max(self.lr_boosts, default=1.0)) if rates else None,
            watched=watched,
            **self.recording.fields(self.passes.recorder.skipped),
        )
