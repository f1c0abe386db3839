"""What `train` and `sweep` share: the full-size model, and data split for validation."""

from dataclasses import dataclass, replace
from typing import Any

from mupkit.data.corpus import load_corpus
from mupkit.errors import MupkitError
from mupkit.experiment.batches import TextBatches, longest_input, token_table
from mupkit.experiment.config import SIZES, RunConfig
from mupkit.experiment.models import ModelSpec, load_model

# These change what a run reports or where it finds things, and not its result.
_INTERVALS = ("checkpoint_factor", "eval_interval")
_PATHS = ("data_path", "train_data_paths", "valid_data_paths")


@dataclass(frozen=True)
class TrainingData:
    config: RunConfig
    """With the vocabulary and the batch's shape spelled out."""
    model: ModelSpec
    batches: TextBatches
    validation: TextBatches

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to be resumed. Its hash names the default folder."""
        settings = self.config.model_dump(mode="json", exclude={*_INTERVALS, *_PATHS, *SIZES})
        if not self.config.mupkit_model:
            settings |= self.config.architecture.model_dump(mode="json")
        data = [part.corpus.fingerprint() for part in (self.batches, self.validation)]
        return settings | {"data": data, "seq_length": self.batches.length}


def load_training_data(config: RunConfig, width: int | None, ranks: int = 1) -> TrainingData:
    """`ranks` share each batch."""
    micro = (config.train_micro_batch_size_per_gpu or 0) * config.gradient_accumulation_steps
    rows, length = config.train_batch_size or micro * ranks or 8, config.seq_length or 64
    if len(set(config.data_paths)) > 1:
        raise MupkitError("train_data_paths mixes several corpora; mupkit trains on one.")
    corpus = load_corpus(next(iter(config.data_paths), None), config.mupkit_tokenizer)
    vocab_size = config.vocabulary(corpus)
    config = config.updated(padded_vocab_size=vocab_size, train_batch_size=rows, seq_length=length)
    model = load_model(config, vocab_size)
    if model.vocab_size is None:
        narrow = model.at(min(width or 64, model.suitable_widths()[0]))
        model = replace(model, vocab_size=token_table(narrow))
        length = longest_input(narrow, length)
        if model.vocab_size is None:
            raise MupkitError(
                f"{model.name} has no token embedding; mupkit trains language models."
            )
    held_out = [path for path in config.valid_data_paths or () if path not in config.data_paths]
    if held_out and not config.data_path:
        parts = corpus, load_corpus(held_out[0], config.mupkit_tokenizer)
    else:
        parts = corpus.split(rows * length + 1)
    batches, validation = (TextBatches(part, model, rows, length) for part in parts)
    batches(0), validation(0)  # refuse a short corpus or a stray token before any work
    return TrainingData(config, model, batches, validation)
