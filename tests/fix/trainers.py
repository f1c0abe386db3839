"""Scripts with no muP in real trainers: `trainers.py NAME WIDTH FOLDER`."""

import sys
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn

from tests.check.script.trainers import join
from tests.fix import decoder
from tests.fix.decoder import Setup

SETUP = Setup(tied=True)
TOKENS = decoder.batch(99)[:, :-1]


def adamw(model):
    return decoder.make_optimizers(model, "adamw")[0]


def start_engine(model, optimizer, stage, **settings):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 200},
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | settings)[0]


def run_engine(engine, steps=range(4)):
    for step in steps:
        engine.backward(decoder.loss_on(engine, decoder.batch(step)))
        engine.step()
    return engine


def plain(width):
    model = decoder.build(width, SETUP)
    return decoder.train(model, [adamw(model)])


def in_bf16(width, starts_idle=False):
    """One process, with a master in float32 for each tensor."""
    model = decoder.build(width, SETUP)
    optimizer = adamw(model)
    masters = {tensor: tensor.detach().float() for tensor in model.bfloat16().parameters()}
    for group in optimizer.param_groups:
        group["params"] = [masters[tensor] for tensor in group["params"]]
    if starts_idle:  # as DeepSpeed does without ZeRO, to make the optimizer's state
        for master in masters.values():
            master.grad = torch.zeros_like(master)
        optimizer.step()
    for step in range(4):
        decoder.train(model, [], [step])
        for tensor, master in masters.items():
            master.grad = tensor.grad.float()
        optimizer.step()
        for tensor, master in masters.items():
            tensor.data.copy_(master)
    return model


def ddp(width):
    """As in nanoGPT, each rank draws its own init, and makes its optimizer before the broadcast."""
    model = decoder.build(width, SETUP, seed=dist.get_rank())
    optimizer = adamw(model)
    return decoder.train(nn.parallel.DistributedDataParallel(model), [optimizer])


def fsdp1(width):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = decoder.build(width, SETUP)
    groups = decoder.groups_of(model)
    runner = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([decoder.Block]),
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
    return decoder.train(runner, [torch.optim.AdamW(groups, lr=2e-3)])


def fsdp2(width):
    from torch.distributed.fsdp import fully_shard

    model, mesh = decoder.build(width, SETUP), dist.init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return decoder.train(model, [adamw(model)])


def redundancy_free(width):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = decoder.build(width, SETUP)
    optimizer = ZeroRedundancyOptimizer(decoder.groups_of(model), torch.optim.AdamW, lr=2e-3)
    return decoder.train(model, [optimizer])


def zero(stage, **settings):
    def train(width):
        model = decoder.build(width, SETUP)
        return run_engine(start_engine(model, adamw(model), stage, **settings))

    return train


def zero_init(width):
    import deepspeed

    model = decoder.build(width, SETUP)
    groups = decoder.groups_of(model)
    deepspeed.zero.Init(module=model, dtype=torch.float32)
    return run_engine(start_engine(model, torch.optim.AdamW(groups, lr=2e-3), 3))


def zero_resumed(width):
    for seed, steps in ((0, range(2)), (1, range(2, 4))):
        model = decoder.build(width, SETUP, seed)
        engine = start_engine(model, adamw(model), 2)
        if seed:
            engine.load_checkpoint(folder)
        run_engine(engine, steps).save_checkpoint(folder)
        assert len(engine.optimizer.param_groups) == 2
    return engine


SHARDINGS = {f.__name__: f for f in (ddp, fsdp1, fsdp2, redundancy_free, zero_resumed)}
SHARDINGS |= {f"zero{stage}": zero(stage) for stage in range(4)} | {"zero_init": zero_init}
SHARDINGS |= {f"zero{stage}-bf16": zero(stage, bf16={"enabled": True}) for stage in range(4)}


@torch.no_grad()
def logits(model):
    return model(TOKENS).float()


def shardings(width):
    join()
    results = {name: logits(train(width)) for name, train in SHARDINGS.items()}
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.barrier()


def deepspeed_script(width):
    """DeepSpeed makes the optimizer, of one group, and its own scheduler writes the rate."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    settings = {"lr": 2e-3, "weight_decay": 0.1, "torch_adam": True}
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 2},
        "optimizer": {"type": "AdamW", "params": settings},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 2e-3, "warmup_num_steps": 5}},
    }  # fmt: skip
    model = decoder.build(width, SETUP)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]
    run_engine(engine, range(20))


def clipped_sgd_script(width):
    model = decoder.build(width, SETUP)
    (optimizer,) = decoder.make_optimizers(model, "sgd")
    run_engine(start_engine(model, optimizer, 1, gradient_clipping=1.0), range(20))


def llama_script(width):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes, **heads))
    rows = [{"input_ids": row, "labels": row} for step in range(20) for row in decoder.batch(step)]
    arguments = TrainingArguments(
        folder, learning_rate=2e-3, weight_decay=0.1, warmup_steps=10, use_cpu=True, report_to=[]
    )
    Trainer(model, arguments, train_dataset=rows).train()


if __name__ == "__main__":
    name, width, folder = (word for word in sys.argv[1:] if "local_rank" not in word)
    folder = Path(folder)
    globals()[name](int(width))
