"""The private names of DeepSpeed's engine and of its optimizers' wrappers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mupkit.util.compat import tree_leaves, wrapping
from mupkit.util.sharding_compat import gathered


def disable_shared_memory_op(deepspeed: Any) -> None:
    """Turn off DeepSpeed's shared-memory communication.

    On a CPU this op takes a compiler and a minute, and leaves files in /dev/shm, unused.
    """
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def fp32_copies(wrapper: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each half-precision parameter with its fp32 copy, as they are kept without ZeRO."""
    if hasattr(wrapper, "fp32_groups"):
        for halves, copies in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
            yield from zip(halves, copies, strict=True)


def loss_scale(wrapper: Any) -> float:
    """Return the loss scale. Without ZeRO, some releases keep it in a section of its own."""
    return float(getattr(wrapper, "loss_scale_config", wrapper).cur_scale)


def engine_class() -> Any:
    """Return `DeepSpeedEngine`, if the process has imported it."""
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


def engine_groups(engine: Any) -> tuple[Optimizer, list[list[Tensor]]]:
    """Return the optimizer inside DeepSpeed's wrapper, and the model's parameters by group.

    The groups themselves hold flat shards, or fp32 copies.
    """
    wrapper = engine.optimizer
    lists = [vars(wrapper).get(key) for key in ("bit16_groups", "bf16_groups", "fp16_groups")]
    if not any(lists):
        return wrapper, [group["params"] for group in wrapper.param_groups]
    members: list[list[Tensor]] = [[] for _ in wrapper.optimizer.param_groups]
    group_of = vars(wrapper).get("sub_group_to_group_id", {})
    for index, parameters in enumerate(next(filter(None, lists))):
        members[group_of.get(index, index)] += parameters
    return wrapper.optimizer, members


def wrapping_updates(engine: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap the method that an engine, or its class, calls once the gradients are complete."""
    return wrapping(engine, "_take_model_step", wrapper)


def _has_sharded_fp32_copy(parameter: Tensor) -> bool:
    return hasattr(parameter, "_z3_optimizer") or hasattr(parameter, "_hp_mapping")


def master_weight(engine: Any, parameter: Tensor) -> Tensor:
    """Return the whole tensor that DeepSpeed's optimizer updates. Every rank must ask."""
    if _has_sharded_fp32_copy(parameter):
        master: Tensor = sys.modules["deepspeed"].utils.safe_get_full_fp32_param(parameter)
        return master.detach()
    for half, full in fp32_copies(engine.optimizer):
        if half is parameter:
            return full.detach()
    with gathered([parameter]):
        return parameter.detach().clone()


def count_in_gradient_norm(parameter: Tensor) -> None:
    """Make a parameter count when gradients are clipped.

    A pipeline takes all of a tied layer for a copy, and would leave it out when clipping.
    """
    vars(parameter)["ds_pipe_replicated"] = False


def release_pipeline(engine: Any) -> None:
    """Free what a pipeline engine's own `destroy` leaves behind."""
    # Hooks on these tensors point back at the engine, in a cycle that Python cannot see.
    for key, value in vars(engine).items():
        members = tree_leaves(value) if isinstance(value, tuple) else [value]
        if key == "pipe_buffers" or any(map(torch.is_tensor, members)):
            vars(engine)[key] = None
    # The grid is kept in a global, where it would break the next plain engine.
    sys.modules["deepspeed"].utils.groups.mpu = None
