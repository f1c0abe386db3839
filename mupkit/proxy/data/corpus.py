"""A stream of tokens, a weighted mixture of streams, and the batches drawn from them."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.proxy.data import token_cache
from mupkit.proxy.data.documents import builtin_text
from mupkit.proxy.data.shards import TOKEN_SUFFIXES, find_shards, kind_of
from mupkit.proxy.data.token_files import TokenFile, open_token_file
from mupkit.proxy.data.tokenizer import Tokenizer, load_tokenizer
from mupkit.util import files


@dataclass(frozen=True)
class Corpus:
    """The tokens of one data path, whose shards slice as one array."""

    name: str
    shards: Sequence[TokenFile | np.ndarray]
    tokenizer: Tokenizer | None
    """None for token files, which do not record it."""
    span: slice | None = None
    """The part of the joined shards that is used; by default all."""
    notes: Sequence[str] = ()

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.shards))]

    @cached_property
    def _places(self) -> range:
        return range(self._starts[-1])[self.span or slice(None)]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, span: slice) -> np.ndarray:
        places = self._places[span]
        pieces = []
        index = bisect_right(self._starts, places.start) - 1
        while (start := self._starts[index]) < places.stop:
            pieces.append(self.shards[index][max(0, places.start - start) : places.stop - start])
            index += 1
        return np.concatenate(pieces)

    def split(self, held_out: int) -> tuple["Corpus", "Corpus"]:
        """Return the training part, and the last 5%, at least `held_out` tokens, to validate on."""
        cut = max(0, len(self) - max(held_out, len(self) // 20))
        return (
            replace(self, name=f"The training part of {self.name}", span=slice(cut)),
            replace(self, name=f"The validation part of {self.name}", span=slice(cut, None)),
        )

    def samples(self) -> list[np.ndarray]:
        """Return a small corpus whole, or a million tokens from all over a big one."""
        starts = np.linspace(0, len(self), 16, endpoint=False, dtype=np.int64)
        return [self[start : start + (1 << 16)] for start in starts]

    def checksums(self) -> list[str]:
        return [
            token_cache.checksum(s.path)
            if isinstance(s, TokenFile)
            else files.checksum(s.tobytes())
            for s in self.shards
        ]

    def windows(self, rows: int, length: int, vocab_size: int, *key: int) -> Tensor:
        """Return random windows of `length + 1` tokens. `key` fixes them, so runs can resume."""
        starts = np.random.default_rng(key).integers(len(self) - length, size=rows)
        batch = np.stack([self[at : at + length + 1] for at in starts]).astype(np.int64)
        for token in (batch.max(), batch.min()):
            if not 0 <= token < vocab_size:
                raise MupkitError(
                    f"{self.name} holds token {token}, beyond the vocabulary of {vocab_size}. "
                    "Set padded_vocab_size or --vocab-size."
                )
        return torch.from_numpy(batch)


@dataclass(frozen=True)
class Mixture:
    """Corpora that each give rows to a batch in proportion to their weight."""

    corpora: Sequence[Corpus]
    weights: Sequence[float]

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer, if it made all the tokens."""
        tokenizers = [corpus.tokenizer for corpus in self.corpora]
        return tokenizers[0] if all(tokenizers) else None

    def largest_sampled_token(self) -> int:
        return max(int(part.max()) for corpus in self.corpora for part in corpus.samples())

    def fingerprint(self) -> str:
        """Return a hash of the lengths and the samples. Version 1 of a run stores no more."""
        digest = hashlib.sha256()
        for corpus in self.corpora:
            digest.update(str(len(corpus)).encode())
            for part in corpus.samples():
                digest.update(part.tobytes())
        return digest.hexdigest()[:16]

    def checksum(self) -> str:
        """Return a hash of every token, and of the weights."""
        shares = [round(weight / sum(self.weights), 9) for weight in self.weights]
        return files.checksum(files.to_json([shares, [c.checksums() for c in self.corpora]]))[:16]

    def windows(self, rows: int, length: int, vocab_size: int, *key: int) -> Tensor:
        """Return windows from each corpus, within one row of its weight's share of the batch."""
        for corpus in self.corpora:
            if len(corpus) <= rows * length:
                raise MupkitError(
                    f"{corpus.name} has {len(corpus)} tokens: shorter than one batch of {rows} "
                    f"sequences of {length}."
                )
        if len(self.corpora) == 1:
            return self.corpora[0].windows(rows, length, vocab_size, *key)
        draws = (np.arange(rows) + np.random.default_rng(key).random()) / rows
        counts, _ = np.histogram(draws * sum(self.weights), [0, *accumulate(self.weights)])
        parts = [
            corpus.windows(count, length, vocab_size, *key, number)
            for number, (corpus, count) in enumerate(zip(self.corpora, counts, strict=True), 1)
            if count
        ]
        return torch.cat(parts)


def load_corpus(
    path: str | None, tokenizer_name: str | None = None, encoding: str | None = None
) -> Corpus:
    """Return the corpus at a path, or the built-in text if there is no path."""
    tokenizer = load_tokenizer(tokenizer_name)
    if path is None:
        tokens = np.concatenate([tokenizer.encode(text) for text in builtin_text()])
        return Corpus("the built-in text", [tokens], tokenizer)
    shards, notes = find_shards(path)
    if kind_of(shards[0]) not in TOKEN_SUFFIXES:
        return Corpus(
            path, [token_cache.tokenize(shards, tokenizer, encoding)], tokenizer, notes=notes
        )
    opened = [open_token_file(shard) for shard in shards]
    notes += dict.fromkeys(note for _, shard_notes in opened for note in shard_notes)
    stated = tokenizer if tokenizer_name else None
    return Corpus(path, [tokens for tokens, _ in opened], stated, notes=notes)
