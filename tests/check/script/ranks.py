"""On two ranks: `observe` and `guard` under each way of sharding. `ranks.py FOLDER`."""

import gc
import json
import sys
from pathlib import Path

import torch

import mupkit
from tests.check.script import trainers
from zoo.plain import NanoGPT

SHARDINGS = [
    "ddp",
    "fsdp1",
    "fsdp1-bf16",
    "fsdp2",
    "zero2",
    "zero3",
    "zero1-bf16",
    "zero0",
    "zero1",
]
CASES = ["tied", "Adam's rule under SGD"]
WIDTHS = [32, 128]


def guarded(stage, make_optimizer, **settings):
    torch.manual_seed(0)
    model = mupkit.parametrize(lambda width: NanoGPT(width), 128, 32)
    forward = model.forward
    model.forward = lambda tokens: forward(tokens)[0]
    mupkit.guard(model)
    try:
        trainers.run_engine(trainers.start_engine(model, make_optimizer(model), stage, **settings))
    except mupkit.MupkitError as error:
        return str(error)
    return None


if __name__ == "__main__":
    folder = Path(sys.argv[-1])
    gc.freeze()  # each ZeRO 3 engine starts with a full collection
    for sharding in SHARDINGS:
        for case in CASES:
            for width in WIDTHS:
                with mupkit.observe(folder / sharding / case, width=width):
                    trainers.FRAMEWORKS[sharding](trainers.build(case, width))
    with mupkit.observe(folder / "flat", width=64):
        trainers.flat_fsdp1(trainers.build("tied", 64))

    def from_groups(model):
        return torch.optim.AdamW(mupkit.param_groups(model))

    flat = {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-3, "warmup_num_steps": 2}}
    own = {"type": "AdamW", "params": {"torch_adam": True}}
    results = {
        "planned": [guarded(stage, mupkit.make_optimizer) for stage in (0, 2, 3)],
        "under a flat schedule": guarded(1, mupkit.make_optimizer, scheduler=flat),
        "flattened": guarded(2, from_groups, scheduler=flat),
        "rebuilt": guarded(3, lambda model: None, optimizer=own),
    }
    (folder / f"guard{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
