"""Speed up a block that plans many models, such as a check or a sweep."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_CACHE: ContextVar[dict[Any, Any] | None] = ContextVar("mupkit_cache", default=None)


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
