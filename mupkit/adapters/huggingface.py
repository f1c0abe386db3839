"""Build stock Hugging Face models at any width from a model type, a config file or a hub name."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from mupkit.errors import MupkitError, describe, require
from mupkit.util.files import read_json

_INNER_SIZES = (
    "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "moe_intermediate_size",
    "shared_expert_intermediate_size", "word_embed_proj_dim", "d_ff", "hidden_dim",
    "embedding_size",
)  # fmt: skip
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_HEAD_SIZES = ("head_dim", "query_pre_attn_scalar", "rotary_dim")
KV_GROUP = "heads / key-value heads"
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def is_model_type(name: str) -> bool:
    return name.lower() in require("transformers", "hf").CONFIG_MAPPING


def config_file(name: str) -> Path | None:
    """Return the config's path, or None for a model type or a hub name."""
    path = Path(name) / "config.json" if Path(name).is_dir() else Path(name)
    return path if not is_model_type(name) and (path.is_file() or path.suffix == ".json") else None


def load_config(name: str) -> Any:
    transformers = require("transformers", "hf")
    try:
        if is_model_type(name):
            return transformers.AutoConfig.for_model(name.lower())
        if path := config_file(name):
            return transformers.AutoConfig.for_model(**read_json(path))
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except MupkitError:
        raise
    except Exception as error:
        raise MupkitError(
            f"hf:{name} is no model type, config.json or reachable hub name ({describe(error)})."
        ) from error


def _kv_heads(config: Any) -> int:
    counts = (vars(config).get(key) for key in _KV_HEADS)
    return int(next(filter(None, counts), config.num_attention_heads))


def _head_size(config: Any) -> int:
    stated = getattr(config, "head_dim", None)
    return int(stated or config.hidden_size // config.num_attention_heads)


def ratios_of(config: Any) -> dict[str, float]:
    """Return the proportions that make an architecture, whatever its width."""
    width = config.hidden_size
    heads = config.num_attention_heads
    values = vars(config)
    inner = [key for key in _INNER_SIZES if isinstance(values.get(key), int)]
    ratios = {f"{key} / width": values[key] / width for key in inner}
    ratios["heads x head size / width"] = heads * _head_size(config) / width
    ratios[KV_GROUP] = heads / _kv_heads(config)
    return ratios


@dataclass(frozen=True)
class HuggingFaceBuilder:
    """(width, depth) -> model. Give either the count of `heads` or a `head_size`."""

    config: Any
    heads: int | None = None
    head_size: int | None = None
    attention: str | None = None
    overrides: tuple[tuple[str, Any], ...] = ()
    rounded: bool = True
    """Round inner sizes to eighths of the width, and let the heads fill the width exactly."""
    max_kv_group: int | None = None
    """For a proxy, whose narrowest width has too few heads to fill a large group."""

    @property
    def masked(self) -> bool:
        """Whether this is an encoder, trained to fill in masked tokens."""
        auto = require("transformers", "hf").MODEL_FOR_MASKED_LM_MAPPING
        return type(self.config) in auto and not getattr(self.config, "is_decoder", False)

    def _inner_size(self, size: int, width: int) -> int:
        ratio = size / self.config.hidden_size
        if self.rounded:
            return round(width * max(1, round(8 * ratio)) / 8)
        # Fused experts' kernels need aligned rows.
        unit = 8 if any(vars(self.config).get(key) for key in EXPERT_COUNTS) else 1
        return int(unit * max(1, round(width * ratio / unit)))

    def _kv_heads_for(self, heads: int) -> int:
        group: int = self.config.num_attention_heads // _kv_heads(self.config)
        if self.rounded:
            return max(1, heads // min(group, self.heads or 2))
        if _kv_heads(self.config) == 1:
            return 1
        largest = min(group, self.max_kv_group or group)
        return heads // max(size for size in range(1, largest + 1) if heads % size == 0)

    def _set_width(self, config: Any, width: int) -> None:
        old = self.config
        values = vars(config)
        heads = self.heads or width // (self.head_size or 1)
        old_share = _head_size(old) if self.rounded else old.hidden_size / old.num_attention_heads
        config.hidden_size, config.num_attention_heads = width, heads
        for key in _INNER_SIZES:
            if isinstance(values.get(key), int):
                values[key] = self._inner_size(values[key], width)
        for key in set(_KV_HEADS) & values.keys():
            values[key] = self._kv_heads_for(heads)
        for key, value in values.items():
            if key.endswith(_HEAD_SIZES) and value:
                values[key] = max(2, 2 * round(value * (width // heads) / old_share / 2))

    def is_own_size(self, width: int) -> bool:
        """Whether this is the config's own model, which is then left exactly as it is."""
        heads = self.config.num_attention_heads
        keeps_heads = self.heads == heads or self.head_size == width // heads
        exact = not (self.rounded or self.max_kv_group)
        return bool(exact and width == self.config.hidden_size and keeps_heads)

    def resized(self, width: int, depth: int | None = None) -> Any:
        config = copy.deepcopy(self.config)
        values = vars(config)
        if not self.is_own_size(width):
            self._set_width(config, width)
        if depth is not None:
            config.num_hidden_layers = depth
            for key in ("layer_types", "mlp_layer_types"):
                if values.get(key):
                    values[key] = (list(values[key]) * depth)[:depth]
        for key, value in self.overrides:
            setattr(config, key, value)
        for key in [key for key in values if key.endswith("_token_id")]:
            ids = values[key] if isinstance(values[key], list) else [values[key]]
            if not all(isinstance(token, int) and token < config.vocab_size for token in ids):
                values[key] = None
        if self.rounded:
            config.use_cache = False
        return config

    def __call__(self, width: int, depth: int | None = None) -> nn.Module:
        transformers = require("transformers", "hf")
        auto = (
            transformers.AutoModelForMaskedLM if self.masked else transformers.AutoModelForCausalLM
        )
        causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if getattr(self.config, "is_encoder_decoder", False) or not (causal or self.masked):
            raise MupkitError(
                f"{self.config.model_type} is neither a decoder nor a masked language model. "
                "Build it in a function of your own, and pass --model module:function."
            )
        config = self.resized(width, depth)
        try:
            model: nn.Module = auto.from_config(
                config, attn_implementation=self.attention, dtype="float32"
            )
        except (ValueError, TypeError, AssertionError, AttributeError) as error:
            raise MupkitError(
                f"Cannot build {config.model_type} at width {width}: {describe(error)}"
            ) from error
        return model
