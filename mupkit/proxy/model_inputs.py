"""Find out what input a model takes, and make batches in that form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mupkit.engines import Engine, world
from mupkit.engines.batches import logits_of
from mupkit.errors import MupkitError
from mupkit.proxy.data.corpus import Mixture
from mupkit.proxy.models import ModelSpec
from mupkit.trace.device import device_of, in_precision
from mupkit.trace.example import Example, Inputs, trace_with_a_guess
from mupkit.trace.flow import origin
from mupkit.trace.state import preserve_model_state
from mupkit.trace.tape import Tape
from mupkit.trace.uses import find_uses


@dataclass(frozen=True)
class TextBatches:
    data: Mixture
    model: ModelSpec
    rows: int
    length: int

    def __call__(self, *key: int) -> Any:
        tokens = self.data.windows(self.rows, self.length, self.model.vocab_size or 2**62, *key)
        return self.model.batch(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


def _find_runner(model: nn.Module) -> tuple[Engine, Example, Tape]:
    """Find where a narrow model runs, and on what input. The model is moved there.

    The run's own engine is not chosen yet. Only shapes are read, so any that works will do.
    """
    device = world.local_device()
    engines = [Engine()]
    if device.type != "cpu":
        engines.append(Engine(device=device))
    engines.append(Engine(device=device, precision="bf16"))
    failures = []
    for engine in engines:
        try:
            with engine.planning():
                return engine, *trace_with_a_guess(engine.place(model))
        except MupkitError as error:
            failures.append(error)
    raise failures[0]


def token_table(model: nn.Module) -> int | None:
    """Return a model's vocabulary: the rows of the table that its input looks up."""
    try:
        *_, tape = _find_runner(model)
    except MupkitError:
        return None
    lookups = [use for use in find_uses(tape) if use.kind == "lookup"]
    tokens = tape.calls[0].first_input
    fed = [use for use in lookups if any(origin(value) is tokens for value in use.op.inputs)]
    return max((len(tape.parameters[use.parameter]) for use in fed or lookups), default=None)


def _output(engine: Engine, model: nn.Module, run: Example) -> Any:
    precision = in_precision(device_of(model))
    with engine.planning(), preserve_model_state(model), torch.no_grad(), precision:
        return run(model)


def longest_input(model: nn.Module, length: int) -> int:
    """Return `length`, or a shorter one if the user's model has fewer positions."""
    engine, *_ = _find_runner(model)
    for shorter in (length, 32, 16, 8):
        try:
            _output(engine, model, Inputs(torch.zeros(2, min(shorter, length), dtype=torch.long)))
        except (IndexError, RuntimeError, AssertionError, ValueError):
            continue
        return min(shorter, length)
    return length


def random_batches(model: nn.Module, rows: int, count: int) -> list[Any]:
    """Return random inputs with labels that can be learned, for a model that takes no tokens."""
    try:
        engine, run, tape = _find_runner(model)
    except MupkitError as error:
        raise MupkitError(
            "The model runs on no usual input. Give it some with --batches."
        ) from error
    first = tape.calls[0].first_input
    assert first
    shape = logits_of(_output(engine, model, run)).shape
    noise = torch.Generator().manual_seed(0)
    teacher = torch.randn(first.tensor[0].numel(), shape[1:].numel(), generator=noise)
    has_classes = len(shape) > 1 and shape[-1] > 1
    batches = []
    for _ in range(count):
        inputs = torch.randn(rows, *first.tensor.shape[1:], generator=noise)
        scores = (inputs.flatten(1) @ teacher / len(teacher) ** 0.5).view(rows, *shape[1:])
        labels = scores.argmax(-1) if has_classes else scores
        batches.append((inputs.to(first.tensor.dtype), labels))
    return batches
