"""Choose the engine from the options, the config and the launcher."""

import os
from functools import partial
from typing import Any, NamedTuple

import torch

from mupkit.engines import DeepSpeedEngine, Engine, TorchEngine, world
from mupkit.engines.deepspeed_config import precision_of, with_precision_sections
from mupkit.errors import MupkitError
from mupkit.neox.pipeline import as_pipeline
from mupkit.proxy.config import BatchSize, RunConfig
from mupkit.util.fields import not_used


class EngineOptions(NamedTuple):
    """The flags that choose an engine. Each overrides the config."""

    kind: str | None = None
    precision: str | None = None
    zero_stage: int | None = None
    pipe_stages: int | None = None


def _zero_options(section: dict[str, Any], stage: int | None) -> dict[str, Any]:
    # Buckets sized for a cluster would take gigabytes each, whatever the model's size.
    kept = dict(section)
    for key, value in section.items():
        if key.endswith("bucket_size") and isinstance(value, int | float):
            kept[key] = min(value, 5_000_000)
    small = {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    return small | kept | ({} if stage is None else {"stage": stage})


def _pipe_stages(config: RunConfig, options: EngineOptions) -> tuple[int, list[str]]:
    ranks, wanted = world.size(), config.pipe_parallel_size
    stages = options.pipe_stages or (wanted if wanted and ranks % wanted == 0 else 1)
    if ranks % stages:
        raise MupkitError(
            f"{stages} pipeline stages need a multiple of {stages} ranks, not {ranks}."
        )
    if wanted > stages and not options.pipe_stages:
        return 1, [f"pipe_parallel_size {wanted} does not fit {ranks} ranks; there is no pipeline."]
    return stages, []


def _kind(config: RunConfig, options: EngineOptions) -> str | None:
    """Return the engine's name; None for one process."""
    flagged = options.zero_stage is not None or (options.pipe_stages or 1) > 1
    wants_deepspeed = flagged or bool(config.deepspeed_file or config.left_auto)
    if options.kind in ("ddp", "fsdp2") and wants_deepspeed:
        raise MupkitError(f"--engine {options.kind} does not go with DeepSpeed's options.")
    kind = options.kind or ("deepspeed" if wants_deepspeed else None)
    if kind is None and world.launched():
        return "ddp" if "TORCHELASTIC_RUN_ID" in os.environ else "deepspeed"
    return kind


def stage_count(config: RunConfig, options: EngineOptions) -> int:
    return _pipe_stages(config, options)[0] if _kind(config, options) == "deepspeed" else 1


def replicas(config: RunConfig, options: EngineOptions) -> int:
    """Return how many copies of the model share a batch."""
    return world.size() // stage_count(config, options)


def numerics(config: RunConfig) -> dict[str, Any]:
    """Return the sections of DeepSpeed's file that change results, unseen in the engine's name."""
    keys = ("fp16", "bf16", "bfloat16", "data_types")
    return {key: config.deepspeed_file[key] for key in keys if key in config.deepspeed_file}


def _precision(
    config: RunConfig, options: EngineOptions, file: dict[str, Any], sections: dict[str, Any]
) -> tuple[str, list[str]]:
    """Return the precision of the flag, DeepSpeed's file or the NeoX config, and notes."""
    if options.precision:
        return options.precision, []
    stated = "bf16" if config.precision == "bfloat16" else config.precision
    precision, notes = precision_of(file), []
    if precision == "fp32":
        precision = stated or precision_of(sections)
    elif stated not in (None, precision):
        notes = not_used([f"precision {stated}"], f"DeepSpeed's file asks for {precision}")
    if precision == "fp16" and not torch.cuda.is_available():
        return "fp32", [*notes, "The config asks for fp16, which needs a GPU; running in fp32."]
    return precision, notes


def planning_engine(config: RunConfig, options: EngineOptions | None = None) -> Engine:
    """Return an engine for planning alone. Half precision would only slow a CPU down."""
    device = world.local_device()
    file, _ = with_precision_sections(config.deepspeed_file)
    sections = config.model_dump(include={"fp16", "bf16"}, exclude_none=True)
    precision, _ = _precision(config, options or EngineOptions(), file, sections)
    return Engine(device=device, precision="fp32" if device.type == "cpu" else precision)


def choose_engine(
    config: RunConfig, options: EngineOptions, batch: BatchSize | None = None
) -> tuple[Engine, list[str]]:
    """Return the engine, and notes. A check has no `batch`, and never clips: that hides growth."""
    file, notes = with_precision_sections(config.deepspeed_file)
    in_config = config.model_dump(include={"fp16", "bf16", "zero_optimization"}, exclude_none=True)
    sections = in_config | {key: value for key, value in file.items() if value != {}}
    precision, precision_notes = _precision(config, options, file, sections)
    notes += precision_notes
    clip = file.get("gradient_clipping", config.gradient_clipping) if batch else 0.0
    accumulation = batch.accumulation if batch else file.get("gradient_accumulation_steps", 1)
    kind = _kind(config, options)
    settings: dict[str, Any] = {"precision": precision, "accumulation": accumulation, "clip": clip}
    if kind is None:
        return Engine(device=world.local_device(), **settings), notes
    if kind != "deepspeed":
        return TorchEngine("fsdp2" if kind == "fsdp2" else "ddp", **settings), notes

    if file.get("tensor_parallel"):
        raise MupkitError(
            "Tensor parallelism is set up with mupkit.deepspeed_initialize, not here."
        )
    for key in ("fp16", "bf16"):
        section = {k: v for k, v in sections.pop(key, {}).items() if k not in (key, "type")}
        if key == precision:
            sections[key] = section | {"enabled": True}
    zero = _zero_options(sections.get("zero_optimization", {}), options.zero_stage)
    sections |= {"zero_optimization": zero, "gradient_accumulation_steps": accumulation}
    stages, pipe_notes = _pipe_stages(config, options)
    if stages > 1 and config.mupkit_loss:
        raise MupkitError("A pipeline has its own loss, so --loss does not go with stages.")
    pipeline = partial(as_pipeline, stages=stages) if stages > 1 else None
    return DeepSpeedEngine(sections, clip=clip, pipeline=pipeline), notes + pipe_notes
