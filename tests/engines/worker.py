"""Runs on each rank: many cases in one launch. Each case's result goes to a JSON file."""

import gc
import json
import os
import shlex
import sys
import traceback
from contextlib import closing, nullcontext
from functools import partial
from itertools import cycle, product
from pathlib import Path
from unittest import mock

import psutil
import safetensors.torch
import torch
from muon import SingleDeviceMuon

import mupkit
from mupkit.cli.main import main
from mupkit.engines import DeepSpeedEngine, TorchEngine, world
from mupkit.engines.batches import default_loss, micro_batch
from mupkit.engines.deepspeed import start_deepspeed
from mupkit.neox.pipeline import as_pipeline
from tests.engines import at_scale, guarded
from tests.helpers import (
    ALL_TESTS,
    FAMILIES,
    causes,
    check_patched,
    distance,
    hf,
    largest,
    seeded,
    train,
)
from zoo import cases
from zoo.builtin import neox, text_batches
from zoo.models import Dials, Transformer
from zoo.plain import NanoGPT, convnet, labelled, mlp

SETTINGS = {
    "adamw": {"lr": 1e-2, "weight_decay": 0.1, "eps": 1e-4},
    "sgd": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
}
SCHEDULERS = {
    "WarmupLR": {"warmup_num_steps": 3, "warmup_max_lr": 1e-2},
    "WarmupDecayLR": {"warmup_num_steps": 2, "warmup_max_lr": 1e-2, "total_num_steps": 9},
    "WarmupCosineLR": {"warmup_num_steps": 2, "total_num_steps": 9},
    "OneCycle": {"cycle_min_lr": 1e-3, "cycle_max_lr": 1e-2, "cycle_first_step_size": 2},
    "LRRangeTest": {"lr_range_test_min_lr": 5e-3, "lr_range_test_step_size": 2},
}
TUNED = {"depth": 2, "base_depth": 1, "output_mult": 3.0, "embedding_mult": 2.0}
FOLDED = list(zip(FAMILIES, cycle(SETTINGS)))
BUILDS = {"untied": neox(), "tied": neox(no_weight_tying=False), "nanogpt": NanoGPT}
CHECK = ["check", "--widths", "32", "64", "128", "--seeds", "1"]
TRAIN = shlex.split("train --width 64 --base-width 32 --steps 4 --optimizer sgd --save-every 2")
SWEEP = shlex.split("sweep --widths 16,32 --lrs 0.01,0.02 --steps 3")
QUICK = {
    "deepspeed": [
        "exact: zero1 sgd",
        "exact: zero2 adamw in config, clipped, accumulated",
        "exact: WarmupLR",
        "exact: zero.Init untied",
        "pipeline: tied",
        "bf16: zero0",
        "guard: zero1",
        "clipped sgd",
        "foreign optimizers",
        "memory",
        "naive",
        "planted",
        "check: zero3",
        "train: zero3",
    ],
    "torchrun": [
        "check: fsdp2",
        "train: ddp",
        "guard: fsdp2",
        "exact: FSDP2 clipping",
        "sweep",
        "function sweep",
    ],
}
"""The cases that `make test` runs."""


def _alone(model, kind, scheduler, clip, batches=None):
    """The exported weights after the same steps in one process."""
    optimizer = mupkit.make_optimizer(model, kind, **SETTINGS[kind])
    if scheduler:
        scheduler = getattr(start_deepspeed().runtime.lr_schedules, scheduler)(
            optimizer, **SCHEDULERS[scheduler]
        )
    for batch in batches or text_batches():
        optimizer.zero_grad()
        default_loss(model, batch).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return mupkit.export_state_dict(model)


def weights(
    stage,
    kind,
    *,
    build="untied",
    scheduler=None,
    clip=0.0,
    accumulate=1,
    named=False,
    bf16=False,
    zero_init=False,
    naive=False,
    split=False,
):
    """The distance from one process's weights, as a fraction of how far those moved."""
    deepspeed, rank = start_deepspeed(), int(os.environ["RANK"])
    build = BUILDS.get(build) or hf(build)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": clip,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
        "bf16": {"enabled": bf16},
    }
    config |= (
        {"scheduler": {"type": scheduler, "params": SCHEDULERS[scheduler]}} if scheduler else {}
    )
    config |= {"optimizer": {"type": kind, "params": SETTINGS[kind]}} if named else {}
    config |= {"tensor_parallel": {"autotp_size": 2}} if split else {}
    depths = {"depth": 2, "base_depth": 1} if split else {}
    # DeepSpeed clips by the plain norm, and tensor parallelism replaces the hooked modules.
    options = depths | {"fold": not (split or (clip and kind == "sgd")), "guard": not naive}
    reference = seeded(mupkit.parametrize, build, 128, 32, **options)
    with deepspeed.zero.Init(config_dict_or_path=config) if zero_init else nullcontext():
        model = seeded(mupkit.parametrize, build, 128, 32, **options)
    if zero_init:  # it draws other numbers, so compare the stds and then share the weights
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                assert torch.isclose(ours.std(), theirs.std(), rtol=0.15) or ours.ndim == 1
                theirs.data.copy_(ours.data)
    if naive:
        optimizer = torch.optim.AdamW(mupkit.param_groups(model, kind, **SETTINGS[kind]))
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    else:
        optimizer = None if named else mupkit.make_optimizer(model, kind, **SETTINGS[kind])
        engine, *_ = mupkit.deepspeed_initialize(model, config, optimizer=optimizer)
    for batch in text_batches():
        for index in range(accumulate):
            part = batch if split else micro_batch(batch, rank * accumulate + index, 2 * accumulate)
            engine.backward(default_loss(engine, part))
            engine.step()
    start, expected = mupkit.export_state_dict(reference), _alone(reference, kind, scheduler, clip)
    if split:
        tokens = text_batches()[0][0]
        return float((engine(tokens).logits - reference(tokens).logits).detach().abs().max())
    found = mupkit.export_state_dict(model)
    engine.destroy()
    off, moved = (
        sum((d[k].float() - expected[k]).square().sum() for k in expected) for d in (found, start)
    )
    return float((off / moved).sqrt())


def folded_under_zero_init():
    """The largest error of a std or a constant, as a fraction of one process's."""
    deepspeed = start_deepspeed()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    reference = mupkit.parametrize(BUILDS["tied"], 128, 32, fold=True, **TUNED)
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = mupkit.parametrize(BUILDS["tied"], 128, 32, fold=True, **TUNED)
    ours, theirs = mupkit.export_state_dict(model), reference.state_dict()
    return largest(abs(float(ours[k].norm() / v.norm()) - 1) for k, v in theirs.items() if v.any())


def folded(engine, family, kind):
    """How far the logits are from one process's in the hooked form, over how far those moved."""
    build, tokens = hf(family), text_batches()[0][0]
    model, reference = (
        seeded(mupkit.parametrize, build, 64, 32, fold=fold, **TUNED) for fold in (True, False)
    )
    make = partial(mupkit.make_optimizer, optimizer=kind, **SETTINGS[kind])
    with closing(engine().start(model, make, default_loss)) as session:
        for batch in text_batches():
            session.train(batch)
        plain = build(64)
        plain.load_state_dict(mupkit.export_state_dict(model))
    start = reference(tokens).logits
    expected = train(reference, make(reference))(tokens).logits
    return float(((plain(tokens).logits - expected).norm() / (start - expected).norm()).detach())


def own_pipeline(model):
    """Only the last stage has the readout's bias, which is a group of its own."""
    loss = torch.nn.CrossEntropyLoss()
    return start_deepspeed().pipe.PipelineModule(list(model), 2, loss_fn=loss)


def pipeline_weights(build, stage, arrange=None, batches=None):
    model, reference = (
        seeded(mupkit.parametrize, build, 128, 32, fold=not stage) for _ in range(2)
    )
    model.checkpoint_activations, batches = True, batches or text_batches()
    clip = 0.5 if stage else 0.0
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": clip,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
        "optimizer": {"type": "SGD", "params": SETTINGS["sgd"]},
    }
    arrange = arrange or partial(as_pipeline, stages=2)
    engine, *_ = mupkit.deepspeed_initialize(model, config, pipeline=arrange)
    for batch in batches:
        engine.train_batch(iter([micro_batch(batch, index, 2) for index in range(2)]))
    start_deepspeed().utils.groups.mpu = None  # or the next engine finds this one's grid
    _alone(reference, "sgd", None, clip, batches)
    held = {id(p) for p in engine.parameters()}
    own = {name: p.detach() for name, p in model.named_parameters() if id(p) in held}
    return distance(own, {name: reference.state_dict()[name] for name in own})


def trainer(stage, folder):
    import transformers

    from mupkit.adapters.hf_trainer import MupTrainer

    start_deepspeed()
    model, reference = (seeded(mupkit.parametrize, hf("llama"), 128, 32) for _ in range(2))
    tokens = text_batches()[0][0][:1].repeat(4, 1)
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
    }
    args = transformers.TrainingArguments(
        folder,
        max_steps=3,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        adam_epsilon=1e-5,
        per_device_train_batch_size=2,
        save_strategy="no",
        disable_tqdm=True,
        deepspeed=config,
        ddp_backend="gloo",
        optim="adamw_torch",
    )
    if stage == 3:  # from here on, transformers shards each model as it is built
        sharded = mupkit.parametrize(hf("llama"), 128, 32)
        assert all(hasattr(parameter, "ds_shape") for parameter in sharded.parameters())
        assert mupkit.plan_of(sharded).tensors == mupkit.plan_of(model).tensors
    made = MupTrainer(
        model, args, train_dataset=[{"input_ids": row, "labels": row} for row in tokens]
    )
    made.train()
    assert type(made.model_wrapped).__name__ == "DeepSpeedEngine"
    optimizer = mupkit.make_optimizer(reference, "adamw", 1e-3, weight_decay=0.0, eps=1e-5)
    for _ in range(3):
        optimizer.zero_grad()
        reference(tokens, labels=tokens).loss.backward()
        optimizer.step()
    made.save_model(f"{folder}/plain")
    # Or transformers would build every later model under zero.Init.
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    torch.distributed.barrier()
    saved = safetensors.torch.load_file(f"{folder}/plain/model.safetensors")
    return distance(saved, mupkit.export_state_dict(reference))


def planted(engine):
    report = cases.check(Transformer, Dials(one_matrix_rate=0), engine=engine(), seeds=1, steps=2)
    return [causes(report), report.findings[0].modules]


def zero(stage, **options):
    return DeepSpeedEngine(
        {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6}}, **options
    )


def fp16(stage, pipeline=None):
    """The verdict and the largest error against fp32, from a loss scale that overflows."""
    start_deepspeed()
    from deepspeed.accelerator import get_accelerator

    config = {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
        "fp16": {"enabled": True, "initial_scale_power": 26, "hysteresis": 1},
    }
    check = partial(check_patched, neox(num_layers=1), widths=[32, 128], seeds=1, steps=2)
    # DeepSpeed allows fp16 only on CPUs that are quick at it, though any computes it.
    with mock.patch.object(type(get_accelerator()), "is_fp16_supported", return_value=True):
        half, full = check(engine=DeepSpeedEngine(config, pipeline=pipeline)), check()
    key = ["width", "t", "module"]
    expected = full.frame.set_index(key)["l1"]
    if pipeline:  # no one module holds both stages
        expected = expected.drop("(model)", level="module")
    ratios = half.frame.set_index(key)["l1"] / expected
    return [half.verdict, float((ratios - 1).abs().max(skipna=False))]


def growth(pipeline):
    """Megabytes and descriptors gained over 50 engines."""
    process, marks = psutil.Process(), []
    plan = mupkit.plan_of(mupkit.parametrize(neox(), 128, 32))
    for count in range(56):
        engine = zero(1, pipeline=partial(as_pipeline, stages=2)) if pipeline else zero(count % 4)
        model = mupkit.apply_plan(neox()(128), plan)
        mupkit.rescale_init(model)
        session = engine.start(model, mupkit.make_optimizer, default_loss)
        session.train(text_batches(2, 8)[0])
        session.close()
        if count in (5, 55):
            del model, session
            gc.collect()
            marks.append((process.memory_info().rss / 2**20, process.num_fds()))
    return [after - before for before, after in zip(*marks, strict=True)]


def sizes_from_file(out):
    own = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}
    own |= {"bfloat16": {"enabled": "true"}, "zero_optimization": {"stage": 2}}
    (file := Path(out, f"sizes{os.environ['RANK']}.json")).write_text(json.dumps(own))
    status = main([*TRAIN, "--deepspeed-config", str(file), "--steps=1", "--out", f"{out}/sizes"])
    settings = json.loads(Path(out, "sizes/checkpoint.json").read_text())["settings"]
    assert (settings["train_batch_size"], settings["engine"][-4:]) == (12, "bf16")
    return status


def resumed(folder, *flags):
    """Train twice in one folder: the second run loads the checkpoint and exports it again."""
    assert main([*TRAIN, *flags, "--out", folder]) == 0
    return main([*TRAIN, *flags, "--out", folder])


def deepspeed_cases(out):
    pairs = list(product(range(4), SETTINGS))
    exact = {f"zero{s} {k}": partial(weights, s, k) for s, k in pairs}
    exact |= {
        f"zero{s} {k} in config, clipped, accumulated": partial(
            weights, s, k, named=True, clip=0.5, accumulate=2, build="tied"
        )
        for s, k in pairs
    }
    exact |= {
        name: partial(weights, i % 4, "adamw", scheduler=name) for i, name in enumerate(SCHEDULERS)
    }
    exact |= {
        f"zero.Init {b}": partial(weights, 3, "sgd", zero_init=True, build=b)
        for b in ("untied", "nanogpt")
    }
    exact |= {f"folded zero3 {f}": partial(folded, partial(zero, 3), f, k) for f, k in FOLDED}
    yield from ((f"exact: {name}", case) for name, case in exact.items())
    for build, stage in (("untied", 0), ("tied", 1)):
        yield f"pipeline: {build}", partial(pipeline_weights, BUILDS[build], stage)
    yield "pipeline: its own", partial(pipeline_weights, mlp, 1, own_pipeline, labelled(4, 12))
    for stage, kind in ((0, "adamw"), (1, "sgd"), (2, "sgd"), (3, "adamw")):
        yield f"bf16: zero{stage}", partial(weights, stage, kind, bf16=True, named=not stage)
    yield from ((f"fp16: zero{stage}", partial(fp16, stage)) for stage in range(4))
    yield "fp16: two stages", partial(fp16, 0, partial(as_pipeline, stages=2))
    for stage, precision in ((0, "fp32"), (1, "bf16"), (3, "fp32")):
        yield f"guard: zero{stage}", partial(guarded.under_deepspeed, stage, precision)
    yield "clipped sgd", guarded.clipped_sgd
    yield "foreign optimizers", at_scale.foreign_optimizers
    yield "moved whole", lambda: [at_scale.is_moved_whole(zero(stage)) for stage in (2, 3)]
    yield "streamed", partial(at_scale.streamed, partial(zero, 3), out)
    yield "memory", lambda: at_scale.memory_needs(zero)
    yield "folded zero.Init", folded_under_zero_init
    yield "naive", partial(weights, 1, "adamw", scheduler="WarmupLR", naive=True)
    yield "planted", partial(planted, partial(zero, 3))
    yield from (
        (f"growth: {kind}", partial(growth, kind == "pipeline")) for kind in ("zero", "pipeline")
    )
    for name, flags in checks(out, "deepspeed").items():
        yield f"check: {name}", partial(main, [*CHECK, *flags, "--out", f"{out}/{name}"])
    yield (
        "check: bf16",
        partial(main, [*CHECK, "--zero-stage", "2", "--precision", "bf16", "--out", f"{out}/bf16"]),
    )
    own = {
        "zero_optimization": {"stage": 2},
        "train_batch_size": "auto",
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": 0.01}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 100}},
    }
    (file := Path(out, f"ds{os.environ['RANK']}.json")).write_text(json.dumps(own))
    flags = ["--deepspeed-config", str(file), "--out", f"{out}/file"]
    yield "check: DeepSpeed's file", partial(main, [*CHECK, *flags])
    yield "train: DeepSpeed's file", partial(sizes_from_file, out)
    yield "train: zero3", partial(resumed, f"{out}/train-zero3", "--zero-stage", "3")
    yield (
        "train: pipe",
        partial(resumed, f"{out}/train-pipe", "--zero-stage", "1", "--pipe-stages", "2"),
    )
    for stage in (2, 3):
        yield f"exact: Trainer {stage}", partial(trainer, stage, f"{out}/trainer{stage}")
    # Last, because no engine can follow it.
    yield "exact: AutoTP", partial(weights, 0, "sgd", build="llama", split=True)


def checks(out, launcher):
    if launcher == "torchrun":
        return {"ddp": [], "fsdp2": ["--engine", "fsdp2"]}
    zeros = {f"zero{stage}": ["--zero-stage", str(stage)] for stage in range(4)}
    return zeros | {"pipe": ["--pipe-stages", "2"], "pipe-tied": ["--config", f"{out}/tied.yml"]}


def muon(strategy, build, batches, kind):
    """The distance from one process's weights, as a fraction of how far those moved."""
    optimizer = partial(mupkit.make_optimizer, optimizer=kind, lr=1e-2, adamw={"lr": 1e-4})
    start, alone, model = (seeded(mupkit.parametrize, build, 64, 32) for _ in range(3))
    train(alone, optimizer(alone), batches)
    with closing(TorchEngine(strategy).start(model, optimizer, default_loss)) as session:
        for batch in batches:
            session.train(batch)
        ours = {name: session.weight(name) for name in session.parameters}
    off, moved = (
        sum((other[name] - p).square().sum() for name, p in alone.named_parameters())
        for other in (ours, start.state_dict())
    )
    return float((off / moved).detach().sqrt())


def function_sweep(out):
    """The ranks train together, and only rank 0 knows the loss."""

    def train(width, lr, seed, report):
        loss = torch.tensor(abs(lr - 0.02) / 2)
        for step in (1, 2, 4):
            torch.distributed.all_reduce(loss.clone())
            report(step, loss if torch.distributed.get_rank() == 0 else 0)
        return loss if torch.distributed.get_rank() == 0 else 0

    result = mupkit.sweep(train, [8, 16], {"lr": [0.01, 0.02, 0.04]}, search=8, out=out)
    return [result.best["lr"], int(result.frame["pruned"].sum())]


def torchrun_cases(out):
    convolutions = lambda w: convnet(w)[:3] + convnet(w)[4:]  # noqa: E731
    for strategy in ("ddp", "fsdp2"):
        experts = partial(hf("mixtral"), depth=1), text_batches()[:2]
        yield f"muon: {strategy}, experts", partial(muon, strategy, *experts, "muon")
        images = convolutions, labelled(64, 3, 8, 8)[:2]
        yield f"muon: {strategy}, convolutions", partial(muon, strategy, *images, torch.optim.Muon)
    for strategy in ("ddp", "fsdp2"):
        own = mlp, labelled(256, 12)[:2], SingleDeviceMuon
        yield f"muon: {strategy}, own class", partial(muon, strategy, *own)
    for name, flags in checks(out, "torchrun").items():
        yield f"check: {name}", partial(main, [*CHECK, *flags, "--out", f"{out}/{name}"])
        yield f"train: {name}", partial(resumed, f"{out}/train-{name}", *flags)
    for family, kind in FOLDED:
        yield (
            f"exact: folded {family}",
            partial(folded, partial(TorchEngine, "fsdp2"), family, kind),
        )
    yield "planted", partial(planted, partial(TorchEngine, "fsdp2"))
    engines = [partial(TorchEngine, strategy) for strategy in ("ddp", "fsdp2")]
    yield "moved whole", lambda: [at_scale.is_moved_whole(engine()) for engine in engines]
    yield "streamed", partial(at_scale.streamed, engines[1], out)
    for kind in guarded.WRAPPERS:
        yield f"guard: {kind}", partial(guarded.under_torch, kind)
    yield "exact: FSDP1", guarded.flattened_steps
    yield "exact: FSDP2 clipping", guarded.sharded_clipping
    yield "sweep", partial(main, [*SWEEP, "--out", f"{out}/sweep"])
    yield "function sweep", partial(function_sweep, f"{out}/function")
    yield "early rank", partial(at_scale.early_rank, out)


if __name__ == "__main__":
    launcher, out, *only = (arg for arg in sys.argv[1:] if not arg.startswith("--"))
    os.environ["MUPKIT_DEBUG"] = "1"
    rank, _ = world.join()
    results = {}
    for name, case in (deepspeed_cases if launcher == "deepspeed" else torchrun_cases)(out):
        is_wanted = ALL_TESTS or name in QUICK[launcher]
        if any(word in name for word in only) if only else is_wanted:
            try:
                results[name] = case()
            except Exception:
                results[name] = traceback.format_exc()
            # Each ZeRO 3 or pipeline engine starts with a full collection: spare it the imports.
            gc.collect()
            gc.freeze()
            Path(out, f"rank{rank}.json").write_text(json.dumps(results, indent=1))
