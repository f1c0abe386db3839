"""The model that a command works on: built in, from Hugging Face, or the user's own."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from mupkit.adapters.huggingface import (
    EXPERT_COUNTS,
    KV_GROUP,
    HuggingFaceBuilder,
    is_model_type,
    load_config,
    ratios_of,
)
from mupkit.errors import MupkitError, describe
from mupkit.neox.config import DEFAULT_MODEL
from mupkit.neox.resize import NeoXBuilder
from mupkit.neox.settings import Architecture
from mupkit.proxy.config import RunConfig
from mupkit.proxy.own_code import import_function

_PROXY_HEADS = 4
_PROXY_HEAD_SIZE = 16
_MASK_EVERY = 4


@dataclass(frozen=True)
class ModelSpec:
    """All that a command needs of a model. These defaults serve a user's own `build`."""

    name: str
    build: Callable[..., nn.Module]
    """Takes a width, and a depth if the model has one."""
    width: int | None = None
    depth: int | None = None
    vocab_size: int | None = None
    head_size: int | None = None
    """The fixed size of a head, if it is the number of heads that grows."""
    notes: Sequence[str] = ()
    stated_ratios: Mapping[str, float] = field(default_factory=dict)
    """The proportions of the architecture as its config has it."""

    def at(self, width: int, depth: int | None = None) -> nn.Module:
        depth = depth or self.depth
        return self.build(width) if depth is None else self.build(width, depth)

    def batch(self, inputs: Tensor, targets: Tensor) -> Any:
        """Return the batch that teaches this model, given tokens and the ones that follow them."""
        return inputs, targets

    def multipliers(self, config: RunConfig) -> dict[str, float]:
        """Return the config's constants on modules that only this model has."""
        return {}

    def config_values(self, width: int, depth: int | None) -> dict[str, Any]:
        """Return the keys with which a config builds this model at a size."""
        grow = "heads" if self.head_size else "head_size"
        return {"hidden_size": width, "num_layers": depth or self.depth, "mup_grow": grow}

    def ratios(self, width: int) -> Mapping[str, float]:
        return {}

    def changed_ratios(self, widths: Iterable[int]) -> list[str]:
        """Return a note for each proportion that some of these widths cannot keep."""
        ratios, notes = {width: self.ratios(width) for width in sorted(set(widths))}, []
        for key, stated in self.stated_ratios.items():
            changed = [
                f"{at_width[key]:.3g} at width {width}"
                for width, at_width in ratios.items()
                if not math.isclose(at_width[key], stated, rel_tol=0.01)
            ]
            if changed:
                notes.append(f"{key} is {stated:.3g} in the config, and {', '.join(changed)}.")
        return notes

    def with_rounded_sizes(self) -> "ModelSpec | None":
        """Return the model that these settings give with `rounded_sizes`, if that is another."""
        return None

    def on_meta(self, width: int, depth: int | None = None) -> nn.Module | None:
        """Return the model without weights; None if it does not build on the meta device."""
        try:
            with torch.device("meta"):
                return self.at(width, depth)
        except RuntimeError:
            return None

    def try_width(self, width: int) -> None:
        """Raise if the model cannot have this width."""
        self.on_meta(width)

    def problem(self, width: int) -> str | None:
        """Say why a width cannot work, if it cannot."""
        try:
            self.try_width(width)
        except (ValueError, AssertionError, ZeroDivisionError) as error:
            return str(error) or describe(error)
        return None

    def require(self, widths: Sequence[int]) -> None:
        for width in widths:
            if problem := self.problem(width):
                ladder = ", ".join(map(str, self.suitable_widths()))
                raise MupkitError(f"Width {width} cannot work: {problem}. These do: {ladder}.")

    def suitable_widths(self, first: int = 64) -> list[int]:
        for start in range(first, 1025, 4):
            if not any(self.problem(start * factor) for factor in (1, 2, 4, 8)):
                return [start * factor for factor in (1, 2, 4, 8)]
        raise MupkitError(f"{self.name} builds at no usual width: {self.problem(first)}")

    def default_base_width(self, width: int) -> int:
        bases = range(min(width, 256), 0, -1)
        return next((b for b in bases if not (self.problem(b) or self.problem(2 * b))), width)


def _neox_ratios(architecture: Architecture) -> dict[str, float]:
    return {
        "MLP size / width": architecture.mlp_size / architecture.hidden_size,
        KV_GROUP: architecture.num_attention_heads / architecture.kv_heads,
    }


def _stated_ratios(ratios: dict[str, float], heads: int) -> dict[str, float]:
    """Return the ratios to keep. A single key-value head stays single, so its group changes."""
    return {key: value for key, value in ratios.items() if (key, value) != (KV_GROUP, heads)}


@dataclass(frozen=True)
class _BuiltIn(ModelSpec):
    build: NeoXBuilder

    def ratios(self, width: int) -> Mapping[str, float]:
        return _neox_ratios(self.build.architecture(width))

    def try_width(self, width: int) -> None:
        self.build.architecture(width)

    def multipliers(self, config: RunConfig) -> dict[str, float]:
        learned = self.build.config.pos_emb == "learned"
        return {"embed_pos": config.mup_rp_embedding_mult} if learned else {}

    def config_values(self, width: int, depth: int | None) -> dict[str, Any]:
        architecture = self.build.architecture(width, depth)
        unused = set() if architecture.use_qk_layernorm else {"use_qk_layernorm"}
        values = architecture.model_dump(mode="json", exclude=unused)
        return super().config_values(width, depth) | values


@dataclass(frozen=True)
class _HuggingFace(ModelSpec):
    build: HuggingFaceBuilder
    vocab_size: int = 256

    def try_width(self, width: int) -> None:
        unit = self.head_size or 4 * (self.build.heads or 1)
        if width % unit and not self.build.is_own_size(width):
            raise MupkitError(f"it must be a multiple of {unit}")

    def ratios(self, width: int) -> Mapping[str, float]:
        return ratios_of(self.build.resized(width))

    def with_rounded_sizes(self) -> ModelSpec | None:
        if self.build.rounded:
            return None
        return replace(self, build=replace(self.build, rounded=True))

    def batch(self, inputs: Tensor, targets: Tensor) -> Any:
        if not self.build.masked:
            return inputs, targets
        # Every row hides as many tokens, so that ranks' mean losses average to the batch's.
        rows, length = inputs.shape
        hidden = (torch.arange(length) + torch.arange(rows)[:, None]) % _MASK_EVERY == 0
        masked = inputs.masked_fill(hidden, self.vocab_size - 1)
        return {"input_ids": masked, "labels": inputs.masked_fill(~hidden, -100)}


def _heads(config: RunConfig, heads: int, head_size: int, proxy: Sequence[int] | None) -> Any:
    """Return the builder's `heads` and `head_size`: the one that stays fixed, and None."""
    if proxy is None:
        # Many heads could not keep their number in a narrow model, so they keep their size.
        grow = config.mup_grow or ("heads" if heads > 8 else "head_size")
        return (None, head_size) if grow == "heads" else (heads, None)
    if config.mup_grow == "heads":
        return None, _PROXY_HEAD_SIZE
    roomy = all(w % (8 * heads) == 0 and w >= _PROXY_HEAD_SIZE * heads for w in proxy or [64])
    return heads if roomy or heads < _PROXY_HEADS else _PROXY_HEADS, None


def _shrunk(sizes: dict[str, tuple[Any, Any]]) -> list[str]:
    changes = [f"{key} {old} -> {new}" for key, (old, new) in sizes.items() if old and old != new]
    return [f"Shrunk to a proxy of the same architecture: {', '.join(changes)}."] if changes else []


def _builtin(config: RunConfig, vocab_size: int, proxy: Sequence[int] | None) -> ModelSpec:
    full = config.architecture
    width, depth, notes = full.hidden_size, full.num_layers, []
    heads, head_size = _heads(config, full.num_attention_heads, full.head_size, proxy)
    changes: dict[str, Any] = {"padded_vocab_size": vocab_size}
    if proxy is not None:
        depth = depth if "num_layers" in config.overrides or depth <= 4 else 2
        changes["max_position_embeddings"] = None
        if head_size and 1 < full.kv_heads < full.num_attention_heads:
            # Groups that every narrow width can fill.
            changes["num_kv_heads"] = max(2, full.num_attention_heads // 2)
        sizes = {
            "layers": (full.num_layers, depth),
            "heads": (full.num_attention_heads, heads or f"width / {head_size}"),
            "vocabulary": (full.padded_vocab_size, vocab_size),
            "width": (width if width > max(proxy or [512]) else None, "as checked"),
        }
        notes = _shrunk(sizes)
    architecture = full.model_copy(update=changes)
    builder = NeoXBuilder(architecture, heads, head_size, config.checkpoint_activations)
    ratios = _stated_ratios(_neox_ratios(full), full.num_attention_heads)
    return _BuiltIn(
        "mupkit's NeoX-style model", builder, width, depth, vocab_size, head_size, notes, ratios
    )


def _huggingface(
    config: RunConfig, name: str, vocab_size: int | None, proxy: Sequence[int] | None
) -> ModelSpec:
    full = load_config(name)
    try:
        width, count, depth = full.hidden_size, full.num_attention_heads, full.num_hidden_layers
    except AttributeError as error:
        raise MupkitError(f"hf:{name} is not a text transformer that mupkit can resize.") from error
    vocab_size = vocab_size or full.vocab_size
    overrides: dict[str, Any] = {"vocab_size": vocab_size}
    if is_model_type(name):  # its default size is an accident, often of billions of weights
        width = DEFAULT_MODEL["hidden_size"]
        proxy = proxy or []
    heads, head_size = _heads(config, count, width // count, proxy)
    notes: list[str] = []
    if proxy is not None:
        sizes = {
            "layers": (depth, config.num_layers or min(depth, 2)),
            "heads": (count, heads or f"width / {head_size}"),
            "vocabulary": (full.vocab_size, vocab_size),
        }
        # Without dropout, ranks that share a batch measure what one process does.
        overrides |= {k: 0.0 for k, v in vars(full).items() if "drop" in k and type(v) is float}
        overrides["use_cache"] = False
        for key in EXPERT_COUNTS:
            if (vars(full).get(key) or 0) > 8:
                overrides |= {key: 8, "num_experts_per_tok": 2}
                sizes["experts"] = getattr(full, key), 8
        depth = min(depth, 2)
        notes = _shrunk(sizes)
    elif vocab_size != full.vocab_size:
        notes = [
            f"The vocabulary is {vocab_size}, where hf:{name} has {full.vocab_size}. "
            f"--vocab-size {full.vocab_size} keeps that."
        ]
    builder = HuggingFaceBuilder(
        full,
        heads,
        head_size,
        overrides=tuple(overrides.items()),
        rounded=is_model_type(name),
        max_kv_group=2 if proxy is not None and head_size else None,
    )
    width, depth = config.hidden_size or width, config.num_layers or depth
    ratios = _stated_ratios(ratios_of(full), count)
    return _HuggingFace(f"hf:{name}", builder, width, depth, vocab_size, head_size, notes, ratios)


def load_model(
    config: RunConfig, vocab_size: int | None, proxy: Sequence[int] | None = None
) -> ModelSpec:
    """Return a config's model. With `proxy`, the widths to check if known, it is made small."""
    spec = config.mupkit_model
    if spec is None:
        return _builtin(config, vocab_size or 256, proxy)
    if spec.startswith("hf:"):
        return _huggingface(config, spec.removeprefix("hf:"), vocab_size, proxy)
    build, depth = import_function(spec), config.num_layers
    try:
        inspect.signature(build).bind(*([1] if depth is None else [1, 1]))
    except TypeError as error:
        wanted = "a width" if depth is None else "a width and a depth"
        raise MupkitError(f"{spec} must take {wanted} ({error}). See --layers.") from error
    return ModelSpec(spec, build, config.hidden_size, depth)
