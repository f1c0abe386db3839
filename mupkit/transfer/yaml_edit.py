"""Merge YAML files and change a few values, and leave all other text as the user wrote it.

The parser says where each value stands. Loading and dumping would lose comments and layout: even
ruamel.yaml's round trip drops those inside braces, which is how GPT-NeoX's configs are written.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml

from mupkit.util.yaml_file import folded_key

Changes = Mapping[tuple[str, ...], Any]
"""By the path of keys, in lower case and with underscores."""


def _inline(value: Any) -> str:
    """Return a value on one line, as text that YAML 1.1 and JSON read alike."""
    if isinstance(value, dict):
        entries = (f"{_inline(key)}: {_inline(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    # JSON's own 1e-05 would be text to GPT-NeoX.
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]


def _root(text: str) -> Any:
    return yaml.compose(text, yaml.SafeLoader)


def _entry(mapping: Any, name: str) -> Any:
    """Return the nodes of a mapping's key and of its value, or None if it lacks that key."""
    return next((entry for entry in mapping.value if folded_key(entry[0].value) == name), None)


def _nested(path: Sequence[str], value: Any) -> Any:
    return {path[0]: _nested(path[1:], value)} if path else value


def _replace(text: str, node: Any, value: Any) -> str:
    """Write a value in a node's place. A list goes item by item, to keep what stands between."""
    if isinstance(node, yaml.SequenceNode) and isinstance(value, list):
        for item, new in reversed([*zip(node.value, value, strict=True)]):
            text = _replace(text, item, new)
        return text
    start, end = node.start_mark.index, node.end_mark.index
    space = " " if start == end else ""  # an empty value stands right after its colon
    return text[:start] + space + _inline(value) + text[end:]


def _insert(text: str, mapping: Any, name: Any, value: Any) -> str:
    """Add a first entry to a mapping, laid out and quoted as the present first one is."""
    first = mapping.value[0][0]
    is_bare = first.style != '"' and str(name).isidentifier()
    entry = f"{name if is_bare else _inline(name)}: {_inline(value)}"
    new_line = "\n" + " " * first.start_mark.column
    at = first.start_mark.index
    if not mapping.flow_style:
        entry += new_line
    elif first.start_mark.line == mapping.start_mark.line:
        entry += ", "
    else:
        at = mapping.start_mark.index + 1  # ahead of any comment on the first entry
        entry = f"{new_line}{entry},"
    return text[:at] + entry + text[at:]


def _set(text: str, path: Sequence[str], value: Any) -> str:
    """Give a path of keys a value, and add the keys that are missing."""
    node = _root(text)
    for depth, name in enumerate(path):
        if not (isinstance(node, yaml.MappingNode) and node.value):
            return _replace(text, node, _nested(path[depth:], value))
        if (entry := _entry(node, name)) is None:
            return _insert(text, node, name, _nested(path[depth + 1 :], value))
        node = entry[1]
    return _replace(text, node, value)


def _comma_before(text: str, index: int) -> int | None:
    """Return the place of the last token before `index`, if that is a comma."""
    comma = None
    for token in yaml.scan(text):
        if token.start_mark and token.start_mark.index < index:
            comma = token.start_mark.index if isinstance(token, yaml.FlowEntryToken) else None
    return comma


def _remove(text: str, name: str) -> str:
    """Remove a top-level key with one comma, and its line if nothing else stands there."""
    while (root := _root(text)) and (entry := _entry(root, name)):
        start = entry[0].start_mark.index
        before = text[:start]
        after = text[entry[1].end_mark.index :].lstrip(" ")
        if after.startswith(","):
            after = after[1:].lstrip(" ")
        elif (comma := _comma_before(text, start)) is not None:
            before = before[:comma] + before[comma + 1 :]
        if after.startswith("\n") and not before.rpartition("\n")[2].strip():
            before, after = before.rstrip(" "), after[1:]
        text = before + after
    return text


def _join(first: str, second: str) -> tuple[str, bool]:
    """Return both files as one, and whether the second keeps its comments."""
    for key, _ in _root(first).value:
        second = _remove(second, folded_key(key.value))
    one, other = _root(first), _root(second)
    if other is None or not (one.flow_style or other.flow_style):
        return f"{first.rstrip()}\n\n{second}", True
    if not (one.flow_style and other.flow_style):
        for name, value in yaml.safe_load(second).items():
            first = _insert(first, _root(first), name, value)
        return first, "#" not in second
    # The first file's closing brace and the second one's opening brace go.
    last = one.value[-1][1].end_mark.index
    close = one.end_mark.index - 1
    comma = "," if other.value and _comma_before(first, close) is None else ""
    header = second[: other.start_mark.index]
    body = second[other.start_mark.index + 1 :].lstrip("\n")
    joined = f"{first[:last]}{comma}{first[last:close].rstrip()}\n\n{header}{body}"
    return joined + first[close + 1 :].lstrip(), True


def _with_value(values: Any, path: Sequence[str], value: Any) -> Any:
    """Return the loaded values with one change, as a copy, since an alias may share a mapping."""
    if not path:
        return value
    values = values if isinstance(values, dict) else {}
    keys = [key for key in values if folded_key(key) == path[0]] or [path[0]]
    return values | {key: _with_value(values.get(key), path[1:], value) for key in keys}


def edited(texts: Sequence[str], changes: Changes, removed: Collection[str]) -> tuple[str, bool]:
    """Return one file with the changes, and whether it has all of the comments.

    The edited text must load as the wanted values. Where it does not, as when a changed value has
    an anchor, the values are dumped instead.
    """
    entries: dict[str, tuple[Any, Any]] = {}
    for text in texts:
        for key, value in yaml.safe_load(text).items():
            entries.setdefault(folded_key(key), (key, value))
    wanted = dict(entry for name, entry in entries.items() if name not in removed)
    for path, value in changes.items():
        wanted = _with_value(wanted, path, value)

    with suppress(yaml.YAMLError):
        text = texts[0]
        is_whole = True
        for other in texts[1:]:
            text, has_comments = _join(text, other)
            is_whole &= has_comments
        for path, value in changes.items():
            text = _set(text, path, value)
        for name in removed:
            text = _remove(text, name)
        if yaml.safe_load(text) == wanted:
            return text, is_whole
    return yaml.safe_dump(wanted, sort_keys=False), not any("#" in text for text in texts)
