"""Work with the garbage collector's view of the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def instances(kind: type, beside: object) -> list[Any]:
    """The objects of one class, such as optimizers that nobody was told of.

    `beside` is about as old as they are: if `gc.freeze` has hidden it, it has hidden them.
    """
    objects = gc.get_objects()
    if gc.get_freeze_count() and id(beside) not in map(id, objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return [item for item in objects if issubclass(type(item), kind)]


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
