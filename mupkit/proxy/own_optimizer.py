"""The user's `model -> optimizer`, put on the schedule of mupkit's trainer."""

from torch import nn
from torch.optim import Optimizer

from mupkit.check.arguments import one_optimizer
from mupkit.check.observe.groups import number
from mupkit.errors import MupkitError
from mupkit.proxy.models import import_function

LR_SCALE = "lr_scale"
"""A group's key for its learning rate over the schedule's, where those differ."""


def largest_lr(spec: str, model: nn.Module) -> float:
    groups = one_optimizer(import_function(spec))(model).param_groups
    lr = max(number(group.get("lr")) for group in groups)
    if not lr > 0:
        raise MupkitError(f"{spec} gives no group a learning rate.")
    return lr


def scheduled(spec: str, model: nn.Module, own_lr: float, lr: float) -> Optimizer:
    """`lr` takes the place of `own_lr`, and the groups keep their ratios."""
    optimizer = one_optimizer(import_function(spec))(model)
    for group in optimizer.param_groups:
        group[LR_SCALE] = float(group["lr"]) / own_lr
        group["lr"] = lr * group[LR_SCALE]
    return optimizer
