"""The guard: watch a model's first updates, raise if they are not muP's, and then leave.

Until a model trains, it has only a hook on each parameter. The first gradient wakes its guard,
which then hears of every optimizer's step. An update is how the tensors moved.
"""

from __future__ import annotations

import logging
import math
import os
import weakref
from contextlib import contextmanager
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor, nn

from mupkit.errors import MupkitError
from mupkit.scaling.optim.clipping import ClippingTest
from mupkit.scaling.optim.rates import Factors, Stepper, cause, judge, read_rate, steppers_of
from mupkit.scaling.optim.samples import sample, samples_of
from mupkit.scaling.optim.step import frozen_members
from mupkit.scaling.optim.step_hooks import step_hooks

_MOST_IDLE_PASSES = 4096  # that move no weight, as in a warm-up or under gradient accumulation
_MOST_OTHER_STEPS = 16  # of other models, after which the guard sleeps until a gradient comes
_log = logging.getLogger("mupkit")


class _GradientHook:
    """Tells a guard of one parameter's gradients, and of its end if it is replaced."""

    __torch_unserializable__ = True  # or pickling the parameter would warn

    def __init__(self, guard: Guard, name: str) -> None:
        self._guard, self._name = weakref.ref(guard), name

    def __call__(self, gradient: Tensor) -> None:
        guard = self._guard()
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if guard is not None and not is_capturing:
            guard.on_gradient(self._name)

    def __del__(self) -> None:
        # What `to_empty`, FSDP2 or `assign=True` put in its place has no hook.
        guard = self._guard()
        if guard is not None and guard.is_armed and guard.model is not None and not guard.is_done:
            guard.wake()


def _is_distributed() -> bool:
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_joined or os.environ.get("WORLD_SIZE", "1") != "1"


def _members(optimizer: Any) -> dict[int, Tensor]:
    return {id(tensor): tensor for group in optimizer.param_groups for tensor in group["params"]}


class Guard:
    """Holds one model's first `steps` updates to a plan, which a subclass knows.

    A guard that `is_strict` stays for all of them, and wants every tensor to be stepped.
    """

    def __init__(self, model: nn.Module, steps: int, is_strict: bool) -> None:
        self._model, self.steps, self.is_strict = weakref.ref(model), steps, is_strict
        self.is_resumed = self.has_optimizer_state = self.is_done = self._has_verified = False
        self.updates = self._idle_passes = self._other_steps = 0
        self._handles: list[Any] = []
        self._names: dict[int, str] = {}
        """By id, each tensor that is or was the model's."""
        self._optimizers: set[int] = set()
        self._scaled_steps: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_measured: dict[str, bool] = {}
        self.gaps: list[str] = []
        """What could not be verified of the weights."""
        self._clipping = ClippingTest()
        # Since the last backward pass began:
        self._has_gradient: set[str] = set()
        self._stepped_by: dict[str, tuple[int, bool]] = {}
        """The optimizer's id, and whether it took the tensor on as a frozen one."""
        # Of the update in progress:
        self._before: dict[str, Tensor] | None = None
        self._steppers: dict[str, Stepper] = {}
        self._others: dict[int, Stepper] = {}
        """The groups that stepped none of the model's tensors, but perhaps master copies."""

    def verify(self, weights: dict[str, Tensor]) -> None:
        """Raise unless the model's tensors, of which these are samples, are the plan's."""
        raise NotImplementedError

    def factors(self) -> dict[str, Factors]:
        """Return the plan's, by the names that the model's parameters have now."""
        raise NotImplementedError

    def absorbed(self) -> dict[Tensor, float]:
        """Return the multiplier that is folded into each parameter."""
        raise NotImplementedError

    def is_muted(self) -> bool:
        return False

    def listed(self, tensors: Iterable[str]) -> str:
        return ", ".join(tensors)

    @property
    def model(self) -> Any:
        return self._model()

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    def arm(self, parameters: dict[str, nn.Parameter]) -> None:
        """Hook the parameters that the model has now."""
        self.disarm()
        for name, parameter in parameters.items():
            self._names[id(parameter)] = name
            if parameter.requires_grad and not parameter.is_inference():
                self._handles.append(parameter.register_hook(_GradientHook(self, name)))
        if _is_distributed():
            self.wake()  # FSDP1 keeps the parameters, and gives their gradients to other tensors

    @property
    def is_armed(self) -> bool:
        return bool(self._handles)

    def disarm(self) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()

    def wake(self) -> None:
        self._other_steps = 0
        step_hooks.add(self)

    def note_load(self, gaps: list[str]) -> None:
        """The weights are a checkpoint's from here on, and did not move by an update."""
        self.is_resumed, self._before, self.gaps = True, None, gaps

    def leave(self) -> None:
        self.is_done, self._before = True, None
        if step_hooks.remove(self):  # or the next gradient tries again
            self.disarm()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Only a fault of the run may stop it. One of the guard's own must not."""
        if self.is_done or self.model is None or self.is_muted():
            self.leave()
        try:
            yield
        except MupkitError:
            self.leave()
            raise
        except Exception as error:
            self.leave()
            _log.warning("mupkit's guard could not measure this run (%r).", error)

    def on_gradient(self, name: str) -> None:
        if self.is_done or not self._has_gradient or name in self._has_gradient:
            with self._watching():
                if not self.is_done:
                    self.wake()
                    self._end_update()
            self._has_gradient, self._stepped_by = set(), {}
        self._has_gradient.add(name)

    def before_step(self, optimizer: Any, closure: Any) -> None:
        with self._watching():
            if self.is_done or self._is_driven(optimizer):
                return
            held = self._held(optimizer)
            self._require_current_tensors(optimizer)
            if id(optimizer) not in self._optimizers and (held or self._has_gradient):
                self._note_optimizer(optimizer)
            if any(self._stepped_by.get(name, (0,))[0] == id(optimizer) for name in held):
                self._end_update()  # FSDP's gradients reach no hook
            if self.is_done or not held:
                return
            if not self._steppers:
                self._before = samples_of(self.parameters())
                # A step at a rate of zero may only make the state that a checkpoint then fills.
                if any(group.get("lr", 0) != 0 for group in optimizer.param_groups):
                    self._verify()
            if closure is None:
                self._read_clipping(steppers_of(optimizer))

    def after_step(self, optimizer: Any, closure: Any) -> None:
        with self._watching():
            if self.is_done or self._is_driven(optimizer):
                return
            if not (held := self._held(optimizer)):
                self._note_other(optimizer)
                return
            # A step that was skipped moves nothing, and a container's parts have been seen already.
            unseen = {name: p for name, p in held.items() if name not in self._steppers}
            if not self._moved(samples_of(unseen)):
                return
            self._require_one_stepper(optimizer, held)
            steppers = steppers_of(optimizer)
            self._read_clipping(steppers)
            by_id = {id(p): stepper for stepper in steppers for p in stepper.group["params"]}
            self._steppers.update({name: by_id[id(p)] for name, p in unseen.items()})
            if all(name in self._steppers or not p.requires_grad for name, p in self._items()):
                self._end_update()

    def _items(self) -> Iterable[tuple[str, nn.Parameter]]:
        return self.parameters().items()

    def _held(self, optimizer: Any) -> dict[str, nn.Parameter]:
        members = _members(optimizer)
        return {name: p for name, p in self._items() if id(p) in members and p.requires_grad}

    def note_scaled_step(self, optimizer: Any) -> None:
        if hasattr(optimizer, "mup_step"):
            self._scaled_steps.add(optimizer.mup_step)

    def _is_driven(self, optimizer: Any) -> bool:
        """Whether this step is part of a scaled one, as AdamW's is of mupkit's Muon."""
        self.note_scaled_step(optimizer)
        own = getattr(optimizer, "mup_step", None)
        return any(step.is_stepping for step in self._scaled_steps if step is not own)

    def _note_optimizer(self, optimizer: Any) -> None:
        """See whether it resumes. DeepSpeed may have taken one step as it started."""
        self._optimizers.add(id(optimizer))
        state = next(iter(optimizer.state.values()), None)
        if isinstance(state, dict) and float(state.get("step", 0)) > 1:
            self.is_resumed = self.has_optimizer_state = True

    def _note_other(self, optimizer: Any) -> None:
        known = len(self._others)
        self._others.update(zip(map(id, optimizer.param_groups), steppers_of(optimizer)))
        self._other_steps += len(self._others) == known
        if self._other_steps > _MOST_OTHER_STEPS:
            step_hooks.remove(self)

    def _read_clipping(self, steppers: Iterable[Stepper]) -> None:
        if any(stepper.is_proportional for stepper in steppers):
            self._clipping.read(self.absorbed())

    def _require_current_tensors(self, optimizer: Any) -> None:
        members = _members(optimizer)
        former = {self._names.get(key) for key, tensor in members.items() if tensor.grad is None}
        left_out = (
            name for name, p in self._items() if id(p) not in members and p.grad is not None
        )
        if stale := [name for name in left_out if name in former]:
            raise MupkitError(
                f"The optimizer holds a former {self.listed(stale)}, which was replaced, resized "
                "or sharded after the optimizer was made. Make the optimizer after that change."
            )

    def _require_one_stepper(self, optimizer: Any, held: dict[str, nn.Parameter]) -> None:
        """Freezing is also how a model is divided between two optimizers."""
        carried = {id(p) for group in optimizer.param_groups for p, _ in frozen_members(group)}
        twice = []
        for name, parameter in held.items():
            earlier, was_carried = self._stepped_by.get(name, (id(optimizer), False))
            if earlier != id(optimizer) and (was_carried or id(parameter) in carried):
                twice.append(name)
            self._stepped_by[name] = id(optimizer), id(parameter) in carried
        if twice:
            raise MupkitError(
                f"Two optimizers step {self.listed(twice)}: that of make_optimizer takes up a "
                "frozen tensor once it is unfrozen. Leave it out of groups=, and pass partial=True."
            )

    def _pairs(self, after: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        before = self._before or {}
        pairs = {name: (before[name], now) for name, now in after.items() if name in before}
        return {
            n: (a, b) for n, (a, b) in pairs.items() if (a.shape, a.dtype) == (b.shape, b.dtype)
        }

    def _moved(self, after: dict[str, Tensor]) -> list[str]:
        return [name for name, pair in self._pairs(after).items() if not torch.equal(*pair)]

    def _verify(self) -> None:
        if not self._has_verified:
            self.verify(self._before or {})
            self._has_verified = True

    def _end_update(self) -> None:
        """Judge how the tensors have moved since `_before`, if they have."""
        after = samples_of(self.parameters())
        moved = self._moved(after)
        self._clipping.end_update(has_moved=bool(moved))
        if moved:
            self.updates += 1
            steppers = self._steppers or self._master_steppers()
            self._judge(self._pairs(after), moved, steppers)
            if self.updates >= self.steps or self._is_settled(steppers):
                self._finish()
        elif self._idle_passes > _MOST_IDLE_PASSES:
            self._finish()
        self._idle_passes += not moved
        self._steppers, self._others = {}, {}
        self._before = None if self.is_done else after

    def _master_steppers(self) -> dict[str, Stepper]:
        """Return what stepped master copies, if it does not matter which group held which."""
        others = list(self._others.values())
        if any(other.is_proportional for other in others):
            self._clipping.is_blind |= any(factor != 1 for factor in self.absorbed().values())
        scaled = [other for other in others if other.is_scaled]
        if scaled or len({(other.class_name, other.lr) for other in others}) == 1:
            return dict.fromkeys(self._has_gradient, (scaled or others)[0])
        return {}

    def _judge(
        self,
        pairs: dict[str, tuple[Tensor, Tensor]],
        moved: list[str],
        steppers: dict[str, Stepper],
    ) -> None:
        if self._steppers or self._others:
            self._verify()
        parameters, factors, rates = self.parameters(), self.factors(), {}
        for name in factors.keys() & {*moved, *steppers}:
            stepper = steppers.get(name)
            is_elsewhere = name not in pairs  # another rank holds all of it
            is_scaled_copy = not self._steppers and stepper is not None and stepper.is_scaled
            self._is_measured.setdefault(name, is_elsewhere or is_scaled_copy)
            if not (is_elsewhere or is_scaled_copy):
                gradient = sample(parameters[name].grad)
                if rate := read_rate(*pairs[name], gradient, stepper, factors[name]):
                    rates[name] = rate
        if rates:
            self._verify()
        excesses = judge(rates)
        self._is_measured.update(dict.fromkeys(excesses, True))
        if off := [name for name in parameters if excesses.get(name, 1) != 1]:
            worst = max(off, key=lambda name: abs(math.log(excesses[name])))
            raise MupkitError(
                f"The step of {self.listed(off)} departs from the plan: in update {self.updates}, "
                f"{worst} has {excesses[worst]:.3g} times its planned learning rate, next to the "
                f"other tensors. {cause(rates[worst].stepper)}"
            )

    def _is_settled(self, steppers: dict[str, Stepper]) -> bool:
        """No scheduler can undo a scaled step, so one update of it shows all that there is."""
        is_scaled = bool(steppers) and all(stepper.is_scaled for stepper in steppers.values())
        was_frozen = any(is_carried for _, is_carried in self._stepped_by.values())
        needs_more = self.is_strict or self._clipping.is_needed or was_frozen
        return is_scaled and self._has_gradient <= steppers.keys() and not needs_more

    def _finish(self) -> None:
        self.leave()
        names = [n for n in self.parameters() if n in self._has_gradient or n in self._is_measured]
        left_out = [name for name in names if name not in self._is_measured]
        if left_out and self.is_strict and self._steppers:
            raise MupkitError(
                f"No optimizer steps {self.listed(left_out)}. Add it to one, or set "
                "requires_grad=False."
            )
        gaps = [*self.gaps] if self._has_verified else ["the init"]
        if unmeasured := [name for name in names if not self._is_measured.get(name)]:
            gaps.append(f"the step of {self.listed(unmeasured)}")
        if self._clipping.is_blind:
            gaps.append("the clipping, which under SGD must be by mupkit.clip_grad_norm_")
        if gaps:
            _log.warning("mupkit's guard saw no fault, but could not verify %s.", "; ".join(gaps))
        else:
            what = "ties and steps" if self.is_resumed else "ties, init and steps"
            _log.info("muP verified: the %s of %d tensors.", what, len(names))
