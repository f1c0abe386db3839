"""Choose the engine from the flags, the config and the launcher."""

import os
from argparse import Namespace
from functools import partial
from typing import Any

import torch

from mupkit.cli.settings import deepspeed_file
from mupkit.engines import DeepSpeedEngine, Engine, TorchEngine, world
from mupkit.engines.deepspeed import precision_of
from mupkit.errors import MupkitError
from mupkit.neox.pipeline import as_pipeline
from mupkit.neox.settings import Training


def _precision(
    args: Namespace, settings: Training, config: dict[str, Any], notes: list[str]
) -> str:
    if args.precision:
        return str(args.precision)
    named = {"bfloat16": "bf16"}.get(settings.precision or "", settings.precision)
    precision = named or precision_of(config)
    if precision == "fp16" and not torch.cuda.is_available():
        notes.append("The config asks for fp16, which needs a GPU; running in fp32.")
        return "fp32"
    return precision


def _zero_options(section: dict[str, Any], stage: int | None) -> dict[str, Any]:
    # Buckets sized for a cluster would take gigabytes each, whatever the model's size.
    kept = {k: min(v, 5_000_000) if k.endswith("bucket_size") else v for k, v in section.items()}
    small = {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    return small | kept | ({} if stage is None else {"stage": stage})


def choose_engine(
    args: Namespace, settings: Training, notes: list[str], *, training: bool
) -> Engine:
    """A check never clips: clipping would hide the growth that it looks for."""
    file = deepspeed_file(args)
    config = (
        settings.model_dump(include={"fp16", "bf16", "zero_optimization"}, exclude_none=True) | file
    )
    precision = _precision(args, settings, config, notes)
    clip = file.get("gradient_clipping", settings.gradient_clipping) if training else 0.0
    accumulation = file.get(
        "gradient_accumulation_steps", settings.gradient_accumulation_steps if training else 1
    )
    wants_deepspeed = bool(file) or args.zero_stage is not None or (args.pipe_stages or 1) > 1
    if args.engine in ("ddp", "fsdp2") and wants_deepspeed:
        raise MupkitError(f"--engine {args.engine} does not go with DeepSpeed's options.")
    by_launcher = "ddp" if "TORCHELASTIC_RUN_ID" in os.environ else "deepspeed"
    kind = args.engine or (
        "deepspeed" if wants_deepspeed else by_launcher if world.launched() else None
    )
    options = {"precision": precision, "accumulation": accumulation, "clip": clip}
    if kind is None:
        return Engine(device=world.local_device(), **options)
    if kind != "deepspeed":
        return TorchEngine("fsdp2" if kind == "fsdp2" else "ddp", **options)

    for key in ("fp16", "bf16"):
        section = {k: v for k, v in config.pop(key, {}).items() if k not in (key, "type")}
        config |= {key: section | {"enabled": True}} if key == precision else {}
    config["zero_optimization"] = _zero_options(
        config.get("zero_optimization", {}), args.zero_stage
    )
    config["gradient_accumulation_steps"] = accumulation
    ranks, wanted = world.size(), settings.pipe_parallel_size
    stages = args.pipe_stages or (wanted if wanted and ranks % wanted == 0 else 1)
    if ranks % stages:
        raise MupkitError(
            f"{stages} pipeline stages need a multiple of {stages} ranks, not {ranks}."
        )
    if wanted > stages and not args.pipe_stages:
        notes.append(
            f"pipe_parallel_size {wanted} does not fit {ranks} ranks; there is no pipeline."
        )
    if file.get("tensor_parallel"):
        raise MupkitError(
            "Tensor parallelism is set up with mupkit.deepspeed_initialize, not here."
        )
    pipeline = partial(as_pipeline, stages=stages) if stages > 1 else None
    return DeepSpeedEngine(config, clip=clip, pipeline=pipeline)
