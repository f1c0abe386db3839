"""A cache that lasts for one check or one sweep, and no longer."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_CACHE: ContextVar[dict[Any, Any] | None] = ContextVar("mupkit_cache", default=None)


@contextmanager
def caching_plans() -> Iterator[None]:
    """In the block, `parametrize` may reuse its work on a model that it has seen before."""
    token = _CACHE.set({})
    try:
        yield
    finally:
        _CACHE.reset(token)


def current_cache() -> dict[Any, Any] | None:
    return _CACHE.get()


@contextmanager
def collecting_new_objects_only() -> Iterator[None]:
    """Each full collection would walk all of torch, which takes as long as a plan."""
    if gc.get_freeze_count():  # the caller's own, which must stay
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
