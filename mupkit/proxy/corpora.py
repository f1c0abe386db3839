"""The corpora that a config names for training and for validation, with their weights."""

import os
from typing import NamedTuple

from mupkit.errors import MupkitError
from mupkit.proxy.config import RunConfig
from mupkit.proxy.data.corpus import Corpus, Mixture, load_corpus
from mupkit.proxy.data.shards import exists
from mupkit.util.fields import not_used

Sources = dict[str | None, float]
"""Each path's weight. None is the built-in text."""


class Corpora(NamedTuple):
    training: Mixture
    validation: Mixture
    notes: list[str]


def _weighted(config: RunConfig, part: str) -> Sources:
    paths = getattr(config, f"{part}_data_paths") or []
    weights = getattr(config, f"{part}_data_weights") or [1.0] * len(paths)
    if paths and (len(weights) != len(paths) or not any(weights)):
        raise MupkitError(
            f"{part}_data_weights needs one weight for each of the {len(paths)} {part}_data_paths, "
            f"and not all zero; it is {weights}."
        )
    sources: Sources = {}
    for path, weight in zip(paths, weights, strict=False):
        if weight:
            sources[path] = sources.get(path, 0.0) + weight
    return sources


def training_sources(config: RunConfig) -> Sources:
    if config.data_path or "data_path" in config.overrides:
        return {config.data_path: 1.0}
    return _weighted(config, "train") or {None: 1.0}


def _validation_sources(config: RunConfig) -> tuple[Sources, list[str]]:
    sources, notes = _weighted(config, "valid"), []
    if config.data_path:
        # A cluster's config is often tried on a local corpus.
        replaced = [path for path in config.train_data_paths or () if path != config.data_path]
        if replaced:
            notes += not_used(["train_data_paths"], f"the corpus is {config.data_path}")
        for path in [path for path in sources if path and (path in replaced or not exists(path))]:
            reason = "is among the replaced train_data_paths" if path in replaced else "is absent"
            notes += not_used([f"{path} in valid_data_paths"], f"it {reason}")
            del sources[path]
    return sources or training_sources(config), notes


def _load(config: RunConfig, path: str | None) -> Corpus:
    return load_corpus(path, config.mupkit_tokenizer, config.mupkit_encoding)


def load_mixture(config: RunConfig, sources: Sources) -> Mixture:
    return Mixture([_load(config, path) for path in sources], list(sources.values()))


def load_corpora(config: RunConfig, held_out: int) -> Corpora:
    """A corpus that is named for both gives its end, at least `held_out` tokens, to validation."""
    training, (validation, notes) = training_sources(config), _validation_sources(config)
    real = {path: path and os.path.realpath(path) for path in [*training, *validation]}
    both = {real[path] for path in training} & {real[path] for path in validation}
    loaded = {path: _load(config, path) for path in real}
    parts = {
        path: corpus.split(held_out) if real[path] in both else (corpus, corpus)
        for path, corpus in loaded.items()
    }
    notes += dict.fromkeys(note for corpus in loaded.values() for note in corpus.notes)
    if len({corpus.tokenizer is None for corpus in loaded.values()}) > 1:
        notes.append("Text is read as bytes beside token files; name their --tokenizer.")
    return Corpora(
        Mixture([parts[path][0] for path in training], list(training.values())),
        Mixture([parts[path][1] for path in validation], list(validation.values())),
        notes,
    )
