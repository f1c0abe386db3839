"""Find the process's objects of one class, such as optimizers that nobody was told of."""

import gc
from typing import Any


def instances(kind: type, beside: object) -> list[Any]:
    """`beside` is about as old as they are: if `gc.freeze` has hidden it, it has hidden them."""
    objects = gc.get_objects()
    if gc.get_freeze_count() and id(beside) not in map(id, objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return [item for item in objects if issubclass(type(item), kind)]
