"""Dotted module and parameter names: abbreviating, matching and listing them."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from mupkit.errors import MupkitError

_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")


def abbreviate(name: str) -> str:
    """Return `layers.*.mlp.weight` for `layers.3.mlp.weight`. Unlike layers may collide."""
    return _INDEX.sub("*", name)


def owner(parameter: str) -> str:
    """Return the module that holds a parameter. The root module's name is empty."""
    return parameter.rpartition(".")[0]


def layer(parameter: str) -> str:
    """Return a parameter's `owner`, looking past the containers of torch's `parametrize`."""
    return owner(re.sub(r"(?<![^.])parametrizations\.(\w+)\.[^.]+$", r"\1", parameter))


def select(patterns: str | Iterable[str], names: Collection[str], option: str) -> list[str]:
    """Return the names that any glob matches, whole or after a dot. Raise if one matches none."""
    selected = []
    if isinstance(patterns, str):
        patterns = [patterns]
    for pattern in patterns:
        matches = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"*.{pattern}")]
        if not matches:
            close = difflib.get_close_matches(pattern, sorted({abbreviate(n) for n in names}), 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise MupkitError(f"{option}: the pattern {pattern!r} matches nothing.{hint}")
        selected += matches
    return selected


def _patterns(group: list[str], others: list[str]) -> list[str]:
    """Return few patterns that cover a group of like names, and none of the others."""
    columns = [*zip(*(name.split(".") for name in group), strict=True)]
    varying = [index for index, parts in enumerate(columns) if len(set(parts)) > 1]
    pattern = ".".join("*" if i in varying else parts[0] for i, parts in enumerate(columns))
    if not varying or not any(fnmatchcase(name, pattern) for name in others):
        return [pattern]
    # The last number tells the layers of one block apart.
    parts: dict[str, list[str]] = defaultdict(list)
    for name, number in zip(group, columns[varying[-1]], strict=True):
        parts[number].append(name)
    return [pattern for part in parts.values() for pattern in _patterns(part, others)]


def summarize(names: Iterable[str], among: Collection[str] = (), limit: int = 4) -> str:
    """Return a short list for a message.

    Numbers that vary become `*`, unless that would cover another name of `among`.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[abbreviate(name)].append(name)
    shown: list[str] = []
    for key, group in groups.items():
        shown += _patterns(group, [n for n in among if abbreviate(n) == key and n not in group])
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(name or "the model" for name in shown[:limit]) + more
