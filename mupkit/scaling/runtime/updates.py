"""See a model's updates, in any loop. An update is how the tensors moved.

Until the model trains, nothing runs in its passes or in any step. The first gradient wakes the
watch, as does a change to the model's layers. It then hears of every optimizer's step.
"""

from __future__ import annotations

import functools
import logging
import os
import weakref
from contextlib import contextmanager
from typing import Any, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mupkit.errors import MupkitError
from mupkit.scaling.runtime.rates import Stepper, steppers_of
from mupkit.scaling.runtime.samples import is_capturing, samples_of

_MOST_OTHER_STEPS = 16  # of other models, after which the watch sleeps until a gradient comes
log = logging.getLogger("mupkit")
_REGISTER = {
    "before_step": register_optimizer_step_pre_hook,
    "after_step": register_optimizer_step_post_hook,
}


class StepHooks:
    """One pair of torch's global optimizer hooks, which is there only while someone listens.

    It calls each listener's `before_step` and `after_step`, with the optimizer and its closure.
    """

    def __init__(self) -> None:
        self._listeners: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._handles: dict[str, Any] = {}
        self._running: str | None = None

    def add(self, listener: Any) -> None:
        if listener not in self._listeners:
            self._listeners[listener] = weakref.finalize(listener, self._tidy)
        for event in _REGISTER.keys() - self._handles.keys():
            hook = torch.compiler.disable(functools.partial(self._call, event))
            self._handles[event] = _REGISTER[event](hook)

    def remove(self, listener: Any) -> bool:
        """Return False if a hook must stay until this is called again, outside a step."""
        if listener in self._listeners:
            self._listeners.pop(listener).detach()
        return self._tidy()

    def _call(self, event: str, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._running = event
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        try:
            for listener in list(self._listeners):
                getattr(listener, event)(optimizer, closure)
            self._tidy()
        finally:
            self._running = None

    def _tidy(self) -> bool:
        if list(self._listeners):
            return True
        for event, handle in list(self._handles.items()):
            # While torch walks a table of hooks, only the last of them may leave it.
            if event != self._running or list(handle.hooks_dict_ref())[-1] == handle.id:
                self._handles.pop(event).remove()
        return not self._handles


step_hooks = StepHooks()


class LayerHooks:
    """Wakes a watch when one of its layers is wrapped, or gets a new tensor or layer.

    Adapters are put on in those ways. They freeze the rest, so no gradient would wake it.
    """

    def __init__(self) -> None:
        self._watches: weakref.WeakValueDictionary[int, UpdateWatch] = weakref.WeakValueDictionary()
        """By the id of each of their parameters."""
        self._handles: list[Any] = []

    def add(self, watch: UpdateWatch, parameters: Iterable[Tensor]) -> None:
        self._watches.update(dict.fromkeys(map(id, parameters), watch))
        self._handles = self._handles or [
            nn.modules.module.register_module_module_registration_hook(self._on_register),
            nn.modules.module.register_module_parameter_registration_hook(self._on_register),
        ]

    def remove(self, watch: UpdateWatch) -> None:
        for key in [key for key, other in self._watches.items() if other is watch]:
            del self._watches[key]
        while self._handles and not self._watches:
            self._handles.pop().remove()

    def _on_register(self, parent: nn.Module, name: str, added: Any) -> None:
        for layer in (parent, added):
            # Not `parameters()`, which a layer may override, or need more of its __init__ for.
            for tensor in getattr(layer, "__dict__", {}).get("_parameters", {}).values():
                watch = self._watches.get(id(tensor))
                if watch is not None and not watch.is_done:
                    watch.wake()


layer_hooks = LayerHooks()


class Update(NamedTuple):
    """What happened to a model between two looks at it. All is by parameter name."""

    samples: dict[str, tuple[Tensor, Tensor]]
    """Before and after, of the tensors that this rank holds."""
    moved: list[str]
    steppers: dict[str, Stepper]
    others: list[Stepper]
    """The groups that stepped none of the model's tensors, but perhaps master copies."""


class _GradientHook:
    """Tells a watch of one parameter's gradients, and of its end if it is replaced."""

    __torch_unserializable__ = True  # or pickling the parameter would warn

    def __init__(self, watch: UpdateWatch, name: str) -> None:
        self._watch = weakref.ref(watch)
        self._name = name

    def __call__(self, gradient: Tensor) -> None:
        watch = self._watch()
        if watch is not None and not is_capturing():
            watch.on_gradient(self._name)

    def __del__(self) -> None:
        # What `to_empty`, FSDP2 or `assign=True` put in its place has no hook.
        watch = self._watch()
        if watch is not None and watch.is_armed and watch.model is not None and not watch.is_done:
            watch.wake()


def _is_distributed() -> bool:
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_joined or os.environ.get("WORLD_SIZE", "1") != "1"


def members_of(optimizer: Any) -> dict[int, Tensor]:
    return {id(tensor): tensor for group in optimizer.param_groups for tensor in group["params"]}


class UpdateWatch:
    """Calls its own empty methods, for a subclass to fill, until it is told to leave."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.is_done = False
        self._other_steps = 0
        self._handles: list[Any] = []
        self._scaled_steps: weakref.WeakSet[Any] = weakref.WeakSet()
        # Since the last backward pass began:
        self.has_gradient: set[str] = set()
        self.stepped_by: dict[str, int] = {}
        """The id of the optimizer that moved each tensor."""
        # Of the update in progress:
        self.before: dict[str, Tensor] | None = None
        self._steppers: dict[str, Stepper] = {}
        self._others: dict[int, Stepper] = {}

    def on_any_step(self, optimizer: Any, held: dict[str, nn.Parameter]) -> None:
        """Called before the step of an optimizer, which holds these of the model's tensors."""

    def on_own_step(self, optimizer: Any, *, has_gradients: bool) -> None:
        """Called next if it holds any. `before` has samples of the weights."""

    def on_moved(self, optimizer: Any, held: dict[str, nn.Parameter]) -> None:
        """Called once it has moved them, and before `stepped_by` says so."""

    def on_update(self, update: Update) -> None:
        """Called once all optimizers have stepped, or the next pass begins. Perhaps none moved."""

    def is_muted(self) -> bool:
        return False

    @property
    def model(self) -> Any:
        return self._model()

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    def arm(self, parameters: dict[str, nn.Parameter]) -> None:
        """Hook the parameters that the model has now."""
        self.disarm()
        for name, parameter in parameters.items():
            if parameter.requires_grad and not parameter.is_inference():
                self._handles.append(parameter.register_hook(_GradientHook(self, name)))
        layer_hooks.add(self, parameters.values())
        if _is_distributed():
            self.wake()  # FSDP1 keeps the parameters, and gives their gradients to other tensors

    @property
    def is_armed(self) -> bool:
        return bool(self._handles)

    def disarm(self) -> None:
        layer_hooks.remove(self)
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()

    def wake(self) -> None:
        self._other_steps = 0
        step_hooks.add(self)

    def leave(self) -> None:
        self.is_done, self.before = True, None
        if step_hooks.remove(self):  # or the next gradient tries again
            self.disarm()

    def note_scaled_step(self, optimizer: Any) -> None:
        if hasattr(optimizer, "mup_step"):
            self._scaled_steps.add(optimizer.mup_step)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Leave on any error. A fault of the run stops it, and one of the watch is only logged."""
        try:
            yield
        except MupkitError:
            self.leave()
            raise
        except Exception as error:
            self.leave()
            log.warning("mupkit's guard could not measure this run (%r).", error)

    def on_gradient(self, name: str) -> None:
        if self.is_done or self.model is None or self.is_muted():
            self.leave()
        elif not self.has_gradient or name in self.has_gradient:
            with self._watching():
                self.wake()
                self._end_update()
            self.has_gradient = set()
            self.stepped_by = {}
        self.has_gradient.add(name)

    def _held(self, optimizer: Any) -> dict[str, nn.Parameter]:
        members = members_of(optimizer)
        parameters = self.parameters().items()
        return {name: p for name, p in parameters if id(p) in members and p.requires_grad}

    def _is_apart(self, optimizer: Any) -> bool:
        """Whether a step is none of the watch's business, such as AdamW's inside mupkit's Muon."""
        if self.model is None or (self.is_muted() and self._held(optimizer)):
            self.leave()
        self.note_scaled_step(optimizer)
        own = getattr(optimizer, "mup_step", None)
        is_driven = any(step.is_stepping for step in self._scaled_steps if step is not own)
        return self.is_done or self.is_muted() or is_driven

    def before_step(self, optimizer: Any, closure: Any) -> None:
        with self._watching():
            if self._is_apart(optimizer):
                return
            held = self._held(optimizer)
            self.on_any_step(optimizer, held)
            if any(self.stepped_by.get(name) == id(optimizer) for name in held):
                self._end_update()  # FSDP's gradients reach no hook
            if held and not self.is_done:
                if not self._steppers:
                    self.before = samples_of(self.parameters())
                self.on_own_step(optimizer, has_gradients=closure is None)

    def after_step(self, optimizer: Any, closure: Any) -> None:
        with self._watching():
            if self._is_apart(optimizer):
                return
            if not (held := self._held(optimizer)):
                self._note_other(optimizer)
                return
            # A step that was skipped moves nothing, and a container's parts have been seen already.
            unseen = {name: p for name, p in held.items() if name not in self._steppers}
            if not self._update(samples_of(unseen)).moved:
                return
            self.on_moved(optimizer, held)
            self.stepped_by.update(dict.fromkeys(held, id(optimizer)))
            by_id = {id(p): s for s in steppers_of(optimizer) for p in s.group["params"]}
            self._steppers.update({name: by_id[id(p)] for name, p in unseen.items()})
            trainable = (name for name, p in self.parameters().items() if p.requires_grad)
            if all(name in self._steppers for name in trainable):
                self._end_update()

    def _note_other(self, optimizer: Any) -> None:
        known = len(self._others)
        self._others.update(zip(map(id, optimizer.param_groups), steppers_of(optimizer)))
        self._other_steps += len(self._others) == known
        if self._other_steps > _MOST_OTHER_STEPS:
            step_hooks.remove(self)

    def _update(self, after: dict[str, Tensor]) -> Update:
        samples = {}
        for name, then in (self.before or {}).items():
            now = after.get(name)
            if now is not None and (now.shape, now.dtype) == (then.shape, then.dtype):
                samples[name] = then, now
        moved = [name for name, pair in samples.items() if not torch.equal(*pair)]
        return Update(samples, moved, self._steppers, list(self._others.values()))

    def _end_update(self) -> None:
        after = samples_of(self.parameters())
        self.on_update(self._update(after))
        self._steppers, self._others = {}, {}
        self.before = None if self.is_done else after
