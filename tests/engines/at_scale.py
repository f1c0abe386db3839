"""The worker's cases for what matters on a cluster: memory, waiting and foreign optimizers."""

import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
from torch import distributed as dist

import mupkit
from mupkit.engines import DeepSpeedEngine, world
from mupkit.engines.batches import default_loss
from mupkit.engines.deepspeed import start_deepspeed
from mupkit.proxy.memory import needs
from mupkit.trace.device import waits_for_sharding
from mupkit.tuning.design import Design, Grid
from mupkit.tuning.places import HERE
from mupkit.tuning.session import open_sweep
from mupkit.tuning.source import Measurement, TrialSource
from mupkit.util.ranks import gather
from tests.helpers import hf, seeded
from zoo.builtin import neox, text_batches


def is_moved_whole(engine):
    model = mupkit.parametrize(neox(), 64, 32)
    with mock.patch.object(model, "_apply", wraps=model._apply) as moves:
        engine.start(model, mupkit.make_optimizer, default_loss).close()
    engine.device = torch.device("meta")  # any device that the plain model is not on
    with engine.planning():
        assert waits_for_sharding(neox()(64)) != moves.called
    return moves.called


def streamed(engine, out):
    """The reloaded model's error in the logits, and whether it came from several files."""
    build, folder, batch = hf("gpt2"), Path(out, "streamed"), text_batches()[0]
    model = seeded(mupkit.parametrize, build, 64, 32, output_mult=3.0)
    with closing(engine().start(model, mupkit.make_optimizer, default_loss)) as session:
        session.train(batch)
        with torch.no_grad():
            model.eval()
            expected = session.runner(batch[0]).logits
        mupkit.export_safetensors(model, folder, shard_bytes=2**17)
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder)
    dist.barrier()
    plain = type(build(32)).from_pretrained(folder)
    error = (plain(batch[0]).logits - expected).norm() / expected.norm()
    return [float(error.detach()), len(list(folder.glob("*.safetensors"))) > 1]


def memory_needs(zero):
    """On a GPU, for one weight: each ZeRO stage's, and then with the optimizer offloaded."""
    offloaded = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    engines = [*map(zero, range(4)), DeepSpeedEngine({"zero_optimization": offloaded})]
    for engine in engines:
        engine.device = torch.device("cuda")
    return [needs(1, 0, engine) for engine in engines]


def foreign_optimizers():
    """The errors, if a later DeepSpeed rebuilt the optimizer, added one, or went around it."""
    kind = start_deepspeed().DeepSpeedEngine
    wrap = kind._configure_zero_optimizer

    def rebuilt(engine, optimizer):
        return wrap(engine, torch.optim.AdamW(engine.module.parameters()))

    def second(engine, optimizer):
        wrapper = wrap(engine, optimizer)
        wrapper.helper = torch.optim.SGD(engine.module.parameters())
        return wrapper

    def bypassed(engine, optimizer):
        wrapper = wrap(engine, optimizer)
        wrapper._optimizer_step = lambda group: None
        return wrapper

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 10**6},
        "optimizer": {"type": "AdamW"},
    }
    errors = []
    for fault in (rebuilt, second, bypassed):
        try:
            with mock.patch.object(kind, "_configure_zero_optimizer", fault):
                engine, *_ = mupkit.deepspeed_initialize(mupkit.parametrize(neox(), 64, 32), config)
            for batch in text_batches()[:2]:
                engine.backward(default_loss(engine, batch))
                engine.step()
        except mupkit.MupkitError as error:
            errors.append(str(error))
    return errors


def early_rank(out):
    """Rank 1's trial outlasts the group's timeout, and then so does its way to a barrier.

    That control breaks the group, so no case can follow this one.
    """

    class Slow(TrialSource):
        subject = "slow"
        grid = Grid(widths=[8], space={"lr": [0.1]}, seeds=2, control=False)
        identity = {"base_width": 8}
        go_on_from = table = staticmethod(lambda _: None)

        def design(self):
            return Design(grid=self.grid)

        def train(self, trial, report):
            time.sleep(6 * dist.get_rank())
            return Measurement(1.0)

    with open_sweep(Slow(), Path(out, "early"), world.ranks(), resume=False) as sweep:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
        results = sweep.run(HERE).grid
    try:
        Slow().train(None, None)
        gather(None)
    except RuntimeError:
        return [len(results), "timed out"]
    return [len(results), "passed"]
