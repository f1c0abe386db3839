"""Which of a run's new files may stay for the next run to see."""

from __future__ import annotations

import os

from .journal import KEPT, OUTPUT, TEMPORARY, WEIGHTS, is_within

_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")
_CACHE_WORDS = ("cache", ".triton", "torchinductor")
_CHECKPOINT_WORDS = ("checkpoint", "ckpt")


def _is_cache(path: str) -> bool:
    """Whether a path's name says so. That of the working folder, and above it, does not count."""
    name = os.path.relpath(path).lower()
    if any(word in name for word in _CHECKPOINT_WORDS):
        return False
    folders = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    if any(is_within(path, os.path.realpath(folder)) for folder in folders):
        return True
    return any(word in name for word in _CACHE_WORDS)


def fate_of(path: str, flags: int, run_folder: str) -> str:
    """For a file that is being written with these flags of `os.open`.

    What is written before there are any weights cannot be a checkpoint.
    """
    if flags & os.O_EXCL:
        return TEMPORARY
    if flags & os.O_APPEND or not os.path.exists(os.path.join(run_folder, WEIGHTS)):
        return KEPT
    return KEPT if _is_cache(path) else OUTPUT
