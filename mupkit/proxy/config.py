"""A run's config, and the reading of NeoX's files, DeepSpeed's file and overrides into it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from mupkit.adapters.base_shapes import read_base_width
from mupkit.engines.deepspeed_config import read_deepspeed
from mupkit.errors import MupkitError
from mupkit.neox.config import NeoXConfig, read_neox
from mupkit.neox.settings import Architecture
from mupkit.proxy.data.corpus import Mixture
from mupkit.proxy.data.tokenizer import stated_vocabulary
from mupkit.scaling.plan.rules import OPTIMIZERS
from mupkit.util import migrations
from mupkit.util.fields import (
    Choice,
    Count,
    Fraction,
    NonNegative,
    Option,
    Positive,
    Settings,
    Whole,
    as_option,
    not_used,
)
from mupkit.util.files import PathLike

VERSION = 1
CONSTANTS = {
    "mup_init_scale": ("init_scale", 1),
    "mup_embedding_mult": ("embedding_mult", 1),
    "mup_attn_temp": ("attention_mult", -1),
    "mup_output_temp": ("output_mult", -1),
}
"""The tuned constants: each key's keyword of `parametrize`, which takes this power of it."""
SIZES = ("hidden_size", "num_layers", "padded_vocab_size", "seq_length")
TOTAL_BATCH = "train_batch_size"
MICRO_BATCH = "train_micro_batch_size_per_gpu"
BATCH_KEYS = (TOTAL_BATCH, MICRO_BATCH, "gradient_accumulation_steps")
_DEFAULT_ROWS = 8
# NeoX's and DeepSpeed's "Adam" decays as AdamW does; "adam_l2" is torch.optim.Adam.
_ALIASES = {"adam": "adamw", "cpu_adam": "adamw", "adam_l2": "adam"}


class OptimizerParams(Settings):
    lr: Positive | None = None
    betas: tuple[Fraction, Fraction] | None = None
    eps: Positive | None = None
    momentum: Fraction | None = None
    weight_decay: NonNegative | None = None
    adjust_lr_fn: Annotated[Literal["original", "match_rms_adamw"], Choice] | None = None
    adam_lr: Positive | None = None
    adam_weight_decay: NonNegative | None = None


class OptimizerSection(Settings):
    type: Annotated[str, Choice] = "adam"
    params: OptimizerParams = OptimizerParams()


class TunedAt(Settings):
    """The batch and the length of the trials that a config's settings came from."""

    train_batch_size: Count | None = None
    seq_length: Count | None = None
    train_iters: Count | None = None


class RunConfig(Settings):
    """How a model is trained and parametrized. A key has GPT-NeoX's name where NeoX has one."""

    optimizer: OptimizerSection = OptimizerSection()
    weight_decay: NonNegative = 0.1
    gradient_clipping: NonNegative = 1.0
    train_iters: Count = 150
    lr_decay_iters: Count | None = None
    lr_decay_style: Annotated[
        Literal["constant", "linear", "cosine", "exponential", "wsd"], Choice
    ] = "linear"
    wsd_decay: Fraction = 0.2
    warmup: Fraction = 0.01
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
    train_data_weights: list[NonNegative] | None = None
    valid_data_weights: list[NonNegative] | None = None
    tokenizer_type: str | None = None
    vocab_file: str | None = None
    make_vocab_size_divisible_by: Count = 128
    precision: Annotated[Literal["fp32", "fp16", "bfloat16", "bf16"], Choice] | None = None
    fp16: dict[str, Option] | None = None
    bf16: dict[str, Option] | None = None
    zero_optimization: dict[str, Option] | None = None

    use_mup: bool | None = None
    base_shapes_file: str | None = None
    mup_init_scale: Positive = 1.0
    mup_attn_temp: Positive = 1.0
    mup_output_temp: Positive = 1.0
    mup_embedding_mult: Positive = 1.0
    mup_rp_embedding_mult: Positive = 1.0
    mup_base_width: Count | None = None
    mup_base_depth: Count | None = None
    mup_depth_alpha: Fraction = 1.0
    mup_grow: Annotated[Literal["heads", "head_size"], Choice] | None = None
    mup_zero_readout: bool = False
    mup_zero_query: bool = False
    mup_fold: bool | None = None
    mup_embedding_lr_exponent: Annotated[float, Field(ge=-1, le=0)] = 0.0
    mupkit_model: str | None = None
    mupkit_loss: str | None = None
    mupkit_optimizer: str | None = None
    mupkit_tokenizer: str | None = None
    mupkit_encoding: str | None = None
    mupkit_tuned_at: TunedAt | None = None
    mupkit_version: Count = 1

    hidden_size: Count | None = None
    num_layers: Count | None = None
    padded_vocab_size: Count | None = None
    seq_length: Count | None = None

    neox: NeoXConfig = Field(default=NeoXConfig(), exclude=True)
    """The files as written, for the built-in model's layers and for what a target config keeps."""
    deepspeed_file: dict[str, Any] = Field(default={}, exclude=True)
    """DeepSpeed's config, less the values that it leaves as "auto"."""
    left_auto: list[str] = Field(default=[], exclude=True)
    overrides: dict[str, Any] = Field(default={}, exclude=True)
    """What was asked for beside the files. Checks and sweeps shrink only the rest."""

    def updated(self, **changes: Any) -> Self:
        """Return a validated copy. None restores a field's default."""
        stated = {key: getattr(self, key) for key in self.model_fields_set}
        return self.neox.validate(type(self), stated | changes)

    def with_lr(self, lr: float | None) -> Self:
        """Return a copy with this learning rate. `adam_lr` keeps its ratio to a stated one."""
        params = self.optimizer.params
        if params.adam_lr and params.lr:
            lr = lr or OPTIMIZERS[self.optimizer_name].default_lr
            params = params.model_copy(update={"adam_lr": params.adam_lr * (lr / params.lr)})
        params = params.model_copy(update={"lr": lr})
        return self.updated(optimizer=self.optimizer.model_copy(update={"params": params}))

    def with_weight_decay(self, decay: float) -> Self:
        """Return a copy with this decay, in the optimizer's section too if it is stated there."""
        if self.optimizer.params.weight_decay is None:
            return self.updated(weight_decay=decay)
        params = self.optimizer.params.model_copy(update={"weight_decay": decay})
        optimizer = self.optimizer.model_copy(update={"params": params})
        return self.updated(weight_decay=decay, optimizer=optimizer)

    @property
    def from_neox(self) -> bool:
        """Whether a file describes a NeoX model, and was not written for mupkit."""
        return "hidden_size" in self.neox.sources and "mupkit_version" not in self.neox.sources

    @property
    def clips_sgd(self) -> bool:
        """Whether steps are clipped by a norm that folding would make grow with the width."""
        clip = self.deepspeed_file.get("gradient_clipping", self.gradient_clipping)
        return bool(clip) and self.optimizer.type == "sgd"

    @property
    def folds(self) -> bool:
        """Whether the model is folded."""
        return not self.clips_sgd if self.mup_fold is None else self.mup_fold

    @property
    def form_is_chosen(self) -> bool:
        """Whether a file or a flag states `mup_fold`."""
        stated = self.overrides.get("mup_fold", self.neox.values.get("mup_fold"))
        return as_option(stated) is not None

    @property
    def architecture(self) -> Architecture:
        return self.neox.architecture({key: getattr(self, key) for key in SIZES})

    @property
    def optimizer_name(self) -> str:
        name = _ALIASES.get(self.optimizer.type, self.optimizer.type)
        if name not in OPTIMIZERS and self.mupkit_optimizer:
            return "adamw"  # for the defaults only
        if name not in OPTIMIZERS:
            raise MupkitError(
                f"The optimizer {name} has no muP rule here. Choose one with --optimizer: "
                f"{', '.join(OPTIMIZERS)}."
            )
        return name

    @property
    def lr(self) -> float:
        return self.optimizer.params.lr or OPTIMIZERS[self.optimizer_name].default_lr

    @property
    def optimizer_options(self) -> dict[str, Any]:
        keys = {"weight_decay", *OPTIMIZERS[self.optimizer_name].config_options}
        stated = self.optimizer.params.model_dump(include=keys, exclude_none=True)
        return {"weight_decay": self.weight_decay} | stated

    def vocabulary(self, data: Mixture | None, *, stated: bool = True) -> int:
        """Return the config's if it is `stated`, or else the tokenizer's, padded as in NeoX."""
        if stated and self.padded_vocab_size:
            return self.padded_vocab_size
        if data and data.tokenizer:
            size = data.tokenizer.vocab_size
        else:
            listed = stated_vocabulary(self.vocab_file)
            size = listed or (data.largest_sampled_token() + 1 if data else 256)
        return -(-size // self.make_vocab_size_divisible_by) * self.make_vocab_size_divisible_by

    def base_width(self, *, missing_ok: bool = False) -> tuple[int | None, list[str]]:
        """Return the base width, if it is stated or in a base-shape file, and notes."""
        file = self.base_shapes_file
        if self.mup_base_width or not file:
            return self.mup_base_width, []
        # NeoX writes one file for each rank.
        path = next((p for p in (file, f"{file}.0") if Path(p).is_file()), None)
        if path is None and missing_ok:
            return None, [f"base_shapes_file {file} is absent, so mupkit chooses the base width."]
        return read_base_width(path or file), []


def _without_auto(section: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return what is stated, and the keys that are left for Hugging Face's Trainer to fill in."""
    kept, left = {}, []
    for key, value in section.items():
        if isinstance(value, dict):
            kept[key], inner = _without_auto(value)
            left += [f"{key}.{name}" for name in inner]
        elif value == "auto":
            left.append(key)
        else:
            kept[key] = value
    return kept, left


def read_config(
    paths: Sequence[PathLike],
    deepspeed: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> RunConfig:
    """Read NeoX's files, DeepSpeed's optimizer over them, and `overrides` over both.

    `overrides` takes the config's keys, and also `optimizer` by name and `lr`.
    """
    overrides = dict(overrides or {})
    encoding = overrides.get("mupkit_encoding")
    neox = read_neox(paths, RunConfig().model_dump(), encoding)
    deepspeed_file, left_auto = _without_auto(
        read_deepspeed(deepspeed, encoding) if deepspeed else {}
    )
    if (section := deepspeed_file.get("optimizer")) is not None:
        # mupkit's default decay is NeoX's, and DeepSpeed's is none.
        values = {"weight_decay": 0.0} | neox.values | {"optimizer": section}
        neox = replace(neox, values=values, sources=neox.sources | {"optimizer": str(deepspeed)})
    if not (overrides.get("mupkit_model") or neox.values.get("mupkit_model")):
        neox = neox.with_default_model()
    values = migrations.upgrade_config(neox.values)
    origins = {"neox": neox, "deepspeed_file": deepspeed_file, "left_auto": left_auto}
    config = neox.validate(RunConfig, values | origins | {"overrides": overrides})
    if config.mupkit_version > VERSION:
        raise MupkitError(
            f"{neox.sources['mupkit_version']} has format version {config.mupkit_version}, newer "
            f"than this mupkit's {VERSION}. Upgrade mupkit."
        )
    changes = dict(overrides)
    kind = overrides.get("optimizer", config.optimizer.type)
    if overrides.get("optimizer") == "adam":
        kind = "adam_l2"
        changes["weight_decay"] = 0.0  # L2 decay does not transfer
    elif kind == "adam" and section and section.get("params", {}).get("adam_w_mode") is False:
        kind = "adam_l2"
    elif kind == "cpu_torch_adam":
        kind = "adam"  # the same optimizer, so the same run
    changes["optimizer"] = config.optimizer.model_copy(update={"type": kind})
    return config.updated(**changes).with_lr(overrides.get("lr", config.optimizer.params.lr))


class BatchSize(NamedTuple):
    rows: int
    accumulation: int
    notes: list[str]


def batch_size(config: RunConfig, replicas: int) -> BatchSize:
    """Return a step's batch, from the three sizes that NeoX and DeepSpeed let a config state.

    Two of them give the third. The flag goes over DeepSpeed's file, and that over NeoX's.
    """
    in_file = {
        key: config.deepspeed_file[key] for key in BATCH_KEYS if key in config.deepspeed_file
    }
    stated = {
        key: getattr(config, key) for key in BATCH_KEYS if key in config.model_fields_set
    } | in_file
    rows, micro, accumulation = (stated.get(key) for key in BATCH_KEYS)
    if MICRO_BATCH in in_file and TOTAL_BATCH not in in_file:
        rows = None  # the file's micro-batch outranks NeoX's total
    rows = config.overrides.get(TOTAL_BATCH, rows)
    if rows is None:
        rows = micro * (accumulation or 1) * replicas if micro else _DEFAULT_ROWS
    if accumulation is None:
        accumulation = rows // (micro * replicas) if micro and rows % (micro * replicas) == 0 else 1
    used = dict(
        zip(BATCH_KEYS, (rows, rows / (accumulation * replicas), accumulation), strict=True)
    )
    asked = [(key, config.neox.values.get(key)) for key in BATCH_KEYS] + [*in_file.items()]
    unused = [f"{key} {value}" for key, value in asked if as_option(value) not in (None, used[key])]
    instead = f"a step takes {rows} sequences, in {accumulation} x {replicas} micro-batches"
    return BatchSize(rows, accumulation, not_used(unused, instead))
