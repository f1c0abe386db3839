"""Record one forward pass as a graph of ATen operators."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mupkit.errors import MupkitError
from mupkit.trace import undispatched
from mupkit.trace.device import device_of, in_precision
from mupkit.trace.fused_attention import is_fused_attention
from mupkit.trace.graph import Call, Op, Value, connect, mark_outputs
from mupkit.trace.state import hookable_modules, preserve_model_state
from mupkit.trace.tensor_utils import leaves, tensors_in
from mupkit.util.compat import (
    HigherOrderOperator,
    OperatorMode,
    base_of,
    is_entered,
    is_in_place,
    wrapping_functions,
    written_arguments,
)

_NEARBY = 4  # operators


class UntraceableError(MupkitError):
    """A model cannot be traced, and no other input would help."""


def is_constant(parameter: Tensor) -> bool:
    """Whether a parameter is one frozen number, which acts as a multiplier."""
    return parameter.numel() == 1 and not parameter.requires_grad


def _rerun(apply: Callable[..., Any], positions: list[int], *args: Any, **kwargs: Any) -> Any:
    results = tensors_in(apply(*args, **kwargs))
    return [results[position] for position in positions]


def _allocation_of(value: Value) -> Op | None:
    """Return the `empty` that made a tensor, if nothing has written to it."""
    op = value.producer
    if op and op.name == "detach":  # a factory's result passes through one
        op = op.inputs[0].producer
    return op if op and op.name == "empty" else None


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    if any(type(t) is not Tensor or t.layout != torch.strided for t in (first, second)):
        return False
    return first.shape == second.shape and first.data_ptr() == second.data_ptr() != 0


class Tape(OperatorMode):
    """The operators and module calls of a forward pass, in order."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.calls: list[Call] = []
        self.parameters = dict(model.named_parameters())
        self.buffers = {id(buffer) for buffer in model.buffers()}
        self.outputs: list[Value] = []
        """What the model returned, in every pass."""
        self.pass_ends: list[int] = []
        """For each pass, the number of operators recorded by its end."""
        self._values = {
            id(p): Value(p, weight=name)
            for name, p in self.parameters.items()
            if not is_constant(p)
        }
        self._running = self._finished = Call("", model, None, None, 0)
        self._wrappers = ExitStack()

    def _entered(self) -> AbstractContextManager[Any]:
        return self

    def start(self) -> None:
        self._wrappers.enter_context(wrapping_functions(self._call_function))
        self._wrappers.enter_context(self._entered())

    def stop(self) -> None:
        self._wrappers.close()

    def _value(self, tensor: Tensor) -> Value:
        # A value keeps its tensor alive, so an id is never reused.
        if id(tensor) not in self._values:
            self._values[id(tensor)] = Value(tensor)
        value = self._values[id(tensor)]
        if not (value.active or value.consumers) and (op := _allocation_of(value)):
            self._follow_assignment(tensor, op.index)
        return self._values[id(tensor)]

    def _follow_assignment(self, tensor: Tensor, since: int) -> None:
        """Record Megatron-LM's `empty.data = x.data`, which runs no operator, as an alias of x."""
        for op in self.ops[max(0, since - _NEARBY) :][: 2 * _NEARBY]:
            for source in op.outputs:
                if source.active and _is_same_memory(source.tensor, tensor):
                    alias = torch.ops.aten.alias.default
                    copy = Op(len(self.ops), alias, (source.tensor,), {}, [source], self._running)
                    self._append(copy, [tensor])
                    return

    def _append(self, op: Op, written: list[Tensor]) -> None:
        self.ops.append(op)
        op.outputs = [Value(tensor, op) for tensor in written]
        self._values.update((id(value.tensor), value) for value in op.outputs)
        connect(op)

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(operator, HigherOrderOperator) and not is_fused_attention(operator):
            raise UntraceableError(
                f"{self._running.name or 'The model'} calls {operator.name()}, which cannot be "
                "traced. Check or parametrize a build without it; "
                "apply_plan carries its plan over."
            )
        if torch.is_inference_mode_enabled() and hasattr(operator, "decompose"):
            # There `linear` and its like arrive whole, and not as the matmuls that they are.
            with self:
                result = operator.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        read = tensors_in((args, kwargs))
        result = operator(*args, **kwargs)
        written = tensors_in(result)
        if is_in_place(operator):
            if operator.namespace != "aten" and not written:  # a kernel that fills its argument
                written = tensors_in(written_arguments(operator, args, kwargs))
            bases = [base_of(tensor) for tensor in written if base_of(tensor) is not tensor]
            read, written = read + bases, written + bases
        inputs = list(dict.fromkeys(self._value(tensor) for tensor in read))
        op = Op(len(self.ops), operator, args, kwargs, inputs, self._running)
        # These take only a shape from their argument, so no data flows through them.
        if op.name.endswith("_like") or op.name.startswith("new_"):
            op.inputs = []
        self._append(op, written)
        return result

    def _is_recording(self, args: Any) -> bool:
        return is_entered(self)

    def _call_function(self, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run an `autograd.Function`. If its results follow from no argument, record a kernel."""
        if not self._is_recording(args):
            return apply(*args, **kwargs)
        start = len(self.ops)
        read = tensors_in((args, kwargs))
        inputs = list(dict.fromkeys(map(self._value, read)))
        result = apply(*args, **kwargs)
        returned = [self._value(tensor) for tensor in tensors_in(result)]
        if inputs and (cut := undispatched.cut_off(returned, inputs, start)):
            kernel = undispatched.Kernel(partial(_rerun, apply, cut))
            op = Op(len(self.ops), kernel, args, kwargs, inputs, self._running)
            self._append(op, [returned[position].tensor for position in cut])
        return result

    def _join_unwritten(self, call: Call, given: list[Tensor], returned: list[Value]) -> None:
        """Record the kernels outside any `Function`, which show as tensors read but not written."""
        ops = self.ops[call.start :]
        if any(map(undispatched.is_allocation, ops)):
            given = [*given, *call.module.parameters(recurse=False)]
            if undispatched.join(ops, [*map(self._value, given)], returned):
                for op in ops:
                    mark_outputs(op)

    def enter_module(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        first = self._value(args[0]) if args and isinstance(args[0], Tensor) else None
        self._running = Call(name, module, self._running, first, len(self.ops))
        self.calls.append(self._running)

    def leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._running
        call.end = len(self.ops)
        returned = [self._value(tensor) for tensor in tensors_in(output)]
        self._join_unwritten(call, tensors_in(args), returned)
        for value in returned:
            value.returned_by.append(call)
        self._finished = call
        self._running = call.parent or call
        self.note_output(module, args, output)

    def note_output(self, module: nn.Module, args: Any, output: Any) -> None:
        """Note what the module that has just finished returns, as a later hook leaves that."""
        if self._finished.module is module:
            tensors = ((path, leaf) for path, leaf in leaves(output) if isinstance(leaf, Tensor))
            self._finished.returned = {path: self._value(tensor) for path, tensor in tensors}

    def end_pass(self, result: Any) -> None:
        returned = [self._value(leaf) for _, leaf in leaves(result) if isinstance(leaf, Tensor)]
        self.outputs += [value for value in returned if value.active]
        self.pass_ends.append(len(self.ops))

    def in_first_pass(self, op: Op) -> bool:
        return op.index < self.pass_ends[0]

    def release(self) -> None:
        """Free the activations now; the graph's cycles would otherwise hold them."""
        for op in self.ops:
            for value in op.inputs + op.outputs:
                vars(value).clear()
            vars(op).clear()
        for call in self.calls:
            vars(call).clear()
        vars(self).clear()


def record(model: nn.Module, *passes: Callable[[], Any], grad: bool = False) -> Tape:
    """Record passes from evaluation mode, leaving the model and the random stream as they were."""
    tape = Tape(model)
    with ExitStack() as stack:
        stack.enter_context(preserve_model_state(model))
        for name, module in hookable_modules(model):
            stack.enter_context(module.register_forward_pre_hook(partial(tape.enter_module, name)))
            # First in line, so that what other hooks do counts as outside the module.
            stack.enter_context(
                module.register_forward_hook(tape.leave_module, prepend=True, always_call=True)
            )
            stack.enter_context(module.register_forward_hook(tape.note_output))
        # The fast path runs a whole layer as one opaque operator.
        fast = torch.backends.mha.get_fastpath_enabled()
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast)
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(in_precision(device_of(model)))
        tape.start()
        stack.callback(tape.stop)
        for run in passes:
            tape.end_pass(run())
    return tape
