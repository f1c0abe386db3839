"""Dotted module and parameter names: folding, matching and listing them."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from mupkit.errors import MupkitError

_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")


def fold(name: str) -> str:
    """`layers.3.mlp.weight` -> `layers.*.mlp.weight`."""
    return _INDEX.sub("*", name)


def owner(parameter: str) -> str:
    """The module that holds a parameter; the root module's name is empty."""
    return parameter.rpartition(".")[0]


def counterparts(names: Iterable[str], others: Collection[str]) -> dict[str, str]:
    """Pair names with those of a model that may have fewer layers. Strays are left out."""
    last = {fold(other): other for other in others}
    pairs = {name: name if name in others else last.get(fold(name)) for name in names}
    return {name: other for name, other in pairs.items() if other is not None}


def select(pattern: str, names: Collection[str], option: str) -> list[str]:
    """The names that a glob matches, whole or after a dot. No match is an error."""
    found = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"*.{pattern}")]
    if not found:
        close = difflib.get_close_matches(pattern, sorted({fold(n) for n in names}), 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise MupkitError(f"{option}: the pattern {pattern!r} matches nothing.{hint}")
    return found


def summarize(names: Iterable[str], among: Iterable[str] = (), limit: int = 4) -> str:
    """A short list for a message. Layers fold into `*` only if none of `among` is spared."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[fold(name)].append(name)
    spared = {fold(name) for name in among if name not in groups.get(fold(name), ())}
    shown: list[str] = []
    for pattern, group in groups.items():
        shown += [pattern] if len(group) > 1 and pattern not in spared else group
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(name or "the model" for name in shown[:limit]) + more
