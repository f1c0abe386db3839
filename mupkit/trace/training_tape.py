"""Record a training pass of someone else's loop, before it is known what the model is."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from mupkit.trace.flow import origin
from mupkit.trace.graph import Op, Value, connect
from mupkit.trace.tape import Tape, is_constant
from mupkit.trace.tensor_utils import tensors_in
from mupkit.util.compat import beneath_other_modes, tree_map_only


def _is_dropout(op: Op) -> bool:
    if op.name != "mul":
        return op.name == "native_dropout"
    masks = (origin(value).producer for value in op.inputs[1:])
    return any(mask and mask.name == "bernoulli" for mask in masks)


def _undo_dropout(op: Op) -> None:
    """Make dropout an alias of its input, so that constants are read across it."""
    if _is_dropout(op):
        op.function = torch.ops.aten.alias.default
        op.args, op.kwargs = op.args[:1], {}
        op.inputs, op.outputs = op.inputs[:1], op.outputs[:1]


class TrainingTape(Tape):
    """Records inside modules, and between them only what follows from them, such as the loss.

    No value is a weight or an activation until `name_model`.
    """

    def __init__(self, parameter_behind: Callable[[Tensor], nn.Parameter | None]) -> None:
        super().__init__(nn.Module())
        self.paused = False
        self.parameter_behind = parameter_behind
        """Returns what stands for the weight that a tensor is. Sharding gives a weight many."""

    def _entered(self) -> AbstractContextManager[Any]:
        # It begins inside the loop's own modes, such as selective checkpointing, and outlasts them.
        return beneath_other_modes(self)

    def _continues_pass(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return torch.is_grad_enabled()
        return id(tensor) in self._values

    def _is_wanted(self, args: Any) -> bool:
        in_module = self._running.parent is not None
        return not self.paused and (in_module or any(map(self._continues_pass, tensors_in(args))))

    def _is_recording(self, args: Any) -> bool:
        return super()._is_recording(args) and self._is_wanted(args)

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_wanted(args):
            return super().call(operator, args, kwargs)
        return operator(*args, **kwargs)

    def _has_weight(self, values: list[Value]) -> bool:
        return any(self.parameter_behind(value.tensor) is not None for value in values)

    def close(self, loss: Tensor) -> None:
        """Keep what could carry a gradient, and drop the rest: logging, sharding and dropout.

        The loss's own history is not enough, since an unseen kernel may have cut it.
        """
        needed: set[Op] = set()
        for op in reversed(self.ops):
            if self._has_weight(op.outputs) and not self._has_weight(op.inputs):
                continue  # FSDP1 cuts the weights out of one flat tensor
            if op in needed or any(v.tensor is loss or v.tensor.requires_grad for v in op.outputs):
                _undo_dropout(op)
                for value in op.inputs:
                    if self.parameter_behind(value.tensor) is not None:
                        value.producer = None
                needed.update(filter(None, [op, *(value.producer for value in op.inputs)]))
        self.ops = [op for op in self.ops if op in needed]
        self._reconnect()

    def _reconnect(self) -> None:
        for op in self.ops:
            for value in op.inputs + op.outputs:
                value.consumers = []
        for op in self.ops:
            connect(op)

    def name_model(
        self,
        modules: Mapping[nn.Module, str],
        names: Mapping[Tensor, str],
        whole: Mapping[str, nn.Parameter],
        held_by: Callable[[nn.Module], Iterable[nn.Parameter]],
    ) -> None:
        """Say which modules and parameters are the model. `whole` has the weights' values."""
        self.parameters = dict(whole)
        stand_ins: dict[int, Tensor] = {}
        inputs: set[Value] = {value for op in self.ops for value in op.inputs}
        for value in inputs:
            parameter = self.parameter_behind(value.tensor)
            if parameter is not None and (name := names.get(parameter)):
                stand_in = whole[name]
                if stand_in.dtype != value.tensor.dtype:
                    stand_in = nn.Parameter(stand_in.to(value.tensor.dtype), False)
                stand_ins[id(value.tensor)] = stand_in
                value.weight = None if is_constant(whole[name]) else name
        for value in inputs:
            value.tensor = stand_ins.get(id(value.tensor), value.tensor)
        for op in self.ops:
            op.args = tree_map_only(Tensor, lambda t: stand_ins.get(id(t), t), op.args)
        self.buffers = {id(buffer) for module in modules for buffer in module.buffers(False)}
        for call in self.calls:
            call.name = modules.get(call.module, "")
            held = held_by(call.module)
            call.module = nn.ParameterList(whole[names[p]] for p in held if p in names)
        self._reconnect()
