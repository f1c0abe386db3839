"""A cache that lasts for one check or one sweep, and no longer."""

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
