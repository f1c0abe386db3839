"""Refuse a size that cannot fit, before anything is allocated. The estimate errs low."""

import os
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from mupkit.engines import DeepSpeedEngine, Engine, TorchEngine
from mupkit.engines.batches import tensors_of
from mupkit.engines.deepspeed_config import zero_stage
from mupkit.engines.local import DTYPES
from mupkit.errors import MupkitError
from mupkit.proxy.recipe import Recipe

# Bytes for each weight. Half precision halves the first two, and adds an fp32 copy to the third.
_WEIGHT, _GRADIENT, _STATE = 4, 4, 10  # the state is two moments, and room to step


class Needs(NamedTuple):
    """The memory that one rank needs, in bytes."""

    device: float
    host: float


def _sharding(engine: Engine) -> tuple[int, bool, bool]:
    """Return the ZeRO stage that an engine amounts to, and if it offloads weights and state."""
    if isinstance(engine, DeepSpeedEngine):
        zero: Any = engine.config.get("zero_optimization", {})
        weights, state = (
            (zero.get(key) or {}).get("device", "none") != "none"
            for key in ("offload_param", "offload_optimizer")
        )
        return zero_stage(engine.config), weights, state or bool(zero.get("cpu_offload"))
    is_fsdp = isinstance(engine, TorchEngine) and engine.strategy == "fsdp2"
    return 3 if is_fsdp else 0, False, False


def _activations(model: nn.Module, are_kept: bool) -> int:
    """Count one token's activations: each matrix's input and output, or else the largest one's."""
    sizes = [sum(p.shape) for p in model.parameters() if p.ndim == 2]
    return sum(sizes) if are_kept else max(sizes, default=0)


def needs(weights: int, activations: int, engine: Engine, stages: int = 1) -> Needs:
    """Estimate one rank's memory. `activations` are the numbers that a micro-batch keeps."""
    stage, offloads_weights, offloads_state = _sharding(engine)
    size = DTYPES[engine.precision].itemsize
    parts = [_WEIGHT, _GRADIENT, _STATE]
    if isinstance(engine, DeepSpeedEngine) and size < _WEIGHT:
        parts = [size, size, _STATE + _WEIGHT]
    weight = weights * parts[0] / (engine.ranks if stage == 3 else 1)
    gradient = weights * parts[1] / (engine.ranks if stage >= 2 else stages)
    state = weights * parts[2] / (engine.ranks if stage >= 1 else stages)
    offloaded = 0.0
    if offloads_weights:
        offloaded += weight
    if offloads_state:
        offloaded += gradient + state
    on_device = weight + gradient + state - offloaded + activations * size / stages
    built = weights * _WEIGHT  # each rank builds the whole model, on the host
    if engine.device is None or engine.device.type != "cuda":
        return Needs(0, max(built, on_device + offloaded))
    return Needs(on_device, max(built, offloaded))


def _ranks_on_this_host() -> int:
    """Return the count that torchrun or DeepSpeed's launcher gives."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def tokens_in(batch: Any) -> int:
    """Count a batch's tokens. A row of anything but token ids counts as one."""
    first = next((tensor for tensor in tensors_of(batch) if tensor.ndim), torch.empty(0))
    return len(first) if first.is_floating_point() else first.numel()


def require_memory(
    recipe: Recipe, engine: Engine, width: int, depth: int | None, tokens: int, stages: int = 1
) -> Needs | None:
    """Raise if a size cannot fit, and return the estimate. `tokens` are a step's, on all ranks."""
    tokens //= engine.accumulation * engine.ranks // stages
    config, model = recipe.config, recipe.model.on_meta(width, depth)
    if model is not None:
        weights = sum(p.numel() for p in model.parameters())
        # A model of the user's may recompute its activations, or skip experts.
        are_kept = not (config.checkpoint_activations or config.mupkit_model)
        activations = tokens * _activations(model, are_kept)
    elif recipe.model.on_meta(recipe.base_width, depth) is not None:
        weights, activations = width**2, 0  # a size overflowed
    else:
        return None  # this builder does not run on the meta device
    needed, ranks = needs(weights, activations, engine, stages), _ranks_on_this_host()
    host = "host memory" if ranks == 1 else f"host memory for {ranks} ranks"
    places = {host: (needed.host * ranks, psutil.virtual_memory().available)}
    if needed.device:
        free = torch.cuda.mem_get_info(engine.device)[0]
        places[f"memory on {engine.device}"] = needed.device, free
    for place, (size, free) in places.items():
        if size > free:
            raise MupkitError(
                f"Width {width} has {weights:,} weights, and with {tokens:,} tokens at a time "
                f"needs about {size / 2**30:,.1f} GiB of {place}; {free / 2**30:.1f} GiB is free. "
                "Choose a smaller width or micro-batch."
            )
    return needed
