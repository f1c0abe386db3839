"""Read a YAML or JSON mapping as people write it, safely and within limits."""

import re
from typing import Any

import yaml

from mupkit.errors import MupkitError
from mupkit.util.files import PathLike, read_text

MAX_CHARACTERS = 1 << 18
MAX_DEPTH = 32
MAX_VALUES = 50_000

_OVER_THE_LIMIT = (
    f"is over the limit of {MAX_DEPTH} levels or {MAX_VALUES} values, aliases expanded."
)
_TAG = "tag:yaml.org,2002:"
_KEPT_OR_BLANK = re.compile(
    r"""(?<![^\s,:{\[]) ( "(?:[^"\\]|\\.)*" | '(?:[^']|'')*' | \#[^\n\x1a]* | //[\w.$-]+/[^\s'"]* )
    | (?<![^\s,{\[]) //.* | [\t\xa0\ufeff\x1a]""",
    re.VERBOSE,
)
"""Quoted text, comments and network paths, which are kept; or blanks that YAML does not know."""


def folded_key(key: object) -> str:
    """Return a key as mupkit spells it: `Hidden-Size` is `hidden_size`."""
    return str(key).strip().lower().replace("-", "_")


def _blank(match: re.Match[str]) -> str:
    """Return what stands for a match of `_KEPT_OR_BLANK`."""
    return match[1] or {"\t": "  ", "\xa0": " "}.get(match[0], "")


class _Loader(yaml.SafeLoader):
    """Reads an unquoted `1e-4` and `None` as a number and null. YAML 1.1 takes them for text."""


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("none$", re.IGNORECASE), None)


def _mappings(root: yaml.Node, path: PathLike) -> list[yaml.MappingNode]:
    """Return each mapping once. Raise if the values, with aliases expanded, are over a limit."""
    nodes = [(root, 0)]
    for node, depth in nodes:
        if depth > MAX_DEPTH or len(nodes) > MAX_VALUES:
            raise MupkitError(f"{path} {_OVER_THE_LIMIT}")
        if isinstance(node, yaml.CollectionNode):
            values = (item[1] if isinstance(item, tuple) else item for item in node.value)
            nodes += [(value, depth + 1) for value in values]
    return list(dict.fromkeys(node for node, _ in nodes if isinstance(node, yaml.MappingNode)))


def _name_keys(mapping: yaml.MappingNode, path: PathLike, fold: bool) -> None:
    """Make each key plain text, and refuse one that has two values."""
    first: dict[str, yaml.Node] = {}
    for index, (key, value) in enumerate(mapping.value):
        if key.tag == f"{_TAG}merge":
            continue
        name = key.value.strip()
        if fold:
            name = folded_key(name)
        mapping.value[index] = yaml.ScalarNode(f"{_TAG}str", name), value
        if name == "pos_emb" and str(value.value).lower() == "none":  # a choice there, and no null
            value.tag = f"{_TAG}str"
        if first.setdefault(name, value) is not value:
            old, new = (_Loader("").construct_document(node) for node in (first[name], value))
            if old != new:
                place = f"on line {key.start_mark.line + 1}"
                raise MupkitError(f"{path} sets {name} twice, to {old!r} and, {place}, to {new!r}.")


def read_yaml_text(path: PathLike, encoding: str | None = None) -> str:
    """Return a file's text, less the tabs, `//` comments and odd blanks that YAML lacks."""
    return _KEPT_OR_BLANK.sub(_blank, read_text(path, encoding, limit=MAX_CHARACTERS))


def read_mapping(
    path: PathLike, *, fold_keys: bool = True, encoding: str | None = None
) -> dict[str, Any]:
    """Return a file's values. Quoted text stays as typed; `fold_keys` applies `folded_key`."""
    text = read_yaml_text(path, encoding)
    try:
        root = yaml.compose(text, _Loader)
        if not (isinstance(root, yaml.MappingNode) and root.value):
            raise MupkitError(f"{path} is empty, or is not a mapping of keys to values.")
        for mapping in reversed(_mappings(root, path)):
            _name_keys(mapping, path, fold_keys)
        return dict(_Loader("").construct_document(root))
    except MupkitError:
        raise
    except RecursionError as error:
        raise MupkitError(f"{path} {_OVER_THE_LIMIT}") from error
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())[:300]
        raise MupkitError(
            f"{path} is cut off, or is not plain data in YAML or JSON: {detail}"
        ) from error
