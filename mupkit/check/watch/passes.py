"""See the forward passes of someone else's loop, and keep those that are trained on."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from mupkit.check.observe.activations import OutputMeter, Totals
from mupkit.check.watch.tensors import TensorWatch
from mupkit.trace.tensor_utils import tensors_in
from mupkit.trace.training_tape import TrainingTape
from mupkit.util.compat import in_backward, outside_modes

_PART_CALLS = 8  # of one of several modules, in one pass: an embedding or a tower may be shared


def key_of(module: nn.Module) -> str:
    """Return a module's label, for as long as its name is unknown."""
    return str(id(module))


class PassWatch:
    """Reads every module's output and weights, and traces passes while `tracing` is set."""

    def __init__(self, tensors: TensorWatch) -> None:
        self.tensors = tensors
        self.outputs = OutputMeter()
        self.tracing = True
        self.attention: dict[nn.Module, str] = {}
        """The operator that takes each attention's logits, once a trace has shown it."""
        self._outermost: Counter[nn.Module] = Counter()
        """The trainable modules that the loop itself has called in this pass."""
        self._tape: TrainingTape | None = None
        self._running: list[nn.Module] = []
        self._counts = False
        """Whether the outermost call in progress may be part of a training pass."""
        self._thread = threading.get_ident()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            try:
                yield
            finally:
                for module in reversed(self._running):  # Ctrl-C skips even `always_call` hooks
                    self._stop_spy(module)
                self._stop_tape()

    def _is_elsewhere(self) -> bool:
        """Whether a loader's thread, or recomputation for the backward pass, makes this call."""
        return threading.get_ident() != self._thread or in_backward()

    def _starts_over(self, module: nn.Module, args: Any) -> bool:
        """Whether a model takes new data before any backward pass, and so was only evaluated."""
        is_whole = len(self._outermost) == 1 and next(module.children(), None) is not None
        takes_data = all(tensor.grad_fn is None for tensor in tensors_in(args))
        return takes_data and self._outermost[module] >= (1 if is_whole else _PART_CALLS)

    def _begin_call(self, module: nn.Module, args: Any) -> None:
        """Decide whether a call that the loop itself makes may be part of a training pass."""
        # A model on the meta device only counts FLOPs.
        self._counts = torch.is_grad_enabled() and not any(p.is_meta for p in module.parameters())
        if self._counts and not any(p.requires_grad for p in module.parameters()):
            # A teacher or a transform makes data. A loss or a frozen readout goes on with the pass.
            self._counts = bool(self._outermost) and any(t.requires_grad for t in tensors_in(args))
        elif self._counts:
            if self._starts_over(module, args):
                self.end_pass()
            if not self._outermost:
                self.tensors.new_pass()
            self._outermost[module] += 1
        if self._counts and self.tracing and self._tape is None:
            torch.clear_autocast_cache()  # a cached cast would hide its parameter
            self._tape = TrainingTape(self.tensors.original_of)
            self._tape.start()
        if self._tape:
            self._tape.paused = not self._counts

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._is_elsewhere():
            return
        if not self._running:
            self._begin_call(module, args)
        self._running.append(module)
        if self._counts and self._tape:
            self._tape.enter_module("", module, args)
        if self._counts and module in self.attention:
            self.outputs.start_spy(key_of(module), self.attention[module])

    def _stop_spy(self, module: nn.Module) -> None:
        if self._counts and module in self.attention:
            self.outputs.stop_spy()

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_elsewhere() or not self._running:
            return
        self._stop_spy(self._running.pop())
        if self._counts:
            if self._tape:
                self._tape.leave_module(module, args, output)
                self._tape.paused = True
            with outside_modes():
                self.tensors.look_at(module)
            self.outputs.on_output(key_of(module), module, args, output)
        if self._tape:
            self._tape.paused = bool(self._running) and not self._counts

    def _stop_tape(self) -> TrainingTape | None:
        tape, self._tape = self._tape, None
        if tape:
            tape.stop()
        return tape

    @property
    def is_complete(self) -> bool:
        """Whether a backward pass that starts now would end a training pass."""
        return bool(self._outermost) and not (self._running or self._is_elsewhere())

    def end_pass(self) -> tuple[Totals, TrainingTape | None]:
        """Return the outputs' sizes since the last call, and the tape if there is one."""
        tape = self._stop_tape()
        self._outermost.clear()
        return self.outputs.collect(), tape
