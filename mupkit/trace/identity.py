"""Which tensor is which, from one build of a model to another. Imports no torch.

A stack is a container whose children differ between two builds. Its children are told apart by
the paths and shapes of their tensors, so a digit in a name means nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

Shapes = Mapping[str, tuple[int, ...]]
"""By parameter name, in the model's own order."""
_Signature = frozenset[tuple[str, tuple[int, ...]]]


class TensorId(NamedTuple):
    """`layers.3.mlp.0.weight` is path `mlp.0.weight` in block 3 of the stack `layers`."""

    stack: str
    block: int
    path: str


def _join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def _children(shapes: Shapes) -> dict[str, Shapes]:
    """Each child's tensors, by their paths in it. A child that is a tensor has the empty path."""
    children: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in shapes.items():
        key, _, path = name.partition(".")
        children[key][path] = shape
    return dict(children)


def _by_signature(children: dict[str, Shapes]) -> dict[_Signature, list[str]]:
    alike: dict[_Signature, list[str]] = defaultdict(list)
    for key, child in children.items():
        alike[frozenset(child.items())].append(key)
    return alike


def _akin(child: Shapes, block: Shapes) -> bool:
    """A first block with a dense MLP is akin to the others; an embedding beside them is not."""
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
        period = max(1, (len(keys) - len(other_keys)) // (self._added_depth or len(keys)))
        index = keys.index(key)
        while index >= len(other_keys):
            index -= min(period, len(other_keys))
        return other_keys[index]

    def _pair_stack(self, stack: str, ours: dict[str, Shapes], theirs: dict[str, Shapes]) -> None:
        alike, other_alike = _by_signature(ours), _by_signature(theirs)
        homogeneous, repeated = len(other_alike) == 1, []
        for key, child in ours.items():
            signature = frozenset(child.items())
            keys, other_keys = alike[signature], other_alike[signature]
            if not other_keys and key in theirs:
                self._pair(_join(stack, key), child, theirs[key])
                continue
            if len(keys) != len(other_keys):
                repeated.append(child)
            for path in child:
                if other_keys:
                    partners = [self._partner(key, keys, other_keys)]
                else:
                    # Any layer has a `weight`, so a bare path counts only among like children.
                    telling = "." in path or homogeneous
                    partners = [name for name in theirs if telling and path in theirs[name]]
                if partners:
                    self.counterparts[_join(stack, key, path)] = _join(stack, partners[-1], path)

        blocks = [key for key, child in ours.items() if any(_akin(child, r) for r in repeated)]
        for block, key in enumerate(blocks):
            self.ids |= {
                _join(stack, key, path): TensorId(stack, block, path) for path in ours[key]
            }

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
    """For each tensor of a module that no input reached, those at its path in like siblings.

    An expert that got no token is so judged by the experts that did.
    """
    if all(_join(prefix, name) in reached for name in shapes) or "" in shapes:
        return {}
    children = _children(shapes)
    result: dict[str, list[str]] = {}
    for keys in _by_signature(children).values():
        used = [k for k in keys if any(_join(prefix, k, path) in reached for path in children[k])]
        for key in keys:
            if key in used:
                result |= stand_ins(children[key], reached, _join(prefix, key))
            elif used:
                for path in children[key]:
                    result[_join(prefix, key, path)] = [_join(prefix, k, path) for k in used]
    return result
