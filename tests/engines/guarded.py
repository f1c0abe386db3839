"""The guard, the scaled step and clipping on two ranks. `worker.py` runs these."""

import logging
from functools import partial
from unittest import TestCase

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import mupkit
from mupkit.engines.batches import default_loss
from mupkit.engines.deepspeed import start_deepspeed
from mupkit.neox.model import Block
from tests.helpers import TOKENS, seeded, train
from zoo.builtin import neox, text_batches

BUILD = neox(num_layers=1)
_FSDP1 = partial(
    FullyShardedDataParallel,
    use_orig_params=True,
    device_id=torch.device("cpu"),
    auto_wrap_policy=ModuleWrapPolicy({Block}),
)
WRAPPERS = {"ddp": nn.parallel.DistributedDataParallel, "fsdp1": _FSDP1, "fsdp2": fully_shard}


def _patched(*, again=False, **options):
    model = seeded(mupkit.parametrize, BUILD, 128, 32, **options)
    if again:
        model.init_weights()
    return model


def _outcome(run):
    """The level of the guard's one line, or how its error begins."""
    try:
        with TestCase().assertLogs("mupkit", logging.INFO) as logs:
            run()
    except mupkit.MupkitError as error:
        return " ".join(str(error).split()[:3])
    return " ".join(record.levelname for record in logs.records)


def _outcomes(run):
    """Of a scaled step, of mupkit's groups, of a stock optimizer and of a second init."""
    makers = (
        mupkit.make_optimizer,
        lambda model: torch.optim.AdamW(mupkit.param_groups(model)),
        lambda model: torch.optim.AdamW(model.parameters()),
    )
    runs = [partial(run, _patched(), make) for make in makers]
    runs.append(partial(run, _patched(again=True), mupkit.make_optimizer))
    scaled, grouped, *faults = map(_outcome, runs)
    # ZeRO hides which group holds a small tensor, so the guard may warn that it could not tell.
    return [scaled, "goes on" if grouped in ("INFO", "WARNING") else grouped, *faults]


def under_torch(kind):
    def run(model, make):
        wrapped = WRAPPERS[kind](model)
        train(wrapped, make(wrapped))

    return _outcomes(run)


def under_deepspeed(stage, precision):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
        "bf16": {"enabled": precision == "bf16"},
    }

    def run(model, make):
        engine, *_ = start_deepspeed().initialize(model=model, optimizer=make(model), config=config)
        try:
            for batch in text_batches():
                engine.backward(default_loss(engine, batch))
                engine.step()
        finally:
            engine.destroy()

    return _outcomes(run)


def clipped_sgd():
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD"}}
    try:
        mupkit.deepspeed_initialize(_patched(), config)
    except mupkit.MupkitError as error:
        return [str(error)]
    return ["accepted"]


def _gap(model, reference, start):
    with torch.no_grad():
        return float(
            (model(TOKENS) - reference(TOKENS)).norm() / (start - reference(TOKENS)).norm()
        )


def flattened_steps():
    """FSDP1's logits from one process's, after a late init, over how far those moved."""
    alone, model = _patched(again=True), _FSDP1(_patched(again=True))
    for each in (alone, model):
        mupkit.rescale_init(each)
    start = alone(TOKENS).detach()
    for each in (alone, model):
        train(each, mupkit.make_optimizer(each, eps=1e-4, weight_decay=0.1))
    return _gap(model, alone, start)


def sharded_clipping():
    """The same for FSDP2 under mupkit's clipping, against the hooked form under torch's."""
    alone, model = _patched(fold=False), fully_shard(_patched())
    start = alone(TOKENS).detach()
    clips = (
        lambda: nn.utils.clip_grad_norm_(alone.parameters(), 0.1),
        lambda: mupkit.clip_grad_norm_(model, 0.1),
    )
    for each, clip in zip((alone, model), clips, strict=True):
        optimizer = mupkit.make_optimizer(each, "sgd", 0.5)
        default_loss(each, text_batches()[0]).backward()
        clip()
        optimizer.step()
    return _gap(model, alone, start)
