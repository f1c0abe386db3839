"""Hold the first updates of a real run to its model's plan."""

import math
import warnings
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit import limits, names
from mupkit.check.arguments import positive
from mupkit.check.observe.groups import read_group
from mupkit.check.observe.updates import UpdateMeter
from mupkit.check.records import Behaviour, GroupReading, Update
from mupkit.check.watch.copies import probe_copy
from mupkit.check.watch.gradients import clipping, loss_scale, pending_scale
from mupkit.check.watch.model import LiveWeights
from mupkit.check.watch.steps import OptimizerStep, StepWatch
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.experiment.planned_steps import TensorStep, advice, departures
from mupkit.scaling import fresh_init, patch
from mupkit.scaling.groups import TUNED_LR
from mupkit.scaling.live import read_live
from mupkit.scaling.optimizers import lr_divisors
from mupkit.scaling.rules import OPTIMIZERS, matrix_shape

_ROUNDING_MARGIN = 8.0  # so that rounding moves a measured step by 6% at most
_LEAST_ENTRIES = 16  # in a smaller tensor, decay does not average out
_LEAST_UNDAMPED = 0.5  # where eps leaves less of a step, decay may outweigh it
_NEWTON_SCHULZ = 0.6, 1.4  # it leaves the top singular value between 0.7 and 1.2, in bf16


class _Guard(StepWatch):
    """A step is the group's `lr` times what the optimizer makes of it, which is measured once.

    Only a fresh optimizer's first step shows that: later ones carry the earlier gradients.
    """

    def __init__(self, model: nn.Module, steps: int) -> None:
        super().__init__()
        self.model, self.steps = model, steps
        self._weights: LiveWeights | None = None
        self._groups: dict[str, GroupReading] = {}
        self._behaviours: dict[str, Behaviour] = {}
        self._stepped: set[Optimizer] = set()
        self._gains: dict[str, float] = {}
        self._taken: dict[str, TensorStep] = {}
        """Of the tensors that have stepped since the last backward pass."""
        self._lrs: list[float] = []
        self._meter: UpdateMeter | None = None
        self._loss_scale, self._updates, self._other_steps = 1.0, 0, 0

    def uncompiled(self, hook: Callable[..., Any]) -> Any:
        return torch.compiler.disable(hook)

    def _listed(self, tensors: Iterable[str]) -> str:
        return names.summarize(tensors, self._live.parameters)

    def _is_ours(self, step: OptimizerStep) -> bool:
        parameters = set(self.model.parameters())
        return any(parameter in parameters for group in step.members for parameter in group)

    def _begin(self, step: OptimizerStep) -> LiveWeights:
        """Only now, since sharding replaces parameters, and a trainer may initialize them."""
        live = read_live(self.model)
        live.require_rules()
        held = set((step.engine or self.model).parameters())  # a pipeline's stage holds only some
        parameters = {name: p for name, p in live.parameters.items() if p in held}
        self._live = live._replace(parameters=parameters)
        weights = LiveWeights(self.model, parameters)
        weights.engine = step.engine
        if step.is_resumed:
            return weights
        if patch.init_is_pending(self.model):
            raise MupkitError("The model was built on meta, and mupkit.rescale_init never ran.")
        if changed := fresh_init.departures(self.model, self._live, weights.weight):
            raise MupkitError(
                f"The init of {self._listed(changed)} departs from the plan: it lacks the std that "
                "muP asks for. Move that init into build, or call mupkit.rescale_init after it. "
                "Load a checkpoint with load_state_dict."
            )
        return weights

    def _trainable_outside(self, tensors: Container[str]) -> list[str]:
        parameters = self._live.parameters.items()
        return [name for name, p in parameters if p.requires_grad and name not in tensors]

    def before_backward(self, loss: Any) -> None:
        self._loss_scale = loss_scale(loss) if isinstance(loss, Tensor) else 1.0
        if self._taken:
            self._taken, self._updates = {}, self._updates + 1
        if self._weights and self._updates >= self.steps:
            self.detach()
            if left_out := self._trainable_outside(self._groups):
                raise MupkitError(
                    f"No optimizer steps {self._listed(left_out)}. Add it to one, or set "
                    "requires_grad=False."
                )

    def begin_step(self, step: OptimizerStep) -> None:
        divisors = lr_divisors(step.optimizer)
        self._lrs = [lr / divisor for lr, divisor in zip(step.lrs, divisors, strict=True)]

    def before_update(self, step: OptimizerStep) -> None:
        self._meter = None
        if not self._is_ours(step):
            self._other_steps += 1
            if self._other_steps == limits.STRAY_STEPS and not self._weights:
                message = (
                    "mupkit.guard has checked nothing: the optimizer that steps holds none of this "
                    "model's parameters. A copy of the model, or of its weights, is being trained."
                )
                warnings.warn(message, MupkitWarning, stacklevel=2)
            return
        weights = self._weights = self._weights or self._begin(step)
        members = weights.names_in(step.members)
        if step.optimizer not in self._stepped:
            self._behaviours |= probe_copy(step, weights.names)
            for index, group in enumerate(step.groups):
                self._groups |= dict.fromkeys(members[index], read_group(index, group))
            self._stepped.add(step.optimizer)
        if not (step.optimizer.state or step.is_idle):
            held = {name for group in members for name in group}
            self._meter = UpdateMeter(weights, self._groups, self._behaviours, _ROUNDING_MARGIN)
            self._meter.read_gradients(self._loss_scale if step.engine else pending_scale(step))
            self._meter.before(held, clipping(self._meter, step, held, self._loss_scale))

    def _measure_gain(self, name: str, update: Update, lr: float, group: dict[str, Any]) -> None:
        behaviour, tensor = self._behaviours[name], self._live.plan.tensors[name]
        is_clear = update.resolved and update.damping > _LEAST_UNDAMPED
        if is_clear and lr and math.prod(tensor.shape) >= _LEAST_ENTRIES:
            rule, (low, high) = OPTIMIZERS[behaviour.update_model], _NEWTON_SCHULZ
            matrices = matrix_shape(tensor.shape, tensor.is_stack)
            gain = update.lr / (lr * rule.shape_factor(tensor.role, matrices, group))
            self._gains[name] = 1.0 if behaviour.model.spectral and low < gain < high else gain

    def after_update(self, step: OptimizerStep) -> None:
        if not self._weights or step.optimizer not in self._stepped or step.skipped or step.is_idle:
            return
        meter, self._meter = self._meter, None
        if meter:
            meter.after(1)
        members = self._weights.names_in(step.members)
        for group, held, lr in zip(step.groups, members, self._lrs, strict=True):
            base_lr = group.get(TUNED_LR, group.get("base_lr")) if "width_mult" in group else None
            for name in filter(self._behaviours.__contains__, held):
                if kind := group.get("step_rule"):  # mupkit has measured this class's steps already
                    self._taken[name] = TensorStep(lr, 1.0, 1 / group["width_mult"], base_lr, kind)
                    continue
                if self._behaviours[name].update_model not in OPTIMIZERS:
                    raise MupkitError(
                        f"{type(step.optimizer).__name__} steps {name} as SOAP does, and its "
                        "groups are not mupkit's. Use make_optimizer or param_groups."
                    )
                if meter and name in meter.updates:
                    self._measure_gain(name, meter.updates[name], lr, group)
                family = self._behaviours[name].update_model
                factor = self._live.plan.lr_factor(name, OPTIMIZERS[family], group)
                self._taken[name] = TensorStep(lr, self._gains.get(name), factor, base_lr, family)
        if off := departures(self._taken):
            worst = next(iter(off))
            raise MupkitError(
                f"The step of {self._listed(n for n in self._weights.parameters if n in off)} "
                f"departs from the plan: in update {self._updates + 1}, {worst} has "
                f"{off[worst]:.3g} times its planned learning rate, next to the other tensors. "
                + advice(worst, self._taken)
            )
        is_done = self._updates + 1 >= self.steps and not self._trainable_outside(self._taken)
        if is_done and self.may_detach_in_step:
            self.detach()


def guard(model: nn.Module, steps: int = 3) -> None:
    """Watch a patched model's first updates, and raise from one that departs from its plan.

    Call it at any time before training, on every rank. It changes nothing, and then removes itself.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped, compiled or sharded.
        steps: How many updates to watch. Those at a learning rate of zero do not count.

    Returns:
        Nothing.

    Raises:
        MupkitError: At once, if the model has no plan. From the loop's `step()`, if a tensor's init
            or step is not the planned one; the message names it.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> mupkit.guard(model)
        >>> ordinary = torch.optim.AdamW(model.parameters())
        >>> model(torch.randn(16, 8)).square().mean().backward()
        >>> ordinary.step()
        Traceback (most recent call last):
        mupkit.errors.MupkitError: The step of 1.weight departs from the plan: ... has 4 times ...
    """
    if not isinstance(model, nn.Module):
        raise MupkitError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    _Guard(patch.patched_root(model), positive(steps, "steps")).attach()
