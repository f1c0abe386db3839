"""Stored data that is made where pydantic may be missing, and validated where it is read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any


class Plain:
    """The base of a dataclass that `stored.validated` reads."""

    __pydantic_config__ = {"extra": "forbid"}


@dataclass(frozen=True)
class ReadBy:
    """Annotates a field with the function that converts its stored value, or raises ValueError."""

    read: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.read, handler(source))


Measured = Annotated[float, ReadBy(lambda value: math.nan if value is None else value)]
"""A number that may not be finite. JSON stores it as null."""


def format_header(kind: Any) -> dict[str, Any]:
    """Return the keys with which the stored form of a class with FORMAT and VERSION opens."""
    return {"format": f"mupkit-{kind.FORMAT}", "version": kind.VERSION}
