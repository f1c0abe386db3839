"""See the optimizer steps of someone else's loop."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mupkit.check.observe.groups import number
from mupkit.errors import MupkitError
from mupkit.util import compat, deepspeed_compat


@dataclass
class OptimizerStep:
    """One step of one optimizer."""

    optimizer: Optimizer
    tensors: list[list[Tensor]]
    """By group, the model's parameters."""
    engine: Any = None
    """DeepSpeed's, if that takes the step."""
    has_closure: bool = False
    skipped: bool = False
    """Whether loss scaling threw the step away; known once it is over."""

    def __post_init__(self) -> None:
        self.groups = list(self.optimizer.param_groups)
        self.lrs = [number(group.get("lr")) for group in self.groups]
        """As the loop left them, before any hook of the optimizer's own."""
        # An optimizer that finds its own step size has None here.
        self.is_idle = all(group.get("lr") == 0 for group in self.groups)

    @property
    def is_resumed(self) -> bool:
        """Whether the optimizer has stepped before. DeepSpeed may take one step as it starts."""
        states = (state for state in self.optimizer.state.values() if isinstance(state, dict))
        return number(next(states, {}).get("step")) > 1

    @property
    def pending_scale(self) -> float:
        """The loss scale that GradScaler leaves to a fused optimizer to take off."""
        return number(getattr(self.optimizer, "grad_scale", None)) or 1.0


def _inner_optimizers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yield the optimizers that one holds in its attributes, and that have groups of their own."""
    own = {id(group) for group in optimizer.param_groups}
    for value in vars(optimizer).values():
        if type(value) is dict:
            value = list(value.values())
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Optimizer) and own.isdisjoint(map(id, item.param_groups)):
                yield item


def is_container(optimizer: Optimizer) -> bool:
    """Whether an optimizer leaves its settings and its steps to others."""
    if not any("lr" in group for group in optimizer.param_groups):
        return True
    inner = {p for part in _inner_optimizers(optimizer) for p in _tensors_of(part)}
    return bool(inner) and inner >= _tensors_of(optimizer)


def _tensors_of(optimizer: Optimizer) -> set[Tensor]:
    return {tensor for group in optimizer.param_groups for tensor in group["params"]}


class StepWatch:
    """Calls its own empty methods, for a subclass to fill, at each stage of an optimizer's step."""

    def __init__(self) -> None:
        self.hooks = ExitStack()
        self.is_measuring = False
        self._steps: list[OptimizerStep | None] = []
        """Those in progress. Only the outermost counts, since one optimizer may drive others."""
        self._knows_deepspeed = False
        self.yet_to_step: WeakSet[Optimizer] = WeakSet()
        """An optimizer that is put here stays until its first step, even one inside another's."""

    def begin_step(self, step: OptimizerStep) -> None:
        """Called first in a step. With a closure, as in Lightning, the passes are yet to come."""

    def before_update(self, step: OptimizerStep) -> None:
        """Called once the gradients are complete."""

    def after_update(self, step: OptimizerStep) -> None:
        """Called before any scheduler has stepped."""

    def fail(self, error: MupkitError) -> None:
        self.detach()
        raise error

    @property
    def in_step(self) -> bool:
        return self.is_measuring or bool(self._steps)

    def attach(self) -> None:
        self.hooks.enter_context(register_optimizer_step_pre_hook(self._enter))
        self.hooks.enter_context(register_optimizer_step_post_hook(self._leave))
        self.between_steps()

    def detach(self) -> None:
        self.hooks.close()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Mark the block's steps as mupkit's own, and send its errors to `fail`."""
        was_measuring, self.is_measuring = self.is_measuring, True
        try:
            with compat.outside_modes():
                yield
        except MupkitError as error:
            self.fail(error)
        finally:
            self.is_measuring = was_measuring

    def between_steps(self) -> None:
        """Catch up, at a moment when no step can be in progress but one with a closure."""
        if not self._knows_deepspeed and (engines := deepspeed_compat.engine_class()):
            self._knows_deepspeed = True
            self.hooks.enter_context(
                deepspeed_compat.wrapping_updates(engines, self._deepspeed_update)
            )
        if not any(step and step.has_closure for step in self._steps):
            self._steps.clear()  # a step that raised never reached its post-hook

    def _enter(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self.yet_to_step.discard(optimizer)
        if self.in_step:
            self._steps.append(None)
            return None
        if is_container(optimizer):
            return None
        closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)
        tensors = [group["params"] for group in optimizer.param_groups]
        step = OptimizerStep(optimizer, tensors, has_closure=callable(closure))
        self._steps.append(step)
        with self.measuring():
            self.begin_step(step)
            if not step.has_closure:
                self.before_update(step)
                return None

        def watched_closure() -> Any:
            loss = closure()
            with self.measuring():
                self.before_update(step)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def _leave(self, optimizer: Optimizer, *_: Any) -> None:
        if self._steps and (step := self._steps.pop()):
            # GradScaler leaves it to a fused optimizer to skip its own step.
            step.skipped = bool(getattr(optimizer, "found_inf", False))
            with self.measuring():
                self.after_update(step)

    def _deepspeed_update(
        self, update: Callable[..., None], engine: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Watch DeepSpeed's update as one step, though ZeRO steps its optimizer shard by shard."""
        step = OptimizerStep(*deepspeed_compat.engine_groups(engine), engine, skipped=True)

        def watched_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            step.skipped = bool(getattr(engine.optimizer, "overflow", False))
            ending.close()
            return result

        def end() -> None:
            with self.measuring():
                self.after_update(step)

        with self.measuring():
            self.begin_step(step)
            self.before_update(step)
        self._steps.append(None)
        with ExitStack() as ending, compat.wrapping(engine.optimizer, "step", watched_step):
            ending.callback(self._steps.pop)
            ending.callback(end)
            update(engine, *args, **kwargs)
