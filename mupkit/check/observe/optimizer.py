"""Find out what an optimizer does by giving it made-up gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.check.records import Behaviour, GroupReading
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import UPDATE_MODELS
from mupkit.engines.half import fp32_matmul_on_cpu
from mupkit.errors import MupkitError
from mupkit.trace.state import forked_rng

Parameters = Mapping[str, Tensor]

_SETTLED = 8  # RAdam steps as SGD does five times, and as Adam does afterwards


def number(value: Any) -> float:
    return float(value) if isinstance(value, int | float | Tensor) else 0.0


def read_group(index: int, group: Mapping[str, Any]) -> GroupReading:
    settings = {key: number(group.get(key)) for key in ("lr", "eps", "weight_decay")}
    return GroupReading(index=index, **settings)


def read_groups(model: nn.Module, optimizer: Optimizer) -> dict[str, GroupReading]:
    name_of = {id(parameter): name for name, parameter in model.named_parameters()}
    return {
        name_of[id(parameter)]: read_group(index, group)
        for index, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if id(parameter) in name_of
    }


@torch.no_grad()
def _step(
    parameters: Parameters,
    make: Callable[[], Optimizer],
    weight: float,
    gradients: dict[str, Tensor],
    size: float,
    count: int = 1,
) -> dict[str, Tensor]:
    """The last of a fresh optimizer's first `count` updates."""
    optimizer = make()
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


def _recognize(
    parameters: Parameters, make: Callable[[], Optimizer], gradients: dict[str, Tensor], count: int
) -> dict[str, str]:
    """By tensor, the update model that its `count`th step matches."""
    small, large = (_step(parameters, make, 0.0, gradients, size, count) for size in (16.0, 256.0))
    return {
        name: next(k for k, m in UPDATE_MODELS.items() if m.matches(g, small[name], large[name]))
        for name, g in gradients.items()
    }


def _any_proportional(kinds: dict[str, str]) -> bool:
    return any(UPDATE_MODELS[kind].power == 2 for kind in kinds.values())


def _keeping_their_norm(
    parameters: Parameters,
    make: Callable[[], Optimizer],
    gradients: dict[str, Tensor],
    kinds: dict[str, str],
) -> set[str]:
    """The orthogonalized tensors that step as far on a gradient of rank 1 as on any other."""
    orthogonalized = [name for name, kind in kinds.items() if UPDATE_MODELS[kind].spectral]
    if not orthogonalized:
        return set()
    one_entry = {name: gradient.new_zeros(gradient.shape) for name, gradient in gradients.items()}
    for gradient in one_entry.values():
        gradient.view(-1)[:1] = 1.0
    low, full = (_step(parameters, make, 0.0, given, 16.0) for given in (one_entry, gradients))
    # Otherwise the ratio would be rank^-1/2. This is midway.
    return {
        n for n in orthogonalized if low[n].norm() > full[n].norm() * min(full[n].shape) ** -0.25
    }


def probe_optimizer(parameters: Parameters, make: Callable[[], Optimizer]) -> dict[str, Behaviour]:
    """`make` returns a fresh optimizer of the parameters, which are overwritten."""
    parameters = {name: p for name, p in parameters.items() if p.requires_grad}
    with forked_rng(0):
        gradients = {name: torch.randn_like(p) for name, p in parameters.items()}
    kinds = _recognize(parameters, make, gradients, 1)
    if _any_proportional(kinds) and not _any_proportional(
        _recognize(parameters, make, gradients, _SETTLED)
    ):
        raise MupkitError(
            "The optimizer starts as SGD and then turns into Adam, as RAdam does, so its first "
            "steps tell nothing about its scaling. Check the same groups under AdamW."
        )
    light, heavy = (_step(parameters, make, weight, gradients, 0.0) for weight in (1.0, 4.0))
    fixed_norm = _keeping_their_norm(parameters, make, gradients, kinds)
    behaviours = {}
    for name, kind in kinds.items():
        coupled = 0 < heavy[name].norm() < THRESHOLDS.coupled_decay_growth * light[name].norm()
        behaviours[name] = Behaviour(
            update_model=kind, coupled_decay=bool(coupled), fixed_norm=name in fixed_norm
        )
    return behaviours
