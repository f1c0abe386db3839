"""Set a patched model up on a DeepSpeed engine."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mupkit.engines.deepspeed import keep_only, start_deepspeed, undo_empty_step
from mupkit.engines.deepspeed_config import precision_of, read_deepspeed, zero_stage
from mupkit.engines.deepspeed_safety import (
    refuse_unsafe,
    refuse_unscaled_loss,
    require_own_optimizer,
)
from mupkit.errors import MupkitError
from mupkit.scaling.model.hook_repair import repair
from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.optim.clipping import refuse_own_clipping
from mupkit.scaling.optim.groups import Grouped, group_model
from mupkit.scaling.optim.optimizers import is_scaled, regroup_frozen, scale_steps
from mupkit.util.files import PathLike
from mupkit.util.sharding_compat import is_partitioned


def _groups_for_config(
    model: nn.Module, config: dict[str, Any], options: dict[str, Any]
) -> Grouped:
    section = config["optimizer"]
    kind = section["type"].lower()
    params = section.setdefault("params", {})
    if unset := [key for key, value in params.items() if value == "auto"]:
        raise MupkitError(f'optimizer.params.{unset[0]} is "auto", which only Trainer fills in.')
    if kind != "sgd":
        # DeepSpeed's "Adam" is AdamW unless told otherwise, and its fused kernel needs a compiler.
        kind = "adamw" if kind == "adamw" or params.get("adam_w_mode", True) else "adam"
        params.setdefault("torch_adam", not torch.cuda.is_available())
        if precision_of(config) != "fp32" and not zero_stage(config):
            params["torch_adam"] = True  # the fused kernel's empty first step is not undone
    else:
        section["type"] = "SGD"
    settings: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.0}
    settings |= {key: params[key] for key in ("lr", "eps", "weight_decay") if key in params}
    return group_model(model, kind, **settings, **options)


def deepspeed_initialize(
    model: nn.Module,
    config: dict[str, Any] | PathLike,
    *,
    optimizer: Optimizer | None = None,
    lr_scheduler: Any = None,
    pipeline: Callable[[nn.Module], nn.Module] | None = None,
    training_data: Any = None,
    mpu: Any = None,
    **group_options: Any,
) -> tuple[Any, Any, Any, Any]:
    """Call `deepspeed.initialize` for a patched model, and keep its per-group learning rates.

    Args:
        model: From `parametrize`, or `apply_plan`.
        config: DeepSpeed's config, or its path. Its optimizer settings are the base model's.
        optimizer: From `make_optimizer`, if the config names none.
        lr_scheduler: As for DeepSpeed. It may write one lr into all groups.
        pipeline: model -> a `PipelineModule` made of that model's own modules.
        training_data: As for DeepSpeed.
        mpu: As for DeepSpeed.
        **group_options: `make_optimizer`'s `groups`, `no_decay`, `decay_exponent` and
            `scale_eps`, for an optimizer that the config names.

    Returns:
        DeepSpeed's own four results: engine, optimizer, data loader and scheduler.

    Raises:
        MupkitError: If DeepSpeed would lose the scaling in this set-up. The message says why.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> config = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> engine, optimizer, _, _ = mupkit.deepspeed_initialize(model, config)
        >>> max(group["width_mult"] for group in optimizer.param_groups)
        4.0
    """
    plan = plan_of(model)
    config = copy.deepcopy(config) if isinstance(config, dict) else read_deepspeed(config)
    if (optimizer is None) == ("optimizer" not in config):
        raise MupkitError("Name an optimizer in the config, or pass optimizer=, but not both.")
    if optimizer is not None and (group_options or not is_scaled(optimizer)):
        raise MupkitError(
            "Build the optimizer, with all its options, by mupkit.make_optimizer: DeepSpeed's "
            "schedulers write one lr into every group of any other."
        )
    refuse_unsafe(config, optimizer, pipeline is not None)
    refuse_unscaled_loss(config)
    split = config.get("tensor_parallel", {}).get("autotp_size", 1) > 1
    sharded = zero_stage(config) == 3 or any(map(is_partitioned, model.parameters()))
    for multiplier in plan.in_forward:
        if multiplier.site == "parameters" and (split or sharded):
            raise MupkitError(
                f"The {multiplier.reason} multiplier of {multiplier.module} acts on its "
                "parameters, which ZeRO 3 and tensor parallelism take apart. Leave out fold=False, "
                "or use ZeRO 0 to 2."
            )

    deepspeed = start_deepspeed()
    module = pipeline(model) if pipeline else model
    scheduler_divides = group_options.pop("scheduler_divides", None)
    if optimizer:
        regroup_frozen(optimizer)
        groups = optimizer.param_groups
    else:
        grouped = _groups_for_config(model, config, group_options)
        groups = grouped.groups
    is_sgd = any(group.get("mup", {}).get("proportional") for group in groups)
    if is_sgd and config.get("gradient_clipping", 1.0):
        refuse_own_clipping(model, "DeepSpeed", "set gradient_clipping to 0")
    keep_only(groups, module)
    config.setdefault("zero_allow_untested_optimizer", True)
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    results: tuple[Any, Any, Any, Any] = deepspeed.initialize(
        model=module,
        optimizer=optimizer,
        model_parameters=None if optimizer else groups,
        lr_scheduler=lr_scheduler,
        training_data=training_data,
        mpu=mpu,
        config=config,
    )
    require_own_optimizer(results[0], optimizer or results[0].basic_optimizer)
    undo_empty_step(results[1])
    if optimizer is None:
        scale_steps(results[0].basic_optimizer, model, grouped.grouper, scheduler_divides)
    repair(model)  # tensor parallelism has replaced modules
    return results
