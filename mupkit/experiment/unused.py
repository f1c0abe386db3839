"""Notes on the settings that would change a run, and that a command does not follow."""

from collections.abc import Iterable
from contextlib import suppress

from mupkit.errors import MupkitError
from mupkit.experiment import batch_size
from mupkit.experiment.config import SIZES, RunConfig
from mupkit.neox import keys
from mupkit.neox.settings import Architecture
from mupkit.scaling.rules import OPTIMIZERS

_DEEPSPEED_FOLLOWED = {
    *batch_size.KEYS, "optimizer", "scheduler", "gradient_clipping", "zero_optimization", "fp16",
    "bf16", "bfloat16", "torch_autocast", "data_types", "tensor_parallel",
}  # fmt: skip
_DEEPSPEED_INERT = {
    "steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level",
    "tensorboard", "wandb", "comet", "csv_monitor", "comms_logger", "flops_profiler", "timers",
    "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer",
}  # fmt: skip
_KERNEL_OPTIONS = {"torch_adam", "adam_w_mode", "fused", "foreach"}


def _not_used(names: Iterable[str], instead: str) -> list[str]:
    listed = ", ".join(names)
    return [f"Not used: {listed} ({instead})."] if listed else []


def _unused_params(config: RunConfig) -> list[str]:
    section = config.neox.values.get("optimizer")
    if not (isinstance(section, dict) and isinstance(section.get("params"), dict)):
        return []
    with suppress(MupkitError):  # an optimizer without a rule is refused where it is built
        options = OPTIMIZERS[config.optimizer_name].config_options
        taken = {"lr", "weight_decay", *options, *_KERNEL_OPTIONS}
        return [f"optimizer.params.{key}" for key in section["params"] if key not in taken]
    return []


def in_any_command(config: RunConfig) -> list[str]:
    neox, file = config.neox, config.deepspeed_file
    notes = list(neox.notes)
    if config.left_auto:
        left = ", ".join(config.left_auto)
        notes.append(f'DeepSpeed\'s file leaves {left} as "auto": flags and defaults decide.')
    others = [key for key in file if key not in _DEEPSPEED_FOLLOWED | _DEEPSPEED_INERT]
    notes += _not_used(others, "mupkit does not pass it on to DeepSpeed")
    notes += _not_used(_unused_params(config), "the optimizer does not take it here")
    if config.mupkit_model:
        layers = {*Architecture.model_fields, *keys.REFUSED, "checkpoint_activations"} - {*SIZES}
        stated = [key for key in neox.sources if key in layers]
        notes += _not_used(stated, f"{config.mupkit_model} builds its own layers")
    return notes


def in_training(config: RunConfig, *, bytes_are_tokens: bool) -> list[str]:
    """For `train` and `sweep`."""
    neox = config.neox
    notes = in_any_command(config) + neox.unused_notes(keys.TRAINING)
    if bytes_are_tokens:
        stated = neox.asked_for(dict.fromkeys(("tokenizer_type", "vocab_file", "merge_file")))
        notes += _not_used(stated, "text is read as bytes unless --tokenizer is given")
    if config.from_neox and "eval_iters" not in neox.sources:
        notes.append(f"eval_iters is unset, and is {config.eval_iters} here; GPT-NeoX has 100.")
    return notes


def in_sweep(config: RunConfig) -> list[str]:
    """`config` is the trials' own."""
    neox = config.neox
    lengths = ("train_iters", "lr_decay_iters", "warmup", "seq_length", *batch_size.KEYS)
    used = {key: getattr(config, key) for key in lengths} | {batch_size.KEYS[1]: None}
    trial = (
        f"a trial is {config.train_iters} steps on {config.train_batch_size} sequences of "
        f"{config.seq_length} tokens, with a warm-up of {config.warmup:.0%}"
    )
    engine = dict.fromkeys(("fp16", "bf16", "zero_optimization"))
    engine |= {"precision": "fp32", "pipe_parallel_size": 0}
    swept = neox.asked_for(dict.fromkeys(("seed", "mup_base_depth")))
    if "lr" in config.overrides:
        swept.append("--lr")
    return [
        *_not_used(neox.asked_for(used), trial),
        *_not_used(neox.asked_for(engine), "each trial runs in one process, in fp32"),
        *_not_used(swept, "--lrs, --seeds and --depths set the grid"),
    ]
