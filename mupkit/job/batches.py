"""Batches in the form that a subject takes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mupkit.adapters.huggingface import HuggingFaceBuilder
from mupkit.data.corpus import Corpus, exists, load_corpus
from mupkit.engines.batches import logits_of
from mupkit.errors import MupkitError
from mupkit.job.subject import Subject
from mupkit.neox.settings import Training
from mupkit.scaling.example import trace_with_a_guess
from mupkit.trace.flow import origin
from mupkit.trace.state import preserve_model_state
from mupkit.trace.uses import find_uses

_MASK_EVERY = 4


@dataclass(frozen=True)
class TextBatches:
    corpus: Corpus
    subject: Subject
    rows: int
    length: int

    def __call__(self, *key: int) -> Any:
        vocab_size = self.subject.vocab_size or 2**62
        tokens = self.corpus.windows(self.rows, self.length, vocab_size, *key)
        inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        build = self.subject.build
        if not (isinstance(build, HuggingFaceBuilder) and build.masked):
            return inputs, targets
        # Every row hides as many tokens, so that ranks' mean losses average to the batch's.
        hidden = (torch.arange(self.length) + torch.arange(self.rows)[:, None]) % _MASK_EVERY == 0
        masked = inputs.masked_fill(hidden, vocab_size - 1)
        return {"input_ids": masked, "labels": inputs.masked_fill(~hidden, -100)}


def configured_corpus(settings: Training, notes: list[str] | None) -> Corpus:
    """The config's data. If it is absent, `notes` says so; without `notes` that is an error."""
    paths = [settings.data_path] if settings.data_path else settings.train_data_paths or []
    path = paths[0] if paths else None
    if path and not exists(path) and notes is not None:
        notes.append(f"The config's data path {path} is absent, so the built-in text is used.")
        path = None
    elif len(set(paths)) > 1 and notes is None:
        raise MupkitError("train_data_paths mixes several corpora; mupkit trains on one.")
    return load_corpus(path, settings.mupkit_tokenizer)


def token_table(model: nn.Module) -> int | None:
    """The vocabulary of a user's model: the rows of the table that its input looks up."""
    try:
        _, tape = trace_with_a_guess(model)
    except MupkitError:
        return None
    lookups = [use for use in find_uses(tape) if use.kind == "lookup"]
    tokens = tape.calls[0].first_input
    fed = [use for use in lookups if any(origin(value) is tokens for value in use.op.inputs)]
    return max((len(tape.parameters[use.parameter]) for use in fed or lookups), default=None)


def longest_input(model: nn.Module, length: int) -> int:
    """A user's model may have fewer positions than was asked for."""
    for shorter in (length, 32, 16, 8):
        try:
            with preserve_model_state(model), torch.no_grad():
                model(torch.zeros(2, min(shorter, length), dtype=torch.long))
        except (IndexError, RuntimeError, AssertionError, ValueError):
            continue
        return min(shorter, length)
    return length


def random_batches(model: nn.Module, rows: int, count: int) -> list[Any]:
    """For a model that takes no tokens: random inputs, with labels that can be learned."""
    try:
        run, tape = trace_with_a_guess(model)
    except MupkitError as error:
        raise MupkitError(
            "The model runs on no usual input. Give it some with --batches."
        ) from error
    first = tape.calls[0].first_input
    assert first
    with preserve_model_state(model), torch.no_grad():
        shape = logits_of(run(model)).shape
    noise = torch.Generator().manual_seed(0)
    teacher = torch.randn(first.tensor[0].numel(), shape[1:].numel(), generator=noise)
    batches = []
    for _ in range(count):
        inputs = torch.randn(rows, *first.tensor.shape[1:], generator=noise)
        scores = (inputs.flatten(1) @ teacher / len(teacher) ** 0.5).view(rows, *shape[1:])
        batches.append(
            (
                inputs.to(first.tensor.dtype),
                scores.argmax(-1) if len(shape) > 1 and shape[-1] > 1 else scores,
            )
        )
    return batches
