"""Walk whatever a module returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

_MAX_DEPTH = 16


def _children(item: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(item, Mapping):
        return list(item.items())
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [(f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item)]
    if isinstance(item, tuple | list):
        return list(zip(getattr(item, "_fields", range(len(item))), item, strict=False))
    return None


def leaves(item: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `[1][logits]`. A container inside itself is a leaf."""
    children = None if id(item) in above or len(above) >= _MAX_DEPTH else _children(item)
    if children is None:
        yield path, item
        return
    for key, child in children:
        yield from leaves(child, f"{path}[{key}]", (*above, id(item)))
