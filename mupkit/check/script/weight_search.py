"""Find the weights of a run's first step in the files that it read, whatever their format.

A number's sign is the top bit of its last byte. So the signs of consecutive weights are a pattern
that outlasts a cast, even to int8, and shows in a pickle, safetensors, NumPy's files or a sharded
checkpoint.
"""

import os
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import IO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from xopen import xopen

_WORD_BITS = 64
_ENTRY_BYTES = (1, 2, 4, 8)
_LEAST_DISTINCT_BYTES = 5  # a constant or an identity matrix would match any file
_CHUNK = 1 << 23
# A corpus can be terabytes, so the search reads little more than a checkpoint could hold.
_BUDGET = 32 << 20
_BUDGET_PER_WEIGHT = 20
_LEAST_PER_FILE = 1 << 20


def _words_of_signs(signs: str) -> np.ndarray:
    """Return every 64 signs in a row that are irregular, each as one number."""
    if len(signs) < 2 * _WORD_BITS:
        return np.empty(0, np.uint64)
    bits = np.array([sign == "-" for sign in signs])
    packed = np.packbits(sliding_window_view(bits, _WORD_BITS), axis=1)
    distinct = 1 + np.count_nonzero(np.diff(np.sort(packed, axis=1)), axis=1)
    return packed[distinct >= _LEAST_DISTINCT_BYTES].view(np.uint64).ravel()


def _words_of_bytes(content: bytes) -> Iterator[np.ndarray]:
    """Yield the top bits, 64 to a number, for each size of entry and each alignment."""
    top_bits = np.frombuffer(content, np.uint8) >= 128
    for size in _ENTRY_BYTES:
        for offset in range(size):
            packed = np.packbits(top_bits[offset::size].copy())
            yield packed[: len(packed) // 8 * 8].view(np.uint64)


def _streams(path: str) -> Iterator[IO[bytes]]:
    """Yield a file, unpacked if compressed. A checkpoint's shard is many archives in a row."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                yield from map(archive.open, archive.infolist())
                return
    yield xopen(path, "rb", threads=0)


def _chunks(path: str) -> Iterator[bytes]:
    with suppress(Exception):  # each format has its own errors, and a damaged file was not loaded
        for stream in _streams(path):
            with stream:
                while chunk := stream.read(_CHUNK):
                    yield chunk


def _contents(paths: Collection[str], budget: int) -> Iterator[tuple[str, bytes]]:
    """Yield the start of each file. What a small one leaves of its share goes to larger ones."""
    pending = sorted(filter(os.path.isfile, paths), key=os.path.getsize, reverse=True)
    while pending:
        share = max(_LEAST_PER_FILE, budget // len(pending))
        path = pending.pop()
        for chunk in _chunks(path):
            yield path, chunk
            share -= len(chunk)
            budget -= len(chunk)
            if share <= 0:
                break


def find_loaded(
    signs: Mapping[str, str], paths: Collection[str], weights: int
) -> dict[str, str | None]:
    """Return, for each matrix that can be recognized, the file that holds it, if any does.

    `signs` has a + or a - for each entry, and `weights` is the size of the whole model.
    """
    words = {name: _words_of_signs(text) for name, text in signs.items()}
    words = {name: own for name, own in words.items() if len(own)}
    sources: dict[str, str | None] = dict.fromkeys(words)
    if not words:
        return sources
    wanted = np.unique(np.concatenate([*words.values()]))
    for path, chunk in _contents(paths, _BUDGET + _BUDGET_PER_WEIGHT * weights):
        present = np.concatenate([*_words_of_bytes(chunk)])
        nearest = wanted[np.searchsorted(wanted, present) % len(wanted)]
        if len(found := present[nearest == present]):
            sources |= {name: path for name in words if np.isin(words[name], found).any()}
    return sources
