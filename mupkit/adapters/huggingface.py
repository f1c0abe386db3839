"""Build stock Hugging Face models at any width from a model type, a config file or a hub name."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from mupkit.errors import MupkitError, describe, require
from mupkit.files import read_json

_INNER_SIZES = (
    "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "moe_intermediate_size",
    "shared_expert_intermediate_size", "word_embed_proj_dim", "d_ff", "hidden_dim",
    "embedding_size",
)  # fmt: skip
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_HEAD_SIZES = ("head_dim", "query_pre_attn_scalar", "rotary_dim")


def is_model_type(name: str) -> bool:
    return name.lower() in require("transformers", "hf").CONFIG_MAPPING


def config_file(name: str) -> Path | None:
    """None for a model type or a hub name."""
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


@dataclass(frozen=True)
class HuggingFaceBuilder:
    """(width, depth) -> model. Give either the count of `heads` or a `head_size`."""

    config: Any
    heads: int | None = None
    head_size: int | None = None
    attention: str | None = None
    overrides: tuple[tuple[str, Any], ...] = ()

    @property
    def masked(self) -> bool:
        """Whether this is an encoder, trained to fill in masked tokens."""
        auto = require("transformers", "hf").MODEL_FOR_MASKED_LM_MAPPING
        return type(self.config) in auto and not getattr(self.config, "is_decoder", False)

    def kv_group(self) -> int:
        """Query heads per key/value head."""
        counts = [vars(self.config).get(key) for key in _KV_HEADS]
        heads: int = self.config.num_attention_heads
        return heads // next(filter(None, counts), heads)

    def _resized(self, width: int, depth: int | None) -> Any:
        old, config = self.config, copy.deepcopy(self.config)
        heads = self.heads or width // (self.head_size or 1)
        size = width // heads
        old_size = getattr(old, "head_dim", None) or old.hidden_size // old.num_attention_heads
        config.hidden_size, config.num_attention_heads = width, heads
        values = vars(config)
        for key in _INNER_SIZES:
            if isinstance(values.get(key), int):
                values[key] = round(width * max(1, round(8 * values[key] / old.hidden_size)) / 8)
        for key in set(_KV_HEADS) & values.keys():
            values[key] = max(1, heads // min(self.kv_group(), self.heads or 2))
        for key, value in values.items():
            if key.endswith(_HEAD_SIZES) and value:
                values[key] = max(2, 2 * round(value * size / old_size / 2))
        if depth is not None:
            config.num_hidden_layers = depth
            for key in ("layer_types", "mlp_layer_types"):
                if values.get(key):
                    values[key] = (list(values[key]) * depth)[:depth]
        for key, value in self.overrides:
            setattr(config, key, value)
        for key in [key for key in values if key.endswith("_token_id")]:
            if not isinstance(values[key], int) or values[key] >= config.vocab_size:
                values[key] = None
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
        config = self._resized(width, depth)
        try:
            model: nn.Module = auto.from_config(
                config, attn_implementation=self.attention, dtype="float32"
            )
        except (ValueError, TypeError, AssertionError, AttributeError) as error:
            raise MupkitError(
                f"Cannot build {config.model_type} at width {width}: {describe(error)}"
            ) from error
        return model
