"""Find out what an optimizer does by giving it made-up gradients."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.engines.half import fp32_matmul_on_cpu
from mupkit.engines.local import MakeOptimizer
from mupkit.errors import MupkitError
from mupkit.trace.state import forked_rng

Style = Literal["adam", "sgd", "muon"]

_SETTLED = 8  # RAdam steps as SGD does five times, and as Adam does afterwards


@dataclass(frozen=True)
class Behaviour:
    style: Style
    """A step's size follows the gradient's (sgd), is fixed per entry (adam), or per matrix."""
    coupled_decay: bool
    """Decay goes through the normalization, as L2 does in Adam."""


@dataclass(frozen=True)
class GroupReading:
    index: int
    lr: float
    eps: float
    weight_decay: float


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float | Tensor) else 0.0


def read_groups(model: nn.Module, optimizer: Optimizer) -> dict[str, GroupReading]:
    name_of = {id(parameter): name for name, parameter in model.named_parameters()}
    return {
        name_of[id(parameter)]: GroupReading(
            index, *(_number(group.get(key)) for key in ("lr", "eps", "weight_decay"))
        )
        for index, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if id(parameter) in name_of
    }


@torch.no_grad()
def _step(
    model: nn.Module,
    make: MakeOptimizer,
    weight: float,
    gradients: dict[str, Tensor],
    size: float,
    count: int = 1,
) -> dict[str, Tensor]:
    """The last of a fresh optimizer's first `count` updates."""
    parameters = {name: p for name, p in model.named_parameters() if name in gradients}
    optimizer = make(model)
    for group in optimizer.param_groups:
        # A warm-up may start from zero, and a tiny step would be lost in rounding.
        group["lr"] = group["lr"] * 0 + 0.01 if group.get("lr") is not None else None
    for _ in range(count):
        for name, parameter in parameters.items():
            parameter.fill_(weight)
            parameter.grad = gradients[name] * size
        with fp32_matmul_on_cpu(optimizer, "fp32"):
            optimizer.step()
    return {name: (parameter - weight).float() for name, parameter in parameters.items()}


def _style(gradient: Tensor, update: Tensor, of_larger: Tensor) -> Style:
    # An optimizer that clips hides the gradient's size, but keeps its direction.
    along = torch.cosine_similarity(update.flatten(), -gradient.flatten(), 0, 1e-30)
    if of_larger.norm() > 4 * update.norm() or (update.numel() > 8 and along > 0.9999):
        return "sgd"
    against = ((update * gradient) > 0).float().mean()
    return "muon" if update.ndim == 2 and against > 0.02 else "adam"


def _styles(
    model: nn.Module, make: MakeOptimizer, gradients: dict[str, Tensor], count: int
) -> dict[str, Style]:
    small, large = (_step(model, make, 0.0, gradients, size, count) for size in (16.0, 256.0))
    return {name: _style(gradients[name], small[name], large[name]) for name in small}


def probe_optimizer(model: nn.Module, make: MakeOptimizer) -> dict[str, Behaviour]:
    """Overwrites the model's weights."""
    with forked_rng(0):
        gradients = {n: torch.randn_like(p) for n, p in model.named_parameters() if p.requires_grad}
    styles = _styles(model, make, gradients, 1)
    if "sgd" in styles.values() and "sgd" not in _styles(model, make, gradients, _SETTLED).values():
        raise MupkitError(
            "The optimizer starts as SGD and then turns into Adam, as RAdam does, so its first "
            "steps tell nothing about its scaling. Check the same groups under AdamW."
        )
    light, heavy = (_step(model, make, weight, gradients, 0.0) for weight in (1.0, 4.0))
    return {
        name: Behaviour(style, bool(0 < heavy[name].norm() < 2 * light[name].norm()))
        for name, style in styles.items()
    }
