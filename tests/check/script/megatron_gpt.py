"""Train a tiny GPT with Megatron Core's own wrapper, optimizer, scheduler and schedule.

Run it by itself for one rank, or under torchrun. Ranks that tensor or pipeline parallelism
does not take are data parallel.
"""

import argparse
import os
from functools import partial

import megatron_on_cpu  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import init_method_normal, scaled_init_method_normal

BASE_WIDTH, LAYERS, HEADS = 64, 2, 4
VOCAB, LENGTH, MICROBATCH = 64, 32, 8
STEPS, LR, STD = 12, 3e-3, 0.02
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--mup", action="store_true")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--distributed-optimizer", action="store_true")
    parser.add_argument("--microbatches", type=int, default=1)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--pipeline-parallel", type=int, default=1)
    return parser.parse_args()


def start_ranks(args):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(args.tensor_parallel, args.pipeline_parallel)
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())


def build_model(args, width_mult):
    """Build this rank's part of the model. A `width_mult` of 1 is standard parametrization."""
    hidden_std = STD / width_mult**0.5
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=args.width,
        num_attention_heads=HEADS,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method=init_method_normal(hidden_std),
        output_layer_init_method=scaled_init_method_normal(hidden_std, LAYERS),
        embedding_init_method=init_method_normal(STD),
        softmax_scale=(args.width / HEADS * width_mult) ** -0.5,
        use_cpu_initialization=True,
        bf16=args.dtype == "bf16",
        params_dtype=DTYPES[args.dtype],
        pipeline_dtype=DTYPES[args.dtype],
        tensor_model_parallel_size=args.tensor_parallel,
        pipeline_model_parallel_size=args.pipeline_parallel,
        deallocate_pipeline_outputs=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=VOCAB,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    if args.mup and model.post_process:
        # The readout shares `init_method` with the hidden layers, but must not shrink with them.
        model.output_layer.weight.data *= width_mult**0.5
        model.output_layer.register_forward_pre_hook(lambda _, x: (x[0] / width_mult, *x[1:]))
    if config.bf16:
        model = Float16Module(config, model)
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=args.distributed_optimizer
    )
    return DistributedDataParallel(config, ddp_config, model)


def build_optimizer(args, model, width_mult):
    config = OptimizerConfig(
        lr=LR,
        min_lr=0.0,
        weight_decay=0.0,
        bf16=args.dtype == "bf16",
        params_dtype=DTYPES[args.dtype],
        use_distributed_optimizer=args.distributed_optimizer,
    )
    overrides = None
    if args.mup:
        # The scheduler reads `max_lr`. `lr_mult` only tells the groups apart on resume.
        hidden = ParamKey(name="*.linear_*.weight")
        overrides = {hidden: {"max_lr": LR / width_mult, "lr_mult": 1 / width_mult}}
    optimizer = get_megatron_optimizer(config, [model], config_overrides=overrides)
    scheduler = OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=LR,
        min_lr=0.0,
        lr_warmup_steps=0,
        lr_decay_steps=2 * STEPS,
        lr_decay_style="cosine",
        start_wd=0.0,
        end_wd=0.0,
        wd_incr_steps=STEPS,
        wd_incr_style="constant",
    )
    return optimizer, scheduler


def batches():
    """Yield rows that count upwards from a random token, in strides of 1 or 2."""
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        start = torch.randint(VOCAB, (MICROBATCH, 1), generator=generator)
        stride = torch.randint(1, 3, (MICROBATCH, 1), generator=generator)
        yield (start + stride * torch.arange(LENGTH + 1)) % VOCAB


def mean_loss(token_losses):
    loss = token_losses.float().mean()
    return loss, {"loss": loss.item()}


def forward_step(data, model):
    rows = next(data)
    positions = torch.arange(LENGTH).expand(MICROBATCH, LENGTH)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(rows[:, :-1], positions, future, labels=rows[:, 1:]), mean_loss


def main():
    args = parse_args()
    start_ranks(args)
    width_mult = args.width / BASE_WIDTH if args.mup else 1.0
    model = build_model(args, width_mult)
    optimizer, scheduler = build_optimizer(args, model, width_mult)
    forward_backward = partial(
        get_forward_backward_func(),
        forward_step_func=forward_step,
        data_iterator=batches(),
        model=model,
        num_microbatches=args.microbatches,
        seq_length=LENGTH,
        micro_batch_size=MICROBATCH,
    )
    for step in range(1, STEPS + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = forward_backward()
        optimizer.step()
        scheduler.step(1)
        if dist.get_rank() == dist.get_world_size() - 1:
            loss = sum(report["loss"] for report in reports) / len(reports)
            print(f"step {step} loss {loss:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
