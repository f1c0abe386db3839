"""What `check` and `doctor` share: a small model, a few batches, and the user's own functions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mupkit.check.arguments import Batches
from mupkit.check.observe.schedule import MakeScheduler
from mupkit.engines.batches import Loss
from mupkit.engines.local import MakeOptimizer
from mupkit.proxy import unused
from mupkit.proxy.batches import TextBatches, longest_input, random_batches, token_table
from mupkit.proxy.config import RunConfig
from mupkit.proxy.corpora import load_mixture, training_sources
from mupkit.proxy.data.shards import exists
from mupkit.proxy.models import ModelSpec, load_model


@dataclass(frozen=True)
class OwnCode:
    """The parts of the set-up that the user supplies."""

    as_is: bool = False
    """The model is not to be patched."""
    optimizer: MakeOptimizer | None = None
    scheduler: MakeScheduler | None = None
    loss: Loss | None = None
    batches: Callable[[], Iterable[Any]] | None = None


@dataclass(frozen=True)
class CheckInputs:
    config: RunConfig
    model: ModelSpec
    widths: list[int]
    batches: list[Any]
    notes: list[str]


def load_check_inputs(
    config: RunConfig, code: OwnCode, widths: Sequence[int], steps: int, rows: int | None = None
) -> CheckInputs:
    """A file's learning rate, batch and vocabulary are for a long run, so only overrides count."""
    overrides, notes = config.overrides, unused.in_check(config)
    rows, length = overrides.get("train_batch_size", rows), overrides.get("seq_length", 32)
    sources = training_sources(config)
    absent = [path for path in sources if path and not exists(path)]
    if absent and "data_path" not in overrides:
        sources = {path: weight for path, weight in sources.items() if path not in absent}
        instead = "the others are" if sources else "the built-in text is"
        notes += [f"The config's data path {path} is absent, so {instead} used." for path in absent]
    data = load_mixture(config, sources or {None: 1.0})
    notes += dict.fromkeys(note for corpus in data.corpora for note in corpus.notes)
    vocab_size = config.vocabulary(
        data, stated="padded_vocab_size" in overrides or not data.tokenizer
    )
    model = load_model(config.updated(seq_length=length), vocab_size, proxy=widths)
    notes += model.notes
    if (config.seq_length or 0) > length:
        notes.append(f"Sequences are shrunk from {config.seq_length} tokens to {length}.")
    widths = list(widths) or model.suitable_widths()
    model.require(widths)

    batches = Batches(code.batches()).first(steps) if code.batches else None
    if batches is None and model.vocab_size is None:
        narrow = model.at(widths[0])
        model = replace(model, vocab_size=token_table(narrow))
        if model.vocab_size is None:
            notes.append("The model takes no tokens, so its inputs are random. See --batches.")
            batches = random_batches(narrow, rows or 64, steps)
        else:
            length = longest_input(narrow, length)
            if data.tokenizer and data.tokenizer.vocab_size == 256 > model.vocab_size:
                notes.append(f"Bytes are wrapped into the model's {model.vocab_size} tokens.")
                wrapped = [
                    replace(c, shards=[c[: 1 << 24] % model.vocab_size]) for c in data.corpora
                ]
                data = replace(data, corpora=wrapped)
    if batches is None:
        batches = list(map(TextBatches(data, model, rows or 8, length), range(steps)))
    return CheckInputs(config.with_lr(overrides.get("lr")), model, widths, batches, notes)
