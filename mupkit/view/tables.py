"""Tables of text, in which repeated blocks take one row."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

T = TypeVar("T")

_NUMBER = re.compile(r"([0-9]+)")
FEW_ROWS = 30
"""A table this short is clearer with every name written out."""
_FEW_VALUES = 3
_NOTEBOOK_ROWS = 50


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    omitted: int = 0

    def shortened(self) -> Self:
        """Return the first rows only, so that a long table does not fill a notebook's screen."""
        omitted = max(0, len(self.rows) - _NOTEBOOK_ROWS)
        return replace(self, rows=self.rows[:_NOTEBOOK_ROWS], omitted=omitted)


def group_repeats(
    items: Iterable[T], name: Callable[[T], str], facts: Callable[[T], Hashable]
) -> list[list[T]]:
    """Group the items that have the same facts, and names that differ only in a block's number.

    That is a name's first number, and any that takes many values, as an expert's does. So
    `blocks.0.fc1` goes with `blocks.1.fc1`, and not with `blocks.0.fc2`.
    """
    split = [(item, _NUMBER.split(name(item))) for item in items]
    values: dict[tuple[tuple[str, ...], int], set[str]] = {}
    for _, parts in split:
        for at in range(3, len(parts), 2):
            values.setdefault((tuple(parts[::2]), at), set()).add(parts[at])
    groups: dict[Hashable, list[T]] = {}
    for item, parts in split:
        words = tuple(parts[::2])
        kept = [
            parts[at] for at in range(3, len(parts), 2) if len(values[words, at]) <= _FEW_VALUES
        ]
        groups.setdefault((words, *kept, facts(item)), []).append(item)
    return list(groups.values())


def common_name(names: Sequence[str]) -> str:
    """Name one of those groups: `*` stands for each number that varies."""
    columns = zip(*map(_NUMBER.split, names), strict=True)
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)


def shortened(name: str, length: int) -> str:
    """Cut a name to a length, keeping its end, which tells most."""
    return name if len(name) <= length else f"...{name[3 - length :]}"


def counted(name: str, count: int) -> str:
    return f"{name} (x{count})" if count > 1 else name


def span(values: Iterable[float], show: Callable[[float], str]) -> str:
    """Write the least and the greatest value, or one number if they read the same."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(show, ordered[:1] + ordered[-1:])))
