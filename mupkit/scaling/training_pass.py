"""Run a model as training does, which may take another path than evaluation: a fused loss does."""

import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mupkit.scaling.example import Example, Inputs

_LABELS = ("labels", "label", "targets", "target", "y")


class _NoDropout(TorchFunctionMode):
    """A random mask would hide which activation a layer reads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **kwargs or {})


@dataclass(frozen=True)
class TrainingPass:
    """To be run inside `preserve_model_state`, which puts modes and buffers back."""

    example: Any
    labels: dict[str, Tensor]

    def __call__(self, model: nn.Module) -> Any:
        for module in model.train().modules():
            for key, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, key, buffer.clone())  # a batch norm updates its own in place
        with _NoDropout(), warnings.catch_warnings(action="ignore"):
            return self.example(model, **self.labels)


def _label_keyword(model: nn.Module) -> str | None:
    parameters = inspect.signature(model.forward).parameters
    optional = [name for name, parameter in parameters.items() if parameter.default is None]
    if len(optional) == 1:
        return optional[0]
    return next((name for name in optional if name in _LABELS), None)


def training_passes(
    model: nn.Module, example: Example, output: Tensor | None
) -> Iterator[TrainingPass]:
    """Passes to try in turn: with labels that may fit the model's `output`, then without."""
    if isinstance(example, Inputs) and output is not None and (keyword := _label_keyword(model)):
        given = example.given
        ids = [given] if isinstance(given, Tensor) and not given.is_floating_point() else []
        classes = torch.zeros(output.shape[:-1], dtype=torch.long, device="cpu")
        for labels in (classes, *ids, torch.zeros_like(output)):
            yield TrainingPass(example, {keyword: labels})
    yield TrainingPass(example, {})
