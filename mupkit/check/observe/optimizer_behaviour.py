"""Find out what an optimizer does by giving it made-up gradients."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from mupkit.check.records import Behaviour
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import DEFAULT_UPDATE_MODEL, ROTATED, UPDATE_MODELS, as_matrices
from mupkit.engines.half import fp32_matmul_on_cpu
from mupkit.errors import MupkitError
from mupkit.trace.state import forked_rng
from mupkit.util.compat import set_optimizer_mode

Parameters = Mapping[str, Tensor]

_LEAST_SIDE = 8  # of a matrix whose step can tell SOAP from Muon
_SETTLED = 8  # RAdam steps as SGD does five times, and as Adam does afterwards
# A repeated gradient is diagonal in SOAP's basis, and the rest of its step would be rounding error.
_JITTER = 0.003


@torch.no_grad()
def _step(
    parameters: Parameters,
    make: Callable[[], Optimizer],
    weight: float,
    gradients: dict[str, Tensor],
    size: float,
    count: int = 1,
    noise: float = 0.0,
) -> dict[str, Tensor]:
    """The last of a fresh optimizer's first `count` updates. Each has `noise` of its own."""
    optimizer = make()
    set_optimizer_mode(optimizer, training=True)
    for group in optimizer.param_groups:
        # A warm-up may start from zero, and a tiny step would be lost in rounding.
        group["lr"] = group["lr"] * 0 + 0.01 if group.get("lr") is not None else None
    with forked_rng(1):
        for _ in range(count):
            for name, parameter in parameters.items():
                parameter.fill_(weight)
                parameter.grad = gradients[name] * size
                if noise:
                    parameter.grad += torch.randn_like(parameter) * noise * size
            with fp32_matmul_on_cpu(optimizer, "fp32"):
                optimizer.step()
    return {name: (parameter - weight).float() for name, parameter in parameters.items()}


def _recognize(
    parameters: Parameters, make: Callable[[], Optimizer], gradients: dict[str, Tensor], count: int
) -> dict[str, str]:
    """By tensor, the update model that its `count`th step matches."""
    noise = _JITTER if count > 1 else 0.0
    small, large = (
        _step(parameters, make, 0.0, gradients, size, count, noise) for size in (16.0, 256.0)
    )
    return {
        name: next(k for k, m in UPDATE_MODELS.items() if m.matches(g, small[name], large[name]))
        for name, g in gradients.items()
    }


def _is_uneven(step: Tensor) -> bool:
    return bool(step.abs().mean() < THRESHOLDS.even_step * step.square().mean().sqrt())


def _any_proportional(kinds: dict[str, str]) -> bool:
    return any(UPDATE_MODELS[kind].power == 2 for kind in kinds.values())


def _rotates(parameters: Parameters, make: Callable[[], Optimizer], mixed: list[str]) -> bool:
    """Whether a step that mixes entries is SOAP's, whose gradient's own direction is a small part.

    An orthogonalized step has that direction in min(rows, columns), and SOAP's in rows * columns.
    """
    ones = {name: torch.ones_like(parameter) for name, parameter in parameters.items()}
    steps = _step(parameters, make, 0.0, ones, 16.0, count=3, noise=0.5)
    for name in mixed:
        step = steps[name]
        shorter = max(min(as_matrices(step, stacked).shape[1:]) for stacked in (False, True))
        parts = step.square().mean() / step.mean().square()
        if shorter >= _LEAST_SIDE and parts > (shorter * step.numel()) ** 0.5:
            return True
    return False


def _stacks(
    parameters: Parameters,
    make: Callable[[], Optimizer],
    gradients: dict[str, Tensor],
    orthogonalized: list[str],
) -> set[str]:
    """Those whose later slices step as before when the gradient of the first one changes."""
    candidates = [name for name in orthogonalized if gradients[name].ndim > 2]
    if not candidates:
        return set()
    changed = {n: torch.cat([gradients[n][-1:], gradients[n][1:]]) for n in candidates}
    usual, other = (_step(parameters, make, 0.0, gradients | g, 16.0) for g in ({}, changed))
    return {n for n in candidates if torch.allclose(usual[n][1:], other[n][1:], rtol=1e-3)}


def _iterating(
    parameters: Parameters,
    make: Callable[[], Optimizer],
    gradients: dict[str, Tensor],
    orthogonalized: list[str],
) -> set[str]:
    """Those whose step turns while the gradient stays the same."""
    if not orthogonalized:
        return set()
    first, later = (_step(parameters, make, 0.0, gradients, 16.0, count) for count in (1, 3))
    cosines = {n: torch.cosine_similarity(first[n].flatten(), later[n].flatten(), 0) for n in first}
    return {name for name in orthogonalized if cosines[name] < THRESHOLDS.steady_cosine}


def _keeping_their_norm(
    parameters: Parameters,
    make: Callable[[], Optimizer],
    gradients: dict[str, Tensor],
    stacked: Mapping[str, bool],
) -> set[str]:
    """The orthogonalized tensors that step as far on a gradient of rank 1 as on any other."""
    if not stacked:
        return set()
    one_entry = {name: gradient.new_zeros(gradient.shape) for name, gradient in gradients.items()}
    for gradient in one_entry.values():
        gradient.view(-1)[:1] = 1.0
    low, full = (_step(parameters, make, 0.0, given, 16.0) for given in (one_entry, gradients))
    kept = set()
    for name, is_stack in stacked.items():
        of_low, of_full = (as_matrices(step[name], is_stack)[0] for step in (low, full))
        # Otherwise the ratio would be rank^-1/2. This is midway.
        if of_low.norm() > of_full.norm() * min(of_full.shape) ** -0.25:
            kept.add(name)
    return kept


def probe_optimizer(parameters: Parameters, make: Callable[[], Optimizer]) -> dict[str, Behaviour]:
    """`make` returns a fresh optimizer of the parameters, which are overwritten."""
    parameters = {name: p for name, p in parameters.items() if p.requires_grad}
    with forked_rng(0):
        gradients = {name: torch.randn_like(p) for name, p in parameters.items()}
    # SOAP's first step only gathers statistics.
    first = _step(parameters, make, 0.0, gradients, 16.0)
    waits = not any(step.any() for step in first.values())
    kinds = _recognize(parameters, make, gradients, 1 + waits)
    if _any_proportional(kinds) and not _any_proportional(
        _recognize(parameters, make, gradients, _SETTLED)
    ):
        raise MupkitError(
            "The optimizer starts as SGD and then turns into Adam, as RAdam does, so its first "
            "steps tell nothing about its scaling. Check the same groups under AdamW."
        )
    light, heavy = (_step(parameters, make, weight, gradients, 0.0) for weight in (1.0, 4.0))
    mixed = [name for name, kind in kinds.items() if UPDATE_MODELS[kind].spectral]
    if mixed and _rotates(parameters, make, mixed):
        kinds, mixed = kinds | dict.fromkeys(mixed, ROTATED), []
    stacks = _stacks(parameters, make, gradients, mixed)
    fixed_norm = _keeping_their_norm(parameters, make, gradients, {n: n in stacks for n in mixed})
    iterating = _iterating(parameters, make, gradients, mixed)
    behaviours = {}
    for name, kind in kinds.items():
        coupled = 0 < heavy[name].norm() < THRESHOLDS.coupled_decay_growth * light[name].norm()
        behaviours[name] = Behaviour(
            update_model=kind,
            coupled_decay=bool(coupled),
            fixed_norm=name in fixed_norm,
            stacked=name in stacks,
            iterates=name in iterating,
            uneven=kind == DEFAULT_UPDATE_MODEL and _is_uneven(first[name]),
        )
    return behaviours
