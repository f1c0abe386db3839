"""Merge GPT-NeoX config files and validate them, refusing what the built-in model cannot be."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mupkit.errors import MupkitError
from mupkit.neox import keys
from mupkit.neox.settings import Architecture
from mupkit.util import redaction
from mupkit.util.fields import as_option, not_used
from mupkit.util.files import PathLike
from mupkit.util.yaml_file import read_mapping

Model = TypeVar("Model", bound=BaseModel)

# The model used when no config describes one; configs/tiny.yml spells out the same.
DEFAULT_MODEL: dict[str, Any] = {
    "num_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "pos_emb": "rotary",
    "no_weight_tying": True,
}
_SIZES = ("num_layers", "hidden_size", "num_attention_heads")
_UNSUPPORTED_SWITCHES = {
    "num_unique_layers": "layer sharing",
    "opt_pos_emb_offset": "OPT's position offset",
}


@dataclass(frozen=True)
class NeoXConfig:
    """Merged files: `values` as written but for URLs, with the file that each key came from."""

    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def validate(self, kind: type[Model], values: dict[str, Any]) -> Model:
        """Make settings of values. An error names the file that the key came from."""
        try:
            return kind.model_validate({k: v for k, v in values.items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            files = ", ".join(dict.fromkeys(self.sources.values())) or "The config"
            source = self.sources.get(key.partition(".")[0], files)
            message = first["msg"].removeprefix("Value error, ")
            if first["type"] == "missing":
                hints = " ".join(self.notes)
                raise MupkitError(f"{source}: {key} is missing. {hints}".strip()) from error
            prefix = f"{key} = {first['input']!r:.80} is not supported: " if key else ""
            raise MupkitError(f"{source}: {prefix}{message}.") from error

    def architecture(self, changes: dict[str, Any]) -> Architecture:
        """Return the built-in model's settings. Raise if the files ask for what it lacks."""
        if feature := _unsupported_feature(self.values):
            key, name = feature
            raise MupkitError(
                f"{self.sources[key]}: {key} asks for {name}, which the built-in model does not "
                "support. Check your own implementation with --model."
            )
        return self.validate(Architecture, self.values | changes)

    def asked_for(self, defaults: dict[str, Any]) -> list[str]:
        """Return those keys that a file sets to something other than their default."""
        asked = []
        for key, default in defaults.items():
            value = self.values.get(key) if key in self.sources else None
            if isinstance(value, dict) and as_option(value.get("enabled")) is False:
                continue
            if as_option(value) not in (default, None, "", [], {}):
                asked.append(key)
        return asked

    def unused_notes(self, groups: Iterable[keys.Unused]) -> list[str]:
        """Return a note for each group of unused keys of which a file sets any."""
        return [note for g in groups for note in not_used(self.asked_for(g.defaults), g.instead)]

    def with_default_model(self) -> "NeoXConfig":
        """Return this config, with the default model if it gives no size."""
        described = any(key in self.values for key in _SIZES)
        return self if described else replace(self, values=DEFAULT_MODEL | self.values)


def _words(value: Any) -> list[str]:
    """Return the strings in nested lists, in lower case."""
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    return [value.lower()] if isinstance(value, str) else []


def _unsupported_feature(values: dict[str, Any]) -> tuple[str, str] | None:
    """Return the key and the name of the first feature that the built-in model lacks."""
    layers = {"mamba": "Mamba", "gmlp": "gMLP", "amlp": "gMLP", "rwkv": "RWKV"}
    for word in _words(values.get("attention_config")):
        if word not in ("global", "flash", "all"):
            return "attention_config", f"{layers.get(word, f'{word} attention')} layers"
    for key in ("moe_num_experts", "num_experts"):
        if as_option(values.get(key)) not in (None, 0, 1):
            return key, "a mixture of experts (MoE)"
    for key, name in _UNSUPPORTED_SWITCHES.items():
        if as_option(values.get(key)):
            return key, name
    return None


def _unknown_notes(sources: dict[str, str], known: list[str]) -> list[str]:
    """Return a note for each unknown key, with the known one that it may stand for."""
    notes = []
    for key in sorted(sources.keys() - set(known)):
        close = difflib.get_close_matches(key, known, 1, cutoff=0.85)
        hint = f" Did you mean {close[0]}?" if close else ""
        notes.append(f"{sources[key]}: {key} is unknown, and ignored.{hint}")
    return notes


def read_neox(
    paths: Sequence[PathLike], known: Iterable[str], encoding: str | None = None
) -> NeoXConfig:
    """Merge files as NeoX does. A key may repeat only with the same value.

    `known` are the keys that the caller reads, beside the built-in model's.
    """
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for path in paths:
        for key, value in read_mapping(path, encoding=encoding).items():
            if values.setdefault(key, value) != value:
                raise MupkitError(
                    f"{key} is set twice: to {values[key]!r} in {sources[key]} and to {value!r} "
                    f"in {path}."
                )
            sources.setdefault(key, str(path))
    config = NeoXConfig(redaction.without_urls(values), sources)  # mupkit opens no URL
    notes = _unknown_notes(sources, sorted({*Architecture.model_fields, *known, *keys.KNOWN}))
    notes += config.unused_notes(keys.MODEL)
    if unread := config.asked_for(keys.UNREAD_BY_NEOX):
        notes.append(f"Applied here, but never read by GPT-NeoX itself: {', '.join(unread)}.")
    return replace(config, notes=tuple(notes))
