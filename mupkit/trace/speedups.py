"""Speed up a block that plans many models, such as a check or a sweep."""

import ctypes
import gc
import os
import platform
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

# glibc's names for two settings, and the largest block that it will take from its heap.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 32 << 20

Memo = dict[str, Any]

_CACHE: ContextVar[dict[Any, Any] | None] = ContextVar("mupkit_cache", default=None)
_MEMOS: ContextVar[Iterator[Memo] | None] = ContextVar("mupkit_memos", default=None)


@contextmanager
def caching_plans() -> Iterator[None]:
    """Let `parametrize` reuse its work on a model that it has seen before in the block."""
    token = _CACHE.set({})
    try:
        yield
    finally:
        _CACHE.reset(token)


def current_cache() -> dict[Any, Any] | None:
    return _CACHE.get()


@contextmanager
def repeating_build(memos: defaultdict[int, Memo]) -> Iterator[None]:
    """Vouch that blocks with the same `memos` build the same model, but for its seed."""
    token = _MEMOS.set(memos[position] for position in count())
    try:
        yield
    finally:
        _MEMOS.reset(token)


def next_memo() -> Memo:
    """Return what the same call of `parametrize` left in an earlier such block, if anything."""
    memos = _MEMOS.get()
    return {} if memos is None else next(memos)


@contextmanager
def collecting_new_objects_only() -> Iterator[None]:
    """Keep the garbage collector off older objects: a walk of torch takes as long as a plan."""
    if gc.get_freeze_count():  # the caller's own, which must stay
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have glibc keep one model's memory for the next. Mapping it anew takes a tenth of a check.

    Afterwards it is given back, and the settings are those that glibc reaches by itself.
    """
    is_tuned = any(key.startswith(("MALLOC_", "GLIBC_TUNABLES")) for key in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
        libc.malloc_trim(0)
