"""Which tensor is which, from one build of a model to another. Imports no torch.

A stack is a container whose children differ between two builds. Its children are told apart by
the paths and shapes of their tensors, so a digit in a name means nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import product
from typing import NamedTuple

Shapes = Mapping[str, tuple[int, ...]]
"""By parameter name, in the model's own order."""


class TensorId(NamedTuple):
    """`layers.3.mlp.0.weight` is path `mlp.0.weight` in block 3 of the stack `layers`."""

    stack: str
    block: int
    path: str


def numbered(label: str, calls: Counter[str]) -> str:
    """Count a call, and return its label. The second of `name` is `name#2`."""
    calls[label] += 1
    return label if calls[label] == 1 else f"{label}#{calls[label]}"


def _join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def _children(shapes: Shapes) -> dict[str, Shapes]:
    """Return each child's tensors, by path. A child that is a tensor has the empty path."""
    children: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in shapes.items():
        key, _, path = name.partition(".")
        children[key][path] = shape
    return dict(children)


def _alike(children: dict[str, Shapes], child: Shapes, *, sized: bool = True) -> list[str]:
    """Return the children with the same paths as this one, and if `sized`, the same shapes."""
    return [k for k, c in children.items() if (c == child if sized else c.keys() == child.keys())]


def _akin(child: Shapes, block: Shapes) -> bool:
    """Whether a child is a block too, as a first one with a dense MLP is and a table is not."""
    inner = [path for path in child if "." in path]
    shares_a_matrix = any(len(child[path]) > 1 and child[path] == block.get(path) for path in inner)
    return child == block or shares_a_matrix or (bool(inner) and child.keys() == block.keys())


class Pairing:
    """Pairs the tensors of one build with those of another, which may have other blocks.

    A block beyond the other build's last is paired with the last one like it. `added_depth` is the
    difference in depth, if known: it tells how many children make up one block.
    """

    def __init__(self, shapes: Shapes, other: Shapes, added_depth: int = 0) -> None:
        self.counterparts: dict[str, str] = {}
        """By tensor, its name in the other build. One that has none is left out."""
        self.ids: dict[str, TensorId] = {}
        """The tensors that lie in stacks."""
        self._added_depth = added_depth
        self._pair("", shapes, other)

    def _pair(self, prefix: str, shapes: Shapes, other: Shapes) -> None:
        if shapes.keys() == other.keys():
            self.counterparts |= {_join(prefix, name): _join(prefix, name) for name in shapes}
            return
        children, other_children = _children(shapes), _children(other)
        if children.keys() != other_children.keys():
            self._pair_stack(prefix, children, other_children)
            return
        for key, child in children.items():
            self._pair(_join(prefix, key), child, other_children[key])

    def _partner(self, key: str, keys: list[str], other_keys: list[str]) -> str:
        """Return the other build's child for the one at `key`, among children that are alike."""
        period = max(1, (len(keys) - len(other_keys)) // (self._added_depth or len(keys)))
        index = keys.index(key)
        while index >= len(other_keys):
            index -= min(period, len(other_keys))
        return other_keys[index]

    def _pair_stack(self, stack: str, ours: dict[str, Shapes], theirs: dict[str, Shapes]) -> None:
        repeated = []
        for key, child in ours.items():
            keys, other_keys = _alike(ours, child), _alike(theirs, child)
            if not other_keys:  # the widths differ, or blocks differ in size
                keys, other_keys = (_alike(side, child, sized=False) for side in (ours, theirs))
                # Any layer has a `weight`, so a lone layer must not be free to pair with several.
                lone = not any("." in path for path in child) and len(keys) != len(other_keys)
                if lone and any(theirs[other] != theirs[other_keys[0]] for other in other_keys):
                    other_keys = []
            if not other_keys and key in theirs:  # a container with a stack of its own
                self._pair(_join(stack, key), child, theirs[key])
                continue
            if len(keys) != len(other_keys) and child not in repeated:
                repeated.append(child)
            # A new mix of layers takes each from the last block that has it.
            partners = [self._partner(key, keys, other_keys)] if other_keys else list(theirs)
            for partner, path in product(partners, child):
                if path in theirs[partner] and (other_keys or "." in path):
                    self.counterparts[_join(stack, key, path)] = _join(stack, partner, path)

        blocks = [key for key, child in ours.items() if any(_akin(child, r) for r in repeated)]
        for block, key in enumerate(blocks):
            for path in ours[key]:
                self.ids[_join(stack, key, path)] = TensorId(stack, block, path)

    def modules(self, names: Collection[str], others: Collection[str]) -> dict[str, str]:
        """Pair modules through the tensors in or around them. One with no match is left out."""
        prefixes = {"": ""}
        for name, other in self.counterparts.items():
            while name:
                prefixes.setdefault(name, other)
                name, other = name.rpartition(".")[0], other.rpartition(".")[0]
        pairs = {}
        for name in names:
            prefix = name.partition("#")[0]  # a module's second call is `name#2`
            while prefix not in prefixes:
                prefix = prefix.rpartition(".")[0]
            pairs[name] = prefixes[prefix] + name.removeprefix(prefix)
        return {name: other for name, other in pairs.items() if other in others}


def stand_ins(shapes: Shapes, reached: Collection[str], prefix: str = "") -> dict[str, list[str]]:
    """Return, for each tensor that no input reached, the reached ones in like modules.

    An expert that got no token is so judged by the experts that did.
    """
    children = _children(shapes)
    result = {}
    for key, child in children.items():
        unreached = [path for path in child if _join(prefix, key, path) not in reached]
        if not unreached:
            continue
        inner = {} if "" in child else stand_ins(child, reached, _join(prefix, key))
        siblings = _alike(children, child)
        for path in unreached:
            peers = [n for k in siblings if (n := _join(prefix, k, path)) in reached]
            if peers := peers + inner.get(_join(prefix, key, path), []):
                result[_join(prefix, key, path)] = peers
    return result
