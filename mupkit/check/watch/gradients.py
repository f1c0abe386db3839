"""What a loop does to its gradients on the way to the optimizer: loss scaling and clipping."""

import math
from collections.abc import Iterable
from statistics import median

import torch
from torch import Tensor

from mupkit.check.observe.groups import number
from mupkit.check.observe.updates import UpdateMeter, clipping_to
from mupkit.check.watch.steps import OptimizerStep

_SCALING_NODES = ("MulBackward", "DivBackward", "ToCopyBackward")


def loss_scale(loss: Tensor) -> float:
    """The last constant above 1 that the loss was multiplied by, whichever scaler did it."""
    node = loss.grad_fn
    while node is not None and node.name().startswith(_SCALING_NODES):
        earlier = [(at, before) for at, (before, _) in enumerate(node.next_functions) if before]
        if len(earlier) != 1:
            break
        if node.name().startswith("Mul"):
            gradients = node(torch.ones_like(loss, dtype=torch.float32))  # type: ignore[operator]
            factor = gradients[earlier[0][0]] if isinstance(gradients, tuple) else gradients
            if factor.numel() == 1 and 1 < float(factor) < math.inf:
                return float(factor)
        node = earlier[0][1]
    return 1.0


def pending_scale(step: OptimizerStep) -> float:
    """The loss scale that GradScaler leaves to a fused optimizer to take off."""
    return number(getattr(step.optimizer, "grad_scale", None)) or 1.0


def clipping(meter: UpdateMeter, step: OptimizerStep, names: Iterable[str], scale: float) -> float:
    """The factor that a step's gradients have in common, against those that the meter read.

    What was done to single tensors is left to show in their learning rates.
    """
    if step.engine is not None:
        limit = step.engine.gradient_clipping() * scale  # DeepSpeed clips out of sight
        return clipping_to(limit, meter.squared_norm()) if limit and meter.gradients else 1.0
    ratios = []
    for name in filter(meter.gradients.__contains__, names):
        if (gradient := meter.sample_gradient(name)) is not None:
            ratios.append(float(gradient.norm() / meter.gradients[name].norm()))
    ratio = median([ratio for ratio in ratios if 0 < ratio < math.inf] or [1.0])
    return ratio / pending_scale(step)
