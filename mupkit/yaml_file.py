"""Read a YAML or JSON mapping as people write it, safely and within limits."""

import re
from typing import Any

import yaml

from mupkit.errors import MupkitError
from mupkit.files import PathLike, open_text

MAX_CHARACTERS = 1 << 18
MAX_DEPTH = 32
MAX_VALUES = 50_000

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+_]?\d+)?")
_QUOTED_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*"|#.*)|(?:^|(?<=[\s,{\[]))//.*', re.MULTILINE)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def _scalar(value: Any) -> Any:
    """PyYAML reads `1e-4` and `None` as text; people mean a number and null."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if _NUMBER.fullmatch(text):
        # One of GPT-NeoX's own configs has 1.0e_8 for 1.0e-8.
        number = float(text.replace("_", "-"))
        return int(number) if number.is_integer() and "." not in text else number
    return _WORDS.get(text.lower(), value)


class _Builder:
    """Turns nodes into values, counting each expansion of an alias."""

    def __init__(self, loader: yaml.SafeLoader, path: PathLike, fold_keys: bool) -> None:
        self.loader, self.path, self.fold_keys, self.values = loader, path, fold_keys, 0

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise MupkitError(
                f"{self.path} is over the limit of {MAX_DEPTH} levels of nesting or "
                f"{MAX_VALUES} values, with aliases expanded."
            )
        if node.tag not in self.loader.yaml_constructors:
            raise MupkitError(f"{self.path} uses the tag {node.tag}; only plain data is read.")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return _scalar(self.loader.construct_object(node))
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = str(key_node.value).strip(), self.build(value_node, depth + 1)
            if key == "<<":
                for parent in value if isinstance(value, list) else [value]:
                    merged = {**parent, **merged}
                continue
            key = key.lower().replace("-", "_") if self.fold_keys else key
            if own.setdefault(key, value) != value:
                raise MupkitError(
                    f"{self.path} sets {key} twice, to {own[key]!r} and, on line "
                    f"{key_node.start_mark.line + 1}, to {value!r}."
                )
        return merged | own


def _refuse_deep_nesting(text: str, path: PathLike) -> None:
    """Look before parsing: PyYAML takes quadratic time over open brackets."""
    depth = 0
    for bracket in re.findall(r"[\[\]{}]", _QUOTED_OR_COMMENT.sub("", text)):
        depth = depth + 1 if bracket in "[{" else max(0, depth - 1)
        if depth > MAX_DEPTH:
            raise MupkitError(f"{path} is over the limit of {MAX_DEPTH} levels of nesting.")


def read_mapping(path: PathLike, *, fold_keys: bool = True) -> dict[str, Any]:
    """With `fold_keys`, `Hidden-Size` reads as `hidden_size`."""
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise MupkitError(f"{path} is over the limit of {MAX_CHARACTERS} characters.")
    text = text.replace("\xa0", " ").replace("\ufeff", "").rstrip("\x1a").expandtabs(2)
    text = _QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", text)
    _refuse_deep_nesting(text, path)
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        content = _Builder(loader, path, fold_keys).build(root) if root else None
    except MupkitError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, KeyError) as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())[:300]
        raise MupkitError(f"{path} is cut off, or is not valid YAML or JSON: {detail}") from error
    if not content or not isinstance(content, dict):
        raise MupkitError(f"{path} is empty, or is not a mapping of keys to values.")
    return content
