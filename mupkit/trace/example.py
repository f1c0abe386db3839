"""Find inputs that a model runs on, in evaluation and in training, so that it can be traced."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from mupkit.errors import MupkitError, describe
from mupkit.trace.tape import Tape, UntraceableError, record
from mupkit.util.compat import tree_map_only

Example = Callable[[nn.Module], Any]

_LENGTHS = (6, 2, 16, 32, 64, 128, 256)
_SIDES = (8, 16, 28, 32, 64, 4, 12, 14, 24, 128, 224)


@dataclass(frozen=True)
class Inputs:
    """A tensor, a tuple of arguments or a dict of keywords, to call a model with."""

    given: Any

    def __call__(self, model: nn.Module, **more: Tensor) -> Any:
        like = next(model.parameters())

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)

        inputs, more = tree_map_only(Tensor, place, (self.given, more))
        if isinstance(inputs, dict):
            return model(**inputs, **more)
        return model(*inputs, **more) if isinstance(inputs, tuple) else model(inputs, **more)


@dataclass(frozen=True)
class _Function:
    """The user's function may return a loss or nothing, so the model's own output is kept too."""

    run: Example

    def __call__(self, model: nn.Module) -> Any:
        outputs: list[Any] = []
        with model.register_forward_hook(lambda module, args, output: outputs.append(output)):
            return outputs, self.run(model)


def runner(example: Any) -> Example:
    """Wrap the user's example: a tensor, arguments, keywords, or a function of the model."""
    if callable(example):
        return _Function(example)
    return Inputs(dict(example) if isinstance(example, Mapping) else example)


def _token_inputs(model: nn.Module) -> Iterator[Any]:
    takes_decoder_ids = "decoder_input_ids" in inspect.signature(model.forward).parameters
    for length in _LENGTHS:
        positions = torch.arange(length).repeat(2, 1)
        ids = positions % 2
        mask = torch.ones(length, length, dtype=torch.bool).triu(1)[None, None]
        if takes_decoder_ids:
            yield {"input_ids": ids, "decoder_input_ids": ids}
        # Megatron's layers take and pass on one tuple.
        yield from (ids, (ids, ids), (ids, mask), (ids, positions, mask), (ids, None))
        yield from (((ids, mask),), ((ids, positions, mask),))


def _float_inputs(model: nn.Module) -> Iterator[Tensor]:
    first = [p for p in model.parameters() if p.ndim > 1][:3]
    noise = torch.Generator().manual_seed(0)
    for weight in first:
        size = weight.shape[1]
        spatial = weight.ndim - 2
        sides = _SIDES if spatial < 3 else _SIDES[:4]
        shapes = [(2, size, *[side] * spatial) for side in sides]
        if not spatial:
            shapes = [(2, size), (2, 6, size), (2, weight.shape[0]), (2, 6, weight.shape[0])]
        yield from (torch.randn(shape, generator=noise) for shape in shapes)


def guesses(model: nn.Module) -> list[Example]:
    """Return inputs to try: token ids, vectors and images; then with a time step and a class."""
    with torch.device("cpu"):
        tokens, floats = list(_token_inputs(model)), list(_float_inputs(model))
        steps = torch.arange(2)
    conditioned = [(x, *[steps] * count) for count in (1, 2) for x in floats]
    has_table = any("embed" in type(module).__name__.lower() for module in model.modules())
    usual = tokens + floats if has_table else floats + tokens
    return [Inputs(guess) for guess in usual + conditioned]


def trace_with_a_guess(model: nn.Module) -> tuple[Example, Tape]:
    """Raise with the first failure if the model runs on no guess."""
    failures = []
    for run in guesses(model):
        try:
            return run, record(model, lambda: run(model))  # noqa: B023
        except UntraceableError:
            raise
        except Exception as error:  # a wrong guess can fail in any way
            failures.append(describe(error))
    raise MupkitError(
        "mupkit runs the model once to see how it uses each weight, and it ran on none of "
        f"the usual inputs ({failures[0]}). Pass example=: a tensor, a tuple of arguments, a dict "
        "of keywords, or a function that runs the model. If a kernel needs a GPU or half "
        "precision, call this inside mupkit.engines.Engine(device=..., precision=...).planning()."
    )


def may_attend(model: nn.Module) -> bool:
    """Whether any code of the model's classes mentions something that attention is made of."""
    words = ("softmax", "attention", "attn", "matmul", "bmm", "einsum", "transpose")
    for kind in {type(module) for module in model.modules()}:
        methods = [m for m in vars(kind).values() if inspect.isfunction(m)]
        names = " ".join(name for method in methods for name in method.__code__.co_names).lower()
        stock = kind.__module__.startswith("torch.") and kind is not nn.MultiheadAttention
        if not stock and any(word in names for word in words):
            return True
    return False


_LABELS = ("labels", "label", "targets", "target", "y")


class _NoDropout(TorchFunctionMode):
    """A random mask would hide which activation a layer reads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **kwargs or {})


@dataclass(frozen=True)
class TrainingPass:
    """Runs a model as training does, which may take another path: a fused loss does.

    Call it inside `preserve_model_state`, which puts modes and buffers back.
    """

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
    """Yield passes to try in turn: with labels that may fit the `output`, then without."""
    if isinstance(example, Inputs) and output is not None and (keyword := _label_keyword(model)):
        given = example.given
        ids = [given] if isinstance(given, Tensor) and not given.is_floating_point() else []
        classes = torch.zeros(output.shape[:-1], dtype=torch.long, device="cpu")
        for labels in (classes, *ids, torch.zeros_like(output)):
            yield TrainingPass(example, {keyword: labels})
    yield TrainingPass(example, {})
