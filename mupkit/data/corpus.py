"""A stream of tokens, and the batches drawn from it."""

import hashlib
import mmap
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mupkit.data import indexed, text
from mupkit.errors import MupkitError


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: np.ndarray
    vocab_size: int | None
    """None for a token file, which does not record it."""

    def split(self, held_out: int) -> tuple["Corpus", "Corpus"]:
        """Training and validation parts. The last 5%, at least `held_out` tokens, validates."""
        cut = max(0, len(self.tokens) - max(held_out, len(self.tokens) // 20))
        return (
            replace(self, name=f"The training part of {self.name}", tokens=self.tokens[:cut]),
            replace(self, name=f"The validation part of {self.name}", tokens=self.tokens[cut:]),
        )

    def _samples(self) -> list[np.ndarray]:
        """A small corpus whole, and a million tokens from all over a big one."""
        starts = np.linspace(0, len(self.tokens), 16, endpoint=False, dtype=np.int64)
        return [self.tokens[start : start + (1 << 16)] for start in starts]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(len(self.tokens)).encode())
        for part in self._samples():
            digest.update(part.tobytes())
        return digest.hexdigest()[:16]

    def largest_sampled_token(self) -> int:
        return max(int(part.max()) for part in self._samples())

    def windows(self, rows: int, length: int, vocab_size: int, *key: int) -> Tensor:
        """Random windows of `length + 1` tokens. A pure function of `key`, so runs can resume."""
        if len(self.tokens) <= rows * length:
            raise MupkitError(
                f"{self.name} has {len(self.tokens)} tokens: shorter than one batch of {rows} "
                f"sequences of {length}."
            )
        starts = np.random.default_rng(key).integers(len(self.tokens) - length, size=rows)
        batch = np.stack([self.tokens[at : at + length + 1] for at in starts]).astype(np.int64)
        mapping = getattr(self.tokens, "_mmap", None)
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)  # or every page ever read counts as our memory
        for token in (batch.max(), batch.min()):
            if not 0 <= token < vocab_size:
                raise MupkitError(
                    f"{self.name} holds token {token}, beyond the vocabulary of {vocab_size}. "
                    "Set padded_vocab_size or --vocab-size."
                )
        return torch.from_numpy(batch)


def exists(path: str) -> bool:
    return Path(path).is_file() or Path(f"{path}.bin").is_file()


def load_corpus(path: str | None, tokenizer_name: str | None = None) -> Corpus:
    """Text, JSON Lines or a token file; with no path, the built-in text."""
    if path is not None and (pair := indexed.find_pair(Path(path))):
        vocab_size = text.load_tokenizer(tokenizer_name).vocab_size if tokenizer_name else None
        return Corpus(path, indexed.read_pair(*pair), vocab_size)
    tokenizer = text.load_tokenizer(tokenizer_name)
    pieces = text.builtin_text() if path is None else text.file_text(Path(path))
    tokens = text.tokenize(pieces, tokenizer)
    if not len(tokens):
        raise MupkitError(f"{path} is empty.")
    return Corpus(path or "the built-in text", tokens, tokenizer.vocab_size)
