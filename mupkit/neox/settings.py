"""The GPT-NeoX settings that mupkit acts on, under NeoX's names and with its defaults."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _lower(value: Any) -> Any:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


_Choice = BeforeValidator(_lower)
Count = Annotated[int, Field(gt=0, lt=2**40), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
InitMethod = Annotated[
    Literal[
        "normal", "scaled_normal", "single_residual_scaled_normal", "small_init", "wang_init",
        "xavier_uniform", "xavier_normal", "orthogonal", "scaled_orthogonal",
    ],
    _Choice,
]  # fmt: skip
GATED = ("geglu", "reglu", "swiglu", "glu", "bilinear")


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True)


class Architecture(_Settings):
    """What the built-in model is built from."""

    num_layers: Annotated[Count, Field(le=4096)]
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
    pos_emb: Annotated[Literal["learned", "rotary", "none"], _Choice] = "learned"
    rotary_pct: Share = 1.0
    rotary_emb_base: Positive = 10000.0
    norm: Annotated[Literal["layernorm", "rmsnorm"], _Choice] = "layernorm"
    layernorm_epsilon: Positive = 1e-5
    rms_norm_epsilon: Positive = 1e-8
    activation: Annotated[
        Literal[
            "gelu", "relu", "silu", "swish", "mish", "softsign",
            "geglu", "reglu", "swiglu", "glu", "bilinear",
        ],
        _Choice,
    ] = "gelu"  # fmt: skip
    gpt_j_residual: bool = False
    gpt_j_tied: bool = False
    no_weight_tying: bool = False
    use_bias_in_norms: bool = True
    use_bias_in_attn_linear: bool = True
    use_bias_in_mlp: bool = True
    attention_dropout: Share = 0.0
    hidden_dropout: Share = 0.0
    init_method: InitMethod = "normal"
    output_layer_init_method: InitMethod = "scaled_normal"
    init_method_std: Positive = 0.02

    @model_validator(mode="after")
    def _fits_together(self) -> "Architecture":
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_kv_heads")
        if self.intermediate_size and self.expansion_factor:
            raise ValueError("set intermediate_size or expansion_factor, not both")
        if self.pos_emb == "rotary" and (self.rotary_size < 2 or self.rotary_size % 2):
            raise ValueError("rotary_pct times the head size must be even, and at least 2")
        return self

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_pct) if self.pos_emb == "rotary" else 0

    @property
    def vocab_size(self) -> int:
        return self.padded_vocab_size or 256

    @property
    def mlp_size(self) -> int:
        """The input size of the MLP's last layer. A gated MLP gets a third of what is set."""
        size = self.intermediate_size or int((self.expansion_factor or 4) * self.hidden_size)
        if self.activation in GATED:
            size = int(size * 2 / 3) // 2
        return -(-size // self.mlp_multiple_of) * self.mlp_multiple_of


class OptimizerParams(_Settings):
    lr: Positive | None = None
    betas: tuple[Share, Share] | None = None
    eps: Positive | None = None
    momentum: Share | None = None
    weight_decay: NonNegative | None = None
    adjust_lr_fn: Annotated[Literal["original", "match_rms_adamw"], _Choice] | None = None


class OptimizerSection(_Settings):
    type: Annotated[str, _Choice] = "adam"
    params: OptimizerParams = OptimizerParams()


class Training(_Settings):
    """How a model is trained and parametrized. docs/configs.md lists the keys NeoX lacks."""

    optimizer: OptimizerSection = OptimizerSection()
    weight_decay: NonNegative = 0.1
    gradient_clipping: NonNegative = 1.0
    train_iters: Count = 150
    lr_decay_iters: Count | None = None
    lr_decay_style: Annotated[Literal["constant", "linear", "cosine", "exponential"], _Choice] = (
        "linear"
    )
    warmup: Share = 0.01
    min_lr: NonNegative = 0.0
    train_batch_size: Count | None = None
    train_micro_batch_size_per_gpu: Count | None = None
    gradient_accumulation_steps: Count = 1
    eval_interval: Count = 1000
    eval_iters: Whole = 10
    checkpoint_factor: Count = 1000
    checkpoint_activations: bool = False
    pipe_parallel_size: Whole = 0
    seed: Whole = 1234
    data_path: str | None = None
    train_data_paths: list[str] | None = None
    valid_data_paths: list[str] | None = None
    tokenizer_type: str | None = None
    vocab_file: str | None = None
    make_vocab_size_divisible_by: Count = 128
    precision: Annotated[Literal["fp32", "fp16", "bfloat16", "bf16"], _Choice] | None = None
    fp16: dict[str, Any] | None = None
    bf16: dict[str, Any] | None = None
    zero_optimization: dict[str, Any] | None = None

    use_mup: bool | None = None
    base_shapes_file: str | None = None
    mup_init_scale: Positive = 1.0
    mup_attn_temp: Positive = 1.0
    mup_output_temp: Positive = 1.0
    mup_embedding_mult: Positive = 1.0
    mup_rp_embedding_mult: Positive = 1.0
    mup_base_width: Count | None = None
    mup_base_depth: Count | None = None
    mup_depth_alpha: Share = 1.0
    mup_grow: Annotated[Literal["heads", "head_size"], _Choice] | None = None
    mup_zero_readout: bool = False
    mup_zero_query: bool = False
    mupkit_model: str | None = None
    mupkit_tokenizer: str | None = None
    mupkit_version: Count = 1
