"""Name like tensors by one pattern, so that a plan has a line for each kind and not each layer."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from mupkit.standalone.lookup import NUMBER, longest_ending, unwrapped_parts

_LEVELS = 5


def _inside_block(pattern: str) -> str:
    """Return the path inside a block, since a pipeline names and numbers blocks in its own way."""
    _, star, inside = pattern.partition("*.")
    if not star:
        return pattern
    return inside if "." in inside else f"*.{inside}"


def _choices(name: str) -> list[str]:
    """Return the patterns of a name, from the widest to the name itself."""
    name = ".".join(unwrapped_parts(name))
    if name.rpartition(".")[2].isdigit():  # of a list of parameters, whose number is its name
        return [name] * _LEVELS
    starred = [NUMBER.sub("*", name), NUMBER.sub("*", name, count=1)]
    return [*map(_inside_block, starred), *starred, name]


def widest_pattern(name: str) -> str:
    return _choices(name)[0]


def by_pattern(names: Sequence[str], alike: Callable[[list[str]], bool]) -> dict[str, list[str]]:
    """Group names under the widest patterns whose tensors are `alike`, in the names' order."""
    chosen: dict[str, str] = {}
    for level in range(_LEVELS):
        groups = defaultdict(list)
        for name in names:
            if name not in chosen:
                groups[_choices(name)[level]].append(name)
        for pattern, members in groups.items():
            if alike(members) and pattern not in chosen.values():
                chosen |= dict.fromkeys(members, pattern)
    patterns = set(chosen.values())
    if any(longest_ending(name, patterns) != chosen.get(name) for name in names):
        # One kind's pattern would take another's tensor.
        return {_choices(name)[-1]: [name] for name in names}
    found = defaultdict(list)
    for name in names:
        found[chosen[name]].append(name)
    return dict(found)
