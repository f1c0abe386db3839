"""Step an optimizer on made-up gradients, apart from all else in the process.

The check and `scaling` both learn an optimizer's kind in this way. Each has its own gradients and
draws its own conclusions, so that the check stays a test of `scaling`.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from mupkit.trace.state import forked_rng
from mupkit.util import compat

SETTLED_STEPS = 8
"""RAdam steps as SGD does five times, and as Adam does afterwards."""


@contextmanager
def isolated(devices: Iterable[torch.device], seed: int) -> Iterator[None]:
    """Run the block eagerly, in full precision, on its own random streams and out of hooks' sight.

    The caller may be anywhere: in inference mode, under autocast, or inside a watched step.
    """
    with ExitStack() as stack:
        stack.enter_context(forked_rng(seed))
        stack.enter_context(torch.inference_mode(False))
        for kind in {device.type for device in devices}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(compat.running_eagerly())
        stack.enter_context(compat.without_global_step_hooks())
        yield


def prepare(optimizer: Optimizer, lr: float) -> None:
    """Make a new optimizer ready to step, at this learning rate wherever it has one.

    The rate is written after the build, as mupkit and schedulers write theirs.
    """
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            group["lr"] = group["lr"] * 0 + lr  # a tensor stays one
    compat.set_optimizer_mode(optimizer, training=True)


@torch.no_grad()
def take_step(optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> None:
    """Step on these gradients, which are given by parameter."""
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    optimizer.step()
