"""What `train` and `sweep` share: the full-size model, and data split for validation."""

from dataclasses import dataclass
from typing import Any

from mupkit.cli.settings import vocabulary, with_values
from mupkit.data.corpus import load_corpus
from mupkit.engines import world
from mupkit.errors import MupkitError
from mupkit.job.batches import TextBatches, configured_corpus, longest_input, token_table
from mupkit.job.subject import Subject, load_subject
from mupkit.neox.config import Config

# These change what a run reports or where it finds things, and not its result.
_INCIDENTAL = (
    "checkpoint_factor",
    "eval_interval",
    "data_path",
    "train_data_paths",
    "valid_data_paths",
)


@dataclass
class Material:
    config: Config
    """With the vocabulary and the batch's shape spelled out."""
    subject: Subject
    batches: TextBatches
    validation: TextBatches

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to be resumed."""
        settings = self.config.training.model_dump(mode="json", exclude=set(_INCIDENTAL))
        if not self.config.training.mupkit_model:
            settings |= self.config.architecture.model_dump(mode="json")
        data = [part.corpus.fingerprint() for part in (self.batches, self.validation)]
        return settings | {"data": data, "seq_length": self.batches.length}


def load_material(config: Config, width: int | None, *, share_batch: bool) -> Material:
    settings = config.training
    ranks = world.size() if share_batch else 1
    micro = settings.train_micro_batch_size_per_gpu
    rows = settings.train_batch_size or (
        micro * settings.gradient_accumulation_steps * ranks if micro else 8
    )
    length = int(config.values.get("seq_length") or 64)
    corpus = configured_corpus(settings, None)
    config = with_values(
        config,
        padded_vocab_size=vocabulary(config, corpus),
        train_batch_size=rows,
        seq_length=length,
    )
    subject = load_subject(config, config.values["padded_vocab_size"])
    if subject.vocab_size is None:
        model = subject.at(min(width or 64, subject.suitable_widths()[0]))
        subject.vocab_size, length = token_table(model), longest_input(model, length)
        if subject.vocab_size is None:
            raise MupkitError(
                f"{subject.name} has no token embedding; mupkit trains language models."
            )
    held_out = [
        path
        for path in settings.valid_data_paths or ()
        if path not in (settings.train_data_paths or ())
    ]
    if held_out and not settings.data_path:
        parts = corpus, load_corpus(held_out[0], settings.mupkit_tokenizer)
    else:
        parts = corpus.split(rows * length + 1)
    batches, validation = (TextBatches(part, subject, rows, length) for part in parts)
    batches(0), validation(0)  # refuse a short corpus or a stray token before any work
    return Material(config, subject, batches, validation)
