"""Dotted module and parameter names: abbreviating, matching and listing them."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from mupkit.errors import MupkitError

_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")


def abbreviate(name: str) -> str:
    """`layers.3.mlp.weight` -> `layers.*.mlp.weight`. For display only: unlike layers collide."""
    return _INDEX.sub("*", name)


def owner(parameter: str) -> str:
    """The module that holds a parameter; the root module's name is empty."""
    return parameter.rpartition(".")[0]


def select(patterns: str | Iterable[str], names: Collection[str], option: str) -> list[str]:
    """The names that any glob matches, whole or after a dot. A glob with no match is an error."""
    selected = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"*.{pattern}")]
        if not matches:
            close = difflib.get_close_matches(pattern, sorted({abbreviate(n) for n in names}), 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise MupkitError(f"{option}: the pattern {pattern!r} matches nothing.{hint}")
        selected += matches
    return selected


def summarize(names: Iterable[str], among: Iterable[str] = (), limit: int = 4) -> str:
    """A short list for a message. Numbers become `*` only if none of `among` is spared."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[abbreviate(name)].append(name)
    spared = {abbreviate(name) for name in among if name not in groups.get(abbreviate(name), ())}
    shown: list[str] = []
    for pattern, group in groups.items():
        shown += [pattern] if len(group) > 1 and pattern not in spared else group
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(name or "the model" for name in shown[:limit]) + more
