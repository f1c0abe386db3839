"""Runs on each of two ranks: `pipeline.py FOLDER`. Only `mup_setup.py` scales anything."""

import faulthandler
import gc
import sys
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

from mupkit.engines.deepspeed import start_deepspeed
from mupkit.neox.model import GPTNeoX
from mupkit.neox.pipeline import as_pipeline
from mupkit.proxy.config import read_config
from tests.transfer.helpers import SEED, load_setup

ENGINE = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 1},
}


def build(folder):
    torch.manual_seed(SEED)
    return GPTNeoX(read_config([folder / "out" / "config.yml"]).architecture)


def train(folder):
    """Return this stage's weights."""
    model, (batches, lrs) = build(folder), torch.load(folder / "steps.pt")
    stage = as_pipeline(model, 2)
    setup.scale_init(stage)
    optimizer = setup.make_optimizer(stage)
    engine, *_ = deepspeed.initialize(model=stage, optimizer=optimizer, config=dict(ENGINE))
    for (x, y), lr in zip(batches, lrs, strict=True):
        for group in engine.optimizer.param_groups:  # as NeoX's scheduler does
            group["lr"] = lr
        engine.train_batch(zip(x.chunk(2), y.chunk(2), strict=True))
    held = set(stage.parameters())
    return {name: p.detach().clone() for name, p in model.named_parameters() if p in held}


def sharded_inits(folder):
    fsdp = fully_shard(build(folder), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    setup.scale_init(fsdp)
    inits = {"fsdp2": {name: p.full_tensor() for name, p in fsdp.named_parameters()}}
    model = build(folder)
    deepspeed.zero.Init(module=model, dtype=torch.float32)
    setup.scale_init(model)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return inits | {"zero3": {name: p.detach().clone() for name, p in model.named_parameters()}}


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # stages that disagree wait for each other
    folder, deepspeed = Path(sys.argv[-1]), start_deepspeed()
    gc.freeze()  # each engine starts with a full collection
    setup = load_setup(folder / "out")
    results = {"file": train(folder)} | sharded_inits(folder)
    setup.RULES = [rule._replace(lr=1.0) for rule in setup.RULES]
    results["one rate"] = train(folder)
    torch.save(results, folder / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
