"""The built-in model's settings, under NeoX's names and with its defaults."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from mupkit.util import limits, migrations
from mupkit.util.fields import Choice, Count, Fraction, Positive, Settings

InitMethod = Annotated[
    Literal[
        "normal", "scaled_normal", "single_residual_scaled_normal", "small_init", "wang_init",
        "xavier_uniform", "xavier_normal", "orthogonal", "scaled_orthogonal",
    ],
    Choice,
]  # fmt: skip
GATED = ("geglu", "reglu", "swiglu", "glu", "bilinear")


class Architecture(Settings):
    """What the built-in model is built from.

    Args:
        **settings: GPT-NeoX's keys for sizes, layers and init, as in docs/reference/configs.md.

    Raises:
        pydantic.ValidationError: If a value is out of range, or the sizes do not fit together.

    Example:
        >>> Architecture(num_layers=2, hidden_size=64, num_attention_heads=4).head_size
        16
    """

    num_layers: Annotated[Count, Field(le=limits.LAYERS)]
    hidden_size: Count
    num_attention_heads: Count
    num_kv_heads: Count | None = None
    intermediate_size: Count | None = None
    expansion_factor: Positive | None = None
    mlp_multiple_of: Count = 1
    padded_vocab_size: Count | None = None
    seq_length: Count = 64
    max_position_embeddings: Count | None = None
    sliding_window_width: Count | None = None
    pos_emb: Annotated[Literal["learned", "rotary", "alibi", "none"], Choice] = "learned"
    rotary_pct: Fraction = 1.0
    rotary_emb_base: Positive = 10000.0
    norm: Annotated[Literal["layernorm", "rmsnorm"], Choice] = "layernorm"
    layernorm_epsilon: Positive = 1e-5
    rms_norm_epsilon: Positive = 1e-8
    activation: Annotated[
        Literal[
            "gelu", "relu", "silu", "swish", "mish", "softsign",
            "geglu", "reglu", "swiglu", "glu", "bilinear",
        ],
        Choice,
    ] = "gelu"  # fmt: skip
    use_qk_layernorm: bool = False
    gpt_j_residual: bool = False
    gpt_j_tied: bool = False
    no_weight_tying: bool = False
    use_bias_in_norms: bool = True
    use_bias_in_attn_linear: bool = True
    use_bias_in_mlp: bool = True
    attention_dropout: Fraction = 0.0
    hidden_dropout: Fraction = 0.0
    init_method: InitMethod = "normal"
    output_layer_init_method: InitMethod = "scaled_normal"
    init_method_std: Positive = 0.02

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.with_added_fields(type(self), state))

    @model_validator(mode="after")
    def _fits_together(self) -> "Architecture":
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_kv_heads")
        if self.use_qk_layernorm and self.kv_heads != self.num_attention_heads:
            raise ValueError(
                "use_qk_layernorm has one norm for queries and keys; drop num_kv_heads"
            )
        if self.intermediate_size and self.expansion_factor:
            raise ValueError("set intermediate_size or expansion_factor, not both")
        if self.pos_emb == "rotary" and (self.rotary_size < 2 or self.rotary_size % 2):
            raise ValueError("rotary_pct times the head size must be even, and at least 2")
        return self

    @property
    def head_size(self) -> int:
        """The size of one head."""
        return self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        """The number of key/value heads."""
        return self.num_kv_heads or self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        """How much of a head is rotated."""
        return int(self.head_size * self.rotary_pct) if self.pos_emb == "rotary" else 0

    @property
    def vocab_size(self) -> int:
        """The number of tokens; bytes by default."""
        return self.padded_vocab_size or 256

    @property
    def mlp_size(self) -> int:
        """The input size of the MLP's last layer. A gated MLP gets a third of what is set."""
        size = self.intermediate_size or int((self.expansion_factor or 4) * self.hidden_size)
        if self.activation in GATED:
            size = int(size * 2 / 3) // 2
        return -(-size // self.mlp_multiple_of) * self.mlp_multiple_of
