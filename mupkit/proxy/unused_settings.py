"""Notes on the settings that would change a run, and that a command does not follow."""

from contextlib import suppress

from mupkit.errors import MupkitError
from mupkit.neox import keys
from mupkit.neox.settings import Architecture
from mupkit.proxy.config import BATCH_KEYS, MICRO_BATCH, SIZES, TOTAL_BATCH, RunConfig
from mupkit.scaling.plan.rules import OPTIMIZERS
from mupkit.util.fields import as_option, not_used

_DEEPSPEED_FOLLOWED = {
    *BATCH_KEYS, "optimizer", "scheduler", "gradient_clipping", "zero_optimization", "fp16",
    "bf16", "bfloat16", "torch_autocast", "data_types", "tensor_parallel",
}  # fmt: skip
_DEEPSPEED_INERT = {
    "steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level",
    "tensorboard", "wandb", "comet", "csv_monitor", "comms_logger", "flops_profiler", "timers",
    "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer",
}  # fmt: skip
_KERNEL_OPTIONS = {"torch_adam", "adam_w_mode", "fused", "foreach"}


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
    notes += not_used(others, "mupkit does not pass it on to DeepSpeed")
    both = [key for key in file if key in neox.sources and key not in BATCH_KEYS]
    replaced = [f"NeoX's {key}" for key in both if as_option(neox.values[key]) != file[key]]
    notes += not_used(replaced, "DeepSpeed's file sets it too")
    notes += not_used(_unused_params(config), "the optimizer does not take it here")
    if config.mupkit_optimizer:
        stated = [f"optimizer.params.{key}" for key in config.optimizer.params.model_fields_set]
        stated += neox.asked_for({"weight_decay": None})
        stated = sorted({*stated} - {"optimizer.params.lr"})
        notes += not_used(stated, f"{config.mupkit_optimizer} builds the optimizer")
    if config.mupkit_model:
        layers = {*Architecture.model_fields, *keys.REFUSED, "checkpoint_activations"} - {*SIZES}
        stated = [key for key in neox.sources if key in layers]
        notes += not_used(stated, f"{config.mupkit_model} builds its own layers")
    if config.mupkit_model and not config.mupkit_model.startswith("hf:"):
        flags = {"--vocab-size": "padded_vocab_size", "--grow": "mup_grow"}
        given = [flag for flag, key in flags.items() if key in config.overrides]
        notes += not_used(given, f"{config.mupkit_model} is given only its width and depth")
    return notes


def in_check(config: RunConfig) -> list[str]:
    """Return the notes for `check` and `doctor`."""
    for_long_runs = (TOTAL_BATCH, MICRO_BATCH, "gradient_clipping")
    stated = [
        key for key in for_long_runs if key in config.neox.sources or key in config.deepspeed_file
    ]
    if config.optimizer.params.lr and "lr" not in config.overrides:
        stated.append("optimizer.params.lr")
    instead = "a check never clips, and takes its batch and learning rate from flags"
    return in_any_command(config) + not_used(stated, instead)


def in_training(config: RunConfig, *, bytes_are_tokens: bool) -> list[str]:
    """Return the notes for `train` and `sweep`."""
    neox = config.neox
    notes = in_any_command(config) + neox.unused_notes(keys.TRAINING)
    decay = neox.asked_for({"weight_decay": config.weight_decay})
    notes += not_used(decay, "--optimizer adam has none, since L2 decay does not transfer")
    if config.lr_decay_style != "wsd":
        notes += not_used(neox.asked_for({"wsd_decay": None}), "lr_decay_style is not wsd")
    if bytes_are_tokens:
        stated = neox.asked_for(dict.fromkeys(("tokenizer_type", "vocab_file", "merge_file")))
        notes += not_used(stated, "text is read as bytes unless --tokenizer is given")
    if config.from_neox and "eval_iters" not in neox.sources:
        notes.append(f"eval_iters is unset, and is {config.eval_iters} here; GPT-NeoX has 100.")
    return notes


def of_tuning(config: RunConfig) -> list[str]:
    """Return a note if a run's batch or length is not that of the trials that tuned it."""
    if not config.mupkit_tuned_at:
        return []
    changes = [
        f"{key} {tuned} -> {getattr(config, key)}"
        for key, tuned in config.mupkit_tuned_at
        if tuned not in (None, getattr(config, key))
    ]
    if not changes:
        return []
    return [
        f"The settings were tuned at another batch size or length ({', '.join(changes)}), and are "
        "used unchanged. `mupkit transfer` shows what each rule would give."
    ]


def in_sweep(config: RunConfig, precision: str) -> list[str]:
    """Return the further notes for a sweep, whose trials have this config."""
    neox = config.neox
    lengths = ("train_iters", "lr_decay_iters", "warmup", "seq_length", *BATCH_KEYS)
    used = {key: getattr(config, key) for key in lengths} | {MICRO_BATCH: None}
    trial = (
        f"a trial is {config.train_iters} steps on {config.train_batch_size} sequences of "
        f"{config.seq_length} tokens, with a warm-up of {config.warmup:.0%}"
    )
    engine = dict.fromkeys(("fp16", "bf16", "zero_optimization"))
    engine |= {"precision": precision, "pipe_parallel_size": 0}
    engine.pop(precision, None)
    if (config.precision, precision) == ("bfloat16", "bf16"):
        del engine["precision"]
    swept = neox.asked_for(dict.fromkeys(("seed", "mup_base_depth")))
    if "lr" in config.overrides:
        swept.append("--lr")
    return [
        *not_used(neox.asked_for(used), trial),
        *not_used(neox.asked_for(engine), f"each trial runs in one process, in {precision}"),
        *not_used(swept, "--lrs, --seeds and --depths set the grid"),
    ]
