"""A GPT-NeoX-style decoder. It knows nothing of muP, and is patched like any other model.

Parameter names and the fused query-key-value layout are those of Hugging Face's GPT-NeoX.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from mupkit.neox.settings import GATED, Architecture
from mupkit.util.sharding_compat import gathered

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu, "relu": F.relu, "silu": F.silu, "swish": F.silu, "mish": F.mish,
    "softsign": F.softsign, "geglu": F.gelu, "reglu": F.relu, "swiglu": F.silu,
    "glu": torch.sigmoid, "bilinear": torch.positive,
}  # fmt: skip
_BRANCH_OUTPUTS = ("attention.dense.weight", "mlp.dense_4h_to_h.weight")


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Draw nothing. The model initializes each weight, so this draw would be thrown away."""


def _norm(config: Architecture) -> nn.Module:
    if config.norm == "rmsnorm":
        return nn.RMSNorm(config.hidden_size, eps=config.rms_norm_epsilon)
    return nn.LayerNorm(config.hidden_size, config.layernorm_epsilon, bias=config.use_bias_in_norms)


class _HeadRMSNorm(nn.Module):
    """RMSNorm of each head apart, as in NeoX, whose LayerNorm takes them all together."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.head_size, self.eps = config.head_size, config.rms_norm_epsilon
        self.weight = nn.Parameter(torch.ones(config.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (-1, self.head_size))
        return F.rms_norm(heads, (self.head_size,), eps=self.eps).flatten(-2) * self.weight


def alibi_slopes(heads: int) -> list[float]:
    """Return 2^(-8i/n) for n a power of two. Further heads take the slopes between those."""
    whole = 1 << (heads.bit_length() - 1)
    positions = [*range(1, whole + 1), *(index + 0.5 for index in range(heads - whole))]
    return [2 ** (-8 * position / whole) for position in positions]


def _alibi(query: Tensor, mask: Tensor | None) -> Tensor:
    """Return ALiBi's bias on the scores, with -inf on the keys that a query does not see."""
    position = torch.arange(query.shape[-2], device=query.device)
    distance = position[:, None] - position
    slopes = torch.tensor(alibi_slopes(query.shape[1]), device=query.device)
    visible = distance >= 0 if mask is None else mask
    return torch.where(visible, -slopes[:, None, None] * distance, -torch.inf).to(query.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each feature with its partner in the other half. `sin` is negative in the first half."""
    size = cos.shape[-1]
    if size == x.shape[-1]:
        return x * cos + x.roll(size // 2, -1) * sin
    turning, rest = x.split([size, x.shape[-1] - size], dim=-1)
    return torch.cat([_rotate(turning, cos, sin), rest], dim=-1)


def visible_keys(tokens: Tensor, padding: Tensor | None, window: int | None) -> Tensor:
    """Return a mask of the keys that each query sees. Padding sees itself, so no row is empty."""
    position = torch.arange(tokens.shape[-1], device=tokens.device)
    distance = (position[:, None] - position)[None, None]
    mask = (distance >= 0) & (distance <= (window or tokens.shape[-1]))
    return mask if padding is None else mask & (padding.bool()[:, None, None] | (distance == 0))


class Attention(nn.Module):
    alibi = False

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.head_size, self.kv_heads = config.head_size, config.kv_heads
        self.group = config.num_attention_heads // config.kv_heads
        self.rotary_size, self.rotary_base = config.rotary_size, config.rotary_emb_base
        self.dropout = config.attention_dropout
        self.scaling = config.head_size**-0.5
        width, bias = config.hidden_size, config.use_bias_in_attn_linear
        self.query_key_value = _Linear(width, width + 2 * self.kv_heads * self.head_size, bias)
        self.dense = _Linear(width, width, bias)
        if config.pos_emb == "alibi":
            self.alibi = True
        if config.use_qk_layernorm:
            self.qk_layernorm = _HeadRMSNorm(config) if config.norm == "rmsnorm" else _norm(config)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        fused = self.query_key_value(x).unflatten(-1, (self.kv_heads, -1, self.head_size))
        parts = fused.split([self.group, 1, 1], dim=-2)
        query, key, value = (part.flatten(2, 3) for part in parts)
        if norm := getattr(self, "qk_layernorm", None):
            query, key = (norm(part.flatten(2)).view(part.shape) for part in (query, key))
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        if self.alibi:
            mask = _alibi(query, mask)
        if self.rotary_size:
            steps = torch.arange(0, self.rotary_size, 2, device=x.device) / self.rotary_size
            angles = torch.arange(x.shape[1], device=x.device)[:, None] / self.rotary_base**steps
            cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
            cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
            query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        mixed = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            is_causal=mask is None,
            dropout_p=self.dropout if self.training else 0.0,
            scale=self.scaling,
            enable_gqa=self.group > 1,
        )
        return self.dense(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.activation, self.gated = config.activation, config.activation in GATED
        width, inner, bias = config.hidden_size, config.mlp_size, config.use_bias_in_mlp
        self.dense_h_to_4h = _Linear(width, inner * (2 if self.gated else 1), bias)
        self.dense_4h_to_h = _Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden, activate = self.dense_h_to_4h(x), _ACTIVATIONS[self.activation]
        if self.gated:
            linear, gate = hidden.chunk(2, dim=-1)
            return self.dense_4h_to_h(linear * activate(gate))
        return self.dense_4h_to_h(activate(hidden))


class Block(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.parallel, self.dropout = config.gpt_j_residual, config.hidden_dropout
        self.input_layernorm = _norm(config)
        self.attention = Attention(config)
        shared = config.gpt_j_residual and config.gpt_j_tied
        self.post_attention_layernorm = None if shared else _norm(config)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        normed = self.input_layernorm(x)
        attended = x + F.dropout(self.attention(normed, mask), self.dropout, self.training)
        if self.post_attention_layernorm is not None:
            normed = self.post_attention_layernorm(x if self.parallel else attended)
        return attended + F.dropout(self.mlp(normed), self.dropout, self.training)


def _draw(weight: Tensor, method: str, config: Architecture) -> None:
    """Fill a matrix by one of GPT-NeoX's init methods."""
    width, layers, std = config.hidden_size, config.num_layers, config.init_method_std
    stds = {
        "normal": std,
        "scaled_normal": std / math.sqrt(2 * layers),
        "single_residual_scaled_normal": std / math.sqrt(layers),
        "small_init": math.sqrt(2 / (5 * width)),
        "wang_init": 2 / (layers * math.sqrt(width)),
    }
    if method in stds:
        nn.init.normal_(weight, std=stds[method])
    elif method.endswith("orthogonal"):
        nn.init.orthogonal_(weight, gain=math.sqrt(2 / (1 if method == "orthogonal" else layers)))
    else:
        getattr(nn.init, f"{method}_")(weight)


class GPTNeoX(nn.Module):
    """Token ids, and optionally a padding mask that is 1 on real tokens -> logits."""

    def __init__(self, config: Architecture, *, checkpoint_activations: bool = False) -> None:
        super().__init__()
        self.config, self.checkpoint_activations = config, checkpoint_activations
        width, positions = config.hidden_size, config.max_position_embeddings or config.seq_length
        self.embed_in = nn.Embedding(config.vocab_size, width)
        self.embed_pos = nn.Embedding(positions, width) if config.pos_emb == "learned" else None
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.final_layer_norm = _norm(config)
        self.embed_out = _Linear(width, config.vocab_size, bias=False)
        if not config.no_weight_tying:
            self.embed_out.weight = self.embed_in.weight
        self.init_weights()

    def init_weights(self) -> None:
        """Draw every weight anew, by the config's init methods."""
        config = self.config
        for name, parameter in self.named_parameters():
            with gathered([parameter], write=True):
                if parameter.ndim == 1:
                    nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
                elif name.endswith(_BRANCH_OUTPUTS):
                    _draw(parameter, config.output_layer_init_method, config)
                else:
                    _draw(parameter, config.init_method, config)

    def embed(self, tokens: Tensor) -> Tensor:
        x = self.embed_in(tokens)
        if self.embed_pos is not None:
            x = x + self.embed_pos(torch.arange(tokens.shape[-1], device=tokens.device))
        return F.dropout(x, self.config.hidden_dropout, self.training)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        window = self.config.sliding_window_width
        plain = attention_mask is None and window is None
        mask = None if plain else visible_keys(input_ids, attention_mask, window)
        x = self.embed(input_ids)
        for layer in self.layers:
            if self.checkpoint_activations and self.training:
                x = checkpoint(layer, x, mask, use_reentrant=False)
            else:
                x = layer(x, mask)
        return self.embed_out(self.final_layer_norm(x))
