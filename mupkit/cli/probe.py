"""What `check` and `doctor` share: a small model, a few batches, and the user's own functions."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mupkit.check.api import take_batches
from mupkit.cli.settings import vocabulary, with_values
from mupkit.data.corpus import load_corpus
from mupkit.engines.batches import Loss, default_loss
from mupkit.engines.local import MakeOptimizer
from mupkit.job import batches
from mupkit.job.subject import Subject, import_function, load_subject
from mupkit.neox.config import Config

_ROWS, _LENGTH = 8, 32


@dataclass
class Probe:
    subject: Subject
    widths: list[int]
    data: Iterable[Any]
    loss: Loss
    optimizer: MakeOptimizer | None
    """The user's own, which means that the model is checked as it is."""
    as_is: bool


def load_probe(
    args: Namespace, config: Config, widths: Sequence[int], steps: int, notes: list[str]
) -> Probe:
    rows, length = args.batch_size or _ROWS, args.seq_length or _LENGTH
    settings = config.training
    if args.data:
        corpus = load_corpus(args.data, settings.mupkit_tokenizer)
    else:
        corpus = batches.configured_corpus(settings, notes)
    # A config's vocabulary is for its own tokenizer, and would only slow a check on bytes.
    own = (
        config
        if args.vocab_size or corpus.vocab_size is None
        else with_values(config, padded_vocab_size=None)
    )
    subject = load_subject(
        with_values(config, seq_length=length),
        vocabulary(own, corpus),
        widths,
        keep_depth=bool(args.layers),
    )
    notes += subject.notes
    if (config.values.get("seq_length") or 0) > length:
        notes.append(f"Sequences are shrunk from {config.values['seq_length']} tokens to {length}.")
    widths = list(widths) or subject.suitable_widths()
    subject.require(widths)

    data = take_batches(import_function(args.batches)(), steps) if args.batches else None
    if data is None and subject.vocab_size is None:
        model = subject.at(widths[0])
        subject.vocab_size = batches.token_table(model)
        if subject.vocab_size is None:
            notes.append("The model takes no tokens, so its inputs are random. See --batches.")
            data = batches.random_batches(model, args.batch_size or 64, steps)
        else:
            length = batches.longest_input(model, length)
            if corpus.vocab_size == 256 > subject.vocab_size:
                notes.append(f"Bytes are folded into the model's {subject.vocab_size} tokens.")
                corpus = replace(corpus, tokens=corpus.tokens[: 1 << 24] % subject.vocab_size)
    if data is None:
        data = list(map(batches.TextBatches(corpus, subject, rows, length), range(steps)))
    optimizer = import_function(args.optimizer) if ":" in (args.optimizer or "") else None
    loss = import_function(args.loss) if args.loss else default_loss
    return Probe(subject, widths, data, loss, optimizer, args.as_is or optimizer is not None)
