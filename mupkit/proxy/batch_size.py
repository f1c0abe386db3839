"""A step's batch, from the three sizes that NeoX and DeepSpeed let a config state."""

from typing import NamedTuple

from mupkit.proxy.config import RunConfig
from mupkit.util.fields import as_option, not_used

TOTAL, MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
KEYS = (TOTAL, MICRO, "gradient_accumulation_steps")
_DEFAULT_ROWS = 8


class BatchSize(NamedTuple):
    rows: int
    accumulation: int
    notes: list[str]


def batch_size(config: RunConfig, replicas: int) -> BatchSize:
    """Two sizes give the third. The flag goes over DeepSpeed's file, and that over NeoX's."""
    in_file = {key: config.deepspeed_file[key] for key in KEYS if key in config.deepspeed_file}
    stated = {key: getattr(config, key) for key in KEYS if key in config.model_fields_set} | in_file
    rows, micro, accumulation = (stated.get(key) for key in KEYS)
    if MICRO in in_file and TOTAL not in in_file:
        rows = None  # the file's micro-batch outranks NeoX's total
    rows = config.overrides.get(TOTAL, rows)
    if rows is None:
        rows = micro * (accumulation or 1) * replicas if micro else _DEFAULT_ROWS
    if accumulation is None:
        accumulation = rows // (micro * replicas) if micro and rows % (micro * replicas) == 0 else 1
    used = dict(zip(KEYS, (rows, rows / (accumulation * replicas), accumulation), strict=True))
    asked = [*((key, config.neox.values.get(key)) for key in KEYS), *in_file.items()]
    unused = [f"{key} {value}" for key, value in asked if as_option(value) not in (None, used[key])]
    instead = f"a step takes {rows} sequences, in {accumulation} x {replicas} micro-batches"
    return BatchSize(rows, accumulation, not_used(unused, instead))
