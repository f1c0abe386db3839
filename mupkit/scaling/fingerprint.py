"""Tell whether two builds made the same model, at a fraction of the cost of tracing them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mupkit.compat import OperatorMode, full_shape, own_attributes
from mupkit.scaling.comparison import outputs_of
from mupkit.scaling.example import Example
from mupkit.trace.device import device_of, in_precision
from mupkit.trace.state import preserve_model_state

_PLAIN = (bool, int, float, str, type(None), torch.dtype)


class Fingerprint(NamedTuple):
    modules: list[Any]
    """Each one's name, class and plain attributes."""
    parameters: list[Any]
    """Each one's name, shape and type, and the first name of a tied one."""
    operators: list[Any]
    """What the forward pass ran, with the shapes and the constants."""
    values: list[Any]
    """The sum and the norm of each weight, buffer and output, if they were asked for."""


def _outline(item: Any) -> Any:
    if isinstance(item, _PLAIN):
        return item
    if isinstance(item, list | tuple):
        return [_outline(inner) for inner in item]
    return (item.shape, item.dtype) if isinstance(item, Tensor) else type(item)


class _OperatorLog(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Any] = []

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.operators.append((operator, _outline([*args, *kwargs.items()])))
        return operator(*args, **kwargs)


def _modules(model: nn.Module) -> list[Any]:
    modules = []
    for name, module in model.named_modules():
        attributes = {k: v for k, v in own_attributes(module).items() if isinstance(v, _PLAIN)}
        modules.append((name, type(module).__module__, type(module).__qualname__, attributes))
    return modules


def _parameters(model: nn.Module) -> list[Any]:
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [
        (name, first_names[id(p)], full_shape(p), p.dtype, p.requires_grad, p.device)
        for name, p in model.named_parameters(remove_duplicate=False)
    ]


def fingerprint(model: nn.Module, passes: Sequence[Example], *, values: bool) -> Fingerprint:
    """Run the passes, and leave the model as it was. `values` is for builds from one seed."""
    with preserve_model_state(model), torch.no_grad(), in_precision(device_of(model)):
        with _OperatorLog() as log:
            outputs = outputs_of(model, passes)
        tensors = [*model.parameters(), *model.buffers(), *outputs] if values else []
        sums = [(float(t.sum()), float(t.float().norm())) for t in tensors]
    return Fingerprint(_modules(model), _parameters(model), log.operators, sums)
