"""What `train` and `sweep` share: the full-size model, and data split for validation."""

from dataclasses import dataclass, replace

from mupkit.errors import MupkitError
from mupkit.proxy import unused
from mupkit.proxy.batches import TextBatches, longest_input, token_table
from mupkit.proxy.config import SIZES, RunConfig
from mupkit.proxy.corpora import load_corpora
from mupkit.proxy.model_checksum import config_checksum
from mupkit.proxy.models import ModelSpec, load_model
from mupkit.tuning.runs import FORM_IS_CHOSEN, ROUNDED, Identity
from mupkit.util import limits

# These change what a run reports, and not its result.
_REPORTING = ("checkpoint_factor", "eval_interval", "mupkit_tuned_at")
# The corpora's checksums stand for these.
_SOURCES = (
    "data_path", "train_data_paths", "valid_data_paths", "train_data_weights",
    "valid_data_weights", "mupkit_encoding",
)  # fmt: skip


@dataclass(frozen=True)
class TrainingData:
    config: RunConfig
    """With the vocabulary and the batch's shape spelled out."""
    model: ModelSpec
    batches: TextBatches
    validation: TextBatches
    notes: list[str]

    def identity(self, base_width: int) -> Identity:
        """What must stay the same for a run to be resumed."""
        config, parts = self.config, (self.batches.data, self.validation.data)
        settings = config.model_dump(mode="json", exclude={*_REPORTING, *_SOURCES, *SIZES})
        params = settings["optimizer"]["params"]
        for key in ("adam_lr", "adam_weight_decay"):
            if params[key] is None:  # version 1 lacks them
                del params[key]
        if not config.mupkit_model:
            settings |= config.architecture.model_dump(mode="json")
        return settings | {
            "data": [part.fingerprint() for part in parts],
            "corpus_checksums": [part.checksum() for part in parts],
            "model_checksum": config_checksum(self.model, config.mupkit_model, base_width),
            "seq_length": self.batches.length,
            "base_width": base_width,
            ROUNDED: False,
            "mup_fold": config.folds,
            FORM_IS_CHOSEN: config.mup_fold is not None,
        }


def load_training_data(config: RunConfig, width: int | None, rows: int) -> TrainingData:
    """`rows` is the number of sequences in a step."""
    for key in ("train_iters", "eval_iters"):
        limits.at_most(limits.STEPS, getattr(config, key), key)
    length = config.seq_length or 64
    training, held_out, notes = load_corpora(config, rows * length + 1)
    bytes_are_tokens = training.tokenizer is not None and not config.mupkit_tokenizer
    notes[:0] = unused.in_training(config, bytes_are_tokens=bytes_are_tokens)
    vocab_size = config.vocabulary(training)
    config = config.updated(padded_vocab_size=vocab_size, train_batch_size=rows, seq_length=length)
    model = load_model(config, vocab_size)
    if model.vocab_size is None:
        narrow = model.at(min(width or 64, model.suitable_widths()[0]))
        model = replace(model, vocab_size=token_table(narrow))
        if model.vocab_size is None:
            raise MupkitError(
                f"{model.name} has no token embedding; mupkit trains language models."
            )
        if (longest := longest_input(narrow, length)) < length:
            notes.append(f"{model.name} fails on {length} tokens, so sequences have {longest}.")
            length = longest
    batches, validation = (TextBatches(part, model, rows, length) for part in (training, held_out))
    batches(0), validation(0)  # refuse a short corpus or a stray token before any work
    return TrainingData(config, model, batches, validation, [*notes, *model.notes])
