"""Keep what someone else's optimizers hold and do: their settings, kind, rates and tensors."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from mupkit.check.observe.groups import SteppedSettings, find_members, number, read_groups
from mupkit.check.records import Behaviour, GroupReading
from mupkit.check.watch.learning_rates import LearningRates
from mupkit.check.watch.optimizer_copy import probe_copy
from mupkit.check.watch.steps import OptimizerStep, is_container
from mupkit.check.watch.tensors import copy_to_cpu
from mupkit.errors import MupkitError, describe
from mupkit.trace.tensor_utils import widened
from mupkit.util import deepspeed_compat, sharding_compat


@dataclass
class Stepped:
    """What one step did with one of the optimizer's tensors, or with a part of one."""

    built: GroupReading
    """Its group, before any schedule."""
    settings: GroupReading | None
    """Its group, inside the step."""
    behaviour: Behaviour | None
    before: Tensor
    after: Tensor
    gradient: Tensor | None
    """As the optimizer took it, reduced and clipped. These three are flat."""


@dataclass
class WatchedOptimizer:
    rates: LearningRates
    is_resumed: bool
    group_count: int = 0
    groups: dict[str, GroupReading] = field(default_factory=dict)
    behaviours: dict[str, Behaviour] = field(default_factory=dict)
    """Both by `_key_of` each tensor, from the first step that is not idle."""
    probe_error: Exception | None = None


@dataclass
class TakenStep:
    step: OptimizerStep
    watched: WatchedOptimizer
    tensors: dict[Tensor, Stepped]
    """Empty if the step was idle or thrown away."""
    keeps_idle_state: bool = False
    """It was idle, and its gradients stay in the optimizer's momentum."""


def _key_of(tensor: Tensor) -> str:
    return str(id(tensor))


def _keys(step: OptimizerStep) -> dict[Tensor, str]:
    """Return the step's tensors. Sharding leaves a rank some without entries."""
    tensors = (tensor for group in step.tensors for tensor in group)
    return {
        tensor: _key_of(tensor) for tensor in tensors if 0 not in sharding_compat.full_shape(tensor)
    }


def _value(step: OptimizerStep, tensor: Tensor) -> Tensor:
    whole = tensor if step.engine is None else deepspeed_compat.master_weight(step.engine, tensor)
    return copy_to_cpu(whole).flatten()


def _gradient(step: OptimizerStep, tensor: Tensor) -> Tensor | None:
    if step.engine is not None or tensor.grad is None:  # DeepSpeed clips out of sight
        return None
    return widened(copy_to_cpu(tensor.grad)).flatten() / step.pending_scale


class OptimizerWatch:
    """Follows every optimizer, since it is only known after a step which of them hold the model."""

    def __init__(self, audit: bool, schedule_steps: int | None) -> None:
        self.audit, self.schedule_steps = audit, schedule_steps
        self.hooks = ExitStack()
        self.built_with = WeakIdKeyDictionary()
        """By tensor, the `lr` that its group came with, if it was built in the watcher's sight."""
        self._watched: dict[Optimizer, WatchedOptimizer] = {}
        self._settings = SteppedSettings()
        self._held: dict[Tensor, tuple[Tensor, Tensor | None]] = {}

    def add_group(self, add: Callable[..., None], optimizer: Optimizer, param_group: Any) -> None:
        """Add a group to an optimizer, and note the `lr` that it came with."""
        add(optimizer, param_group)
        group = optimizer.param_groups[-1]
        if not is_container(optimizer):
            for tensor in group["params"]:
                self.built_with[tensor] = number(group.get("lr"))

    def built_lrs(self, step: OptimizerStep) -> list[float]:
        """Return each group's `lr` before any schedule wrote to it, so far as that is known."""
        lrs = []
        for group, tensors, lr in zip(step.groups, step.tensors, step.lrs, strict=True):
            built = self.built_with.get(tensors[0]) if tensors else None
            lrs.append(number(group.get("initial_lr")) or built or lr)
        return lrs

    def begin(self, step: OptimizerStep) -> None:
        if step.optimizer not in self._watched:
            built = max(self.built_lrs(step))
            rates = LearningRates(step, self.audit, self.schedule_steps, built)
            self._watched[step.optimizer] = WatchedOptimizer(rates, step.is_resumed)
            self.hooks.enter_context(self._settings.attached(step.optimizer))

    def _read_and_probe(self, step: OptimizerStep, watched: WatchedOptimizer) -> None:
        built = [g | {"lr": lr} for g, lr in zip(step.groups, self.built_lrs(step), strict=True)]
        keys = _keys(step)
        watched.groups = read_groups(find_members(built, step.tensors, keys))
        watched.group_count = len(built)
        try:
            watched.behaviours = probe_copy(step, keys)
        except Exception as error:  # the optimizer itself may be sound, or not the model's
            watched.probe_error = error

    def before(self, step: OptimizerStep) -> None:
        """Keep the tensors that a step is about to change, with their gradients."""
        if step.is_idle:
            return
        watched = self._watched[step.optimizer]
        if not watched.groups:
            self._read_and_probe(step, watched)
        self._held = {t: (_value(step, t), _gradient(step, t)) for t in _keys(step)}

    def after(self, step: OptimizerStep) -> TakenStep:
        watched = self._watched[step.optimizer]
        held, self._held = self._held, {}
        if step.skipped:
            return TakenStep(step, watched, {})
        watched.rates.seen.append(step.lrs)
        settings = self._settings.of(find_members(step.groups, step.tensors, _keys(step)))
        tensors = {}
        for tensor, (before, gradient) in held.items():
            if built := watched.groups.get(key := _key_of(tensor)):
                behaviour, after = watched.behaviours.get(key), _value(step, tensor)
                tensors[tensor] = Stepped(
                    built, settings.get(key), behaviour, before, after, gradient
                )
        return TakenStep(step, watched, tensors, step.is_idle and bool(step.optimizer.state))


def probe_problem(taken: TakenStep) -> str | None:
    """Return why an optimizer's kind is unknown, if it is. Raise if that kind cannot be judged."""
    error = taken.watched.probe_error
    if isinstance(error, MupkitError):
        raise error
    if error is None:
        return None
    return (
        f"A copy of {type(taken.step.optimizer).__name__} could not take a step on made-up "
        f"gradients, so its kind is unknown ({describe(error)})"
    )
