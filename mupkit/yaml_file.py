"""Read a YAML or JSON mapping as people write it, safely and within limits."""

import re
from collections.abc import Collection
from typing import Any

import yaml

from mupkit.errors import MupkitError
from mupkit.files import PathLike, read_text

MAX_CHARACTERS = 1 << 18
MAX_DEPTH = 32
MAX_VALUES = 50_000

_TAG = "tag:yaml.org,2002:"
_KEPT_OR_BLANK = re.compile(
    r"""(?<![^\s,:{\[]) ( "(?:[^"\\]|\\.)*" | '(?:[^']|'')*' | \#[^\n\x1a]* | //[\w.$-]+/[^\s'"]* )
    | (?<![^\s,{\[]) //.* | [\t\xa0\ufeff\x1a]""",
    re.VERBOSE,
)
"""Quoted text, comments and network paths, which are kept; or blanks that YAML does not know."""


def _blank(match: re.Match[str]) -> str:
    return match[1] or {"\t": "  ", "\xa0": " "}.get(match[0], "")


class _Loader(yaml.SafeLoader):
    """Counts each expansion of an alias, and refuses a key that is set twice."""

    def __init__(self, text: str, fold_keys: bool, keywords: Collection[str]) -> None:
        super().__init__(text)
        self.fold_keys, self.keywords, self.depth, self.count = fold_keys, keywords, 0, 0
        self.sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        is_alias, before = self.check_event(yaml.AliasEvent), self.count
        self.depth += 1
        if self.depth > MAX_DEPTH + 1:
            raise MupkitError(f"is over the limit of {MAX_DEPTH} levels of nesting")
        node = super().compose_node(parent, index)
        self.depth -= 1
        # A node that is not yet counted holds its own alias.
        self.count += self.sizes.get(node, MAX_VALUES) if is_alias else 1
        self.sizes.setdefault(node, self.count - before)
        if self.count > MAX_VALUES:
            raise MupkitError(f"is over the limit of {MAX_VALUES} values, with aliases expanded")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first: dict[str, yaml.Node] = {}
        for index, (key, value) in enumerate(node.value):
            if key.tag == f"{_TAG}merge":
                continue
            name = str(key.value).strip()
            name = name.lower().replace("-", "_") if self.fold_keys else name
            if name in self.keywords and str(value.value).lower() == "none":
                value.tag = f"{_TAG}str"
            node.value[index] = yaml.ScalarNode(f"{_TAG}str", name), value
            if first.setdefault(name, value) is not value:
                old, new = (self.construct_object(n, deep=True) for n in (first[name], value))
                if old != new:
                    line = key.start_mark.line + 1
                    raise MupkitError(f"sets {name} twice, to {old!r} and, on line {line}, {new!r}")
        return node

    def construct_exponent(self, node: yaml.ScalarNode) -> float:
        number = float(node.value)
        return int(number) if number.is_integer() and "." not in node.value else number

    def construct_undefined(self, node: yaml.Node) -> Any:
        raise MupkitError(f"uses the tag {node.tag}; only plain data is read")


# YAML 1.1 reads an unquoted `1e-4` or `None` as text; people mean a number and null.
_Loader.add_implicit_resolver("!exponent", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("none$", re.IGNORECASE), "nN")
_Loader.add_constructor("!exponent", _Loader.construct_exponent)
_Loader.add_constructor(None, _Loader.construct_undefined)


def read_mapping(
    path: PathLike,
    *,
    fold_keys: bool = True,
    encoding: str | None = None,
    keywords: Collection[str] = (),
) -> dict[str, Any]:
    """Quoted text stays as typed.

    With `fold_keys`, `Hidden-Size` reads as `hidden_size`. Under a key in `keywords`, an unquoted
    `none` is a word, and not null.
    """
    text = read_text(path, encoding, limit=MAX_CHARACTERS)
    try:
        content = _Loader(_KEPT_OR_BLANK.sub(_blank, text), fold_keys, keywords).get_single_data()
    except MupkitError as error:
        raise MupkitError(f"{path} {error}.") from error
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())[:300]
        raise MupkitError(f"{path} is cut off, or is not valid YAML or JSON: {detail}") from error
    if not content or not isinstance(content, dict):
        raise MupkitError(f"{path} is empty, or is not a mapping of keys to values.")
    return content
