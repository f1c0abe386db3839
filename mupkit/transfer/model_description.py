"""A model as its config describes it, so that a proxy and a target can be compared and built."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from mupkit.adapters.huggingface import HuggingFaceBuilder
from mupkit.neox.resize import NeoXBuilder
from mupkit.proxy.models import ModelSpec

# Keys that a proxy is meant to shrink, or that change no layer. Ratios stand for the sizes.
_FREE = (
    "size", "dim", "layers", "layer", "heads", "head", "embd", "inner", "d_model", "d_ff",
    "positions", "position_embeddings", "ctx", "length", "token_id", "layer_types",
    "expansion_factor", "mlp_multiple_of", "query_pre_attn_scalar", "dtype", "use_cache",
    "architectures", "version", "name_or_path",
)  # fmt: skip


@dataclass(frozen=True)
class ModelDescription:
    """The built-in model or one of Hugging Face's."""

    spec: ModelSpec
    builder: NeoXBuilder | HuggingFaceBuilder

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        assert isinstance(spec.build, NeoXBuilder | HuggingFaceBuilder)
        return cls(spec, spec.build)

    @property
    def family(self) -> str:
        if isinstance(self.builder, NeoXBuilder):
            return "GPT-NeoX"
        return f"Hugging Face's {self.builder.config.model_type}"

    @property
    def width(self) -> int:
        return int(self.builder.config.hidden_size)

    @property
    def depth(self) -> int:
        if isinstance(self.builder, NeoXBuilder):
            return self.builder.config.num_layers
        return int(self.builder.config.num_hidden_layers)

    @property
    def heads(self) -> int:
        return int(self.builder.config.num_attention_heads)

    def heads_at(self, width: int) -> int | None:
        """Return the heads that a sweep gives this width, or None if they do not fill it."""
        heads = self.builder.heads or width // (self.builder.head_size or 1)
        return heads if heads and width % (self.builder.head_size or heads) == 0 else None

    @property
    def _values(self) -> dict[str, Any]:
        if isinstance(self.builder, NeoXBuilder):
            return self.builder.config.model_dump()
        return dict(self.builder.config.to_dict())

    @property
    def init(self) -> dict[str, Any]:
        """Return the config's keys that describe the init."""
        words = {"init", "initializer"}
        return {key: value for key, value in self._values.items() if words & set(key.split("_"))}

    @property
    def layers(self) -> dict[str, Any]:
        """Return the config's keys that should be the same in a proxy, apart from the init's."""
        free_endings = tuple(f"_{word}" for word in _FREE)
        init = self.init
        return {
            key: value
            for key, value in self._values.items()
            if key not in init and not f"_{key}".endswith(free_endings)
        }

    def _builder_with(self, changes: dict[str, Any]) -> Any:
        if isinstance(self.builder, NeoXBuilder):
            return replace(self.builder, config=self.builder.config.model_copy(update=changes))
        config = copy.deepcopy(self.builder.config)
        config.update(changes)
        return replace(self.builder, config=config, rounded=False, max_kv_group=None, overrides=())

    def build(self, init: dict[str, Any]) -> nn.Module:
        """Return the model at its own size, with this init."""
        return replace(self._builder_with(init), heads=self.heads, head_size=None)(self.width)

    def narrow(self, base_width: int, base_heads: int, init: dict[str, Any]) -> Any:
        """Return a builder, (width, depth) -> model, with the proxy's heads at the base width."""
        if self._values.get("pos_emb") == "rotary":
            init = init | {"pos_emb": "none"}  # no weights, and a narrow head may not fit them
        if base_width * self.heads == self.width * base_heads:
            return replace(self._builder_with(init), heads=None, head_size=base_width // base_heads)
        return replace(self._builder_with(init), heads=base_heads, head_size=None)
