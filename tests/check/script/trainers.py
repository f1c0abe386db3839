"""The zoo's transformer under each framework: `trainers.py FRAMEWORK CASE WIDTH`.

Every framework clips, accumulates where it can, and sees the same batches in all.
"""

import sys

import torch
from torch import distributed as dist

from zoo import cases, script
from zoo.models import Transformer, optimizer_for

CLIP, STEPS, FLAT_LR = 0.1, 8, 1e-5


def batches(parts=1):
    """This rank's share of each batch, in micro-batches."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for x, y in cases.batches(Transformer) * (STEPS // 4):
        pairs = list(zip(x.chunk(ranks * parts), y.chunk(ranks * parts), strict=True))
        yield from pairs[rank * parts : (rank + 1) * parts]


def plain(model, runner=None, optimizer=None):
    optimizer = optimizer or optimizer_for(model)
    for x, y in batches():
        script.cross_entropy(runner or model, x, y).backward()
        if hasattr(runner, "clip_grad_norm_"):
            runner.clip_grad_norm_(CLIP)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()


def join():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def ddp(model):
    join()
    plain(model, torch.nn.parallel.DistributedDataParallel(model))


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    join()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.mixer, model.n3, model):
        fully_shard(module, mesh=mesh)
    plain(model)


def wrap_in_fsdp1(model, dtype=None, **settings):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    join()
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=lambda module, recurse, **_: recurse or module is model.mixer,
        mixed_precision=MixedPrecision(dtype),
        device_id=torch.device("cpu"),
        **settings,
    )


def fsdp1(model, dtype=None):
    optimizer = optimizer_for(model)
    plain(model, wrap_in_fsdp1(model, dtype, use_orig_params=True), optimizer)


def flat_fsdp1(model):
    """Its optimizer holds one flat tensor for each unit, and so cannot have muP's groups."""
    runner = wrap_in_fsdp1(model, torch.bfloat16)
    plain(model, runner, torch.optim.AdamW(runner.parameters(), lr=FLAT_LR))


def start_engine(model, optimizer, stage, /, **settings):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | settings)[0]


def run_engine(engine):
    for x, y in batches(2):
        engine.backward(script.cross_entropy(engine, x, y))
        engine.step()
    engine.destroy()


def zero(stage, **settings):
    return lambda model: run_engine(start_engine(model, optimizer_for(model), stage, **settings))


def accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    runner, optimizer = accelerator.prepare(model, optimizer_for(model))
    for x, y in batches(2):
        with accelerator.accumulate(runner):
            accelerator.backward(script.cross_entropy(runner, x, y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(runner.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()


def trainer(model):
    from transformers import Trainer, TrainingArguments

    class WithLoss(Trainer):
        def compute_loss(self, model, inputs, **_):
            return script.cross_entropy(model, inputs["x"], inputs["y"])

    rows = [{"x": a, "y": b} for x, y in batches() for a, b in zip(x, y, strict=True)]
    arguments = TrainingArguments(
        "checkpoints", per_device_train_batch_size=2, gradient_accumulation_steps=2,
        max_grad_norm=CLIP, warmup_steps=100, max_steps=1000, save_steps=10, use_cpu=True,
        remove_unused_columns=False, report_to=[],
    )  # fmt: skip
    WithLoss(model, arguments, train_dataset=rows, optimizers=(optimizer_for(model), None)).train()


def lightning(model):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return script.cross_entropy(self.net, *batch)

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = optimizer_for(model)
            return [optimizer], [{"scheduler": cases.warm_up(optimizer), "interval": "step"}]

    loader = torch.utils.data.DataLoader(list(batches(2)), batch_size=None, num_workers=1)
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": CLIP, "max_epochs": 2}
    lightning.Trainer(accelerator="cpu", logger=False, **settings).fit(Task(), loader, loader)


FRAMEWORKS = {f.__name__: f for f in (plain, ddp, fsdp1, fsdp2, accelerate, trainer, lightning)}
FRAMEWORKS["fsdp1-bf16"] = lambda model: fsdp1(model, torch.bfloat16)
FRAMEWORKS |= {f"zero{stage}": zero(stage) for stage in range(4)}
FRAMEWORKS |= {f"zero{stage}-bf16": zero(stage, bf16={"enabled": True}) for stage in range(4)}


def build(case, width):
    torch.manual_seed(0)
    return Transformer(width, (cases.FAULTS | cases.CORRECT)[case].dials)


if __name__ == "__main__":
    framework, case, width = (word for word in sys.argv[1:] if "local_rank" not in word)
    FRAMEWORKS[framework](build(case, int(width)))
