"""The scaling rules: Table 8 of Tensor Programs V, CompleteP, and Muon. Imports no torch.

Every rule gives a factor on the base model's own value. docs/reference/rules.md lists them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from mupkit.util.stored import Data

Role = Literal["embedding", "input", "vector", "hidden", "readout", "router", "latent", "fixed"]
NARROWING = ("readout", "router", "latent")
"""The roles of layers that sum over the width into a fixed size, under a multiplier of 1/m."""
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Scale:
    """Ratios to the base model, as one tensor has them. The width enters as fan-in and fan-out."""

    fan_in: float = 1.0
    fan_out: float = 1.0
    depth: float = 1.0
    """1 outside the blocks."""
    depth_alpha: float = 1.0
    experts: float = 1.0
    """Of like modules side by side, which share the tokens and so the gradient."""
    batch: float = 1.0
    """Of the tokens in a step. Only the rules in `tuning/batch_rules.py` read this and `tokens`."""
    tokens: float = 1.0
    """Of the tokens in the whole run."""


class Factors(Data):
    """What an optimizer's rule makes of one tensor. Weight decay takes the inverse of `lr`."""

    lr: float
    eps: float | None = None
    """None where the step has no eps to scale."""


class TensorRule(NamedTuple):
    """What one optimizer, with one group's settings, needs for one tensor."""

    lr: float
    eps: float | None
    absorbed_power: int
    coupled_decay: bool
    keys: dict[str, Any]
    """The keys that its group needs."""
    decay: float = 1.0
    """A further factor, where a step's decay is not plainly lr times `weight_decay`."""
    caveat: str | None = None


def matrix_shape(shape: Sequence[int], stacked: bool) -> tuple[int, int, int]:
    """Return the count, rows and columns. Experts are a stack; a convolution is one matrix."""
    if stacked:
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, math.prod(shape[:1]), math.prod(shape[1:])


def init_std(role: Role, scale: Scale) -> float:
    return float(scale.fan_in**-0.5) if role == "hidden" else 1.0


def readout_multiplier(scale: Scale) -> float:
    return float((scale.fan_in * scale.fan_out) ** -1)


def branch_multiplier(scale: Scale) -> float:
    return float(scale.depth**-scale.depth_alpha)


def attention_multiplier(base_head_size: int, head_size: int) -> float:
    """1/d attention, anchored at the base model's own scale."""
    return base_head_size / head_size


def _gradient(role: Role, scale: Scale) -> float:
    """Return the size of a gradient's entries."""
    shared = branch_multiplier(scale) / scale.experts
    if role == "fixed":
        return shared
    return shared / (scale.fan_in if role in NARROWING else scale.fan_out)


def _adam(role: Role, scale: Scale) -> Factors:
    """Return the factors for a sign-like step.

    Entries step by `lr`. A hidden layer sums `fan_in` of them, and the blocks' changes add.
    """
    lr = scale.depth ** (scale.depth_alpha - 1) / (scale.fan_in if role == "hidden" else 1.0)
    return Factors(lr=lr, eps=_gradient(role, scale))


def _sgd(role: Role, scale: Scale) -> Factors:
    """Return the factors for a step that is proportional to the gradient.

    Entries step by `lr` times the gradient, and should step as they do under Adam.
    """
    return Factors(lr=_adam(role, scale).lr / _gradient(role, scale))


def _muon(role: Role, scale: Scale) -> Factors:
    """Return the factors for an orthogonalized step.

    A hidden matrix's step has spectral norm `lr`. Other tensors take Adam's step.
    """
    if role != "hidden":
        return _adam(role, scale)
    return Factors(
        lr=math.sqrt(scale.fan_out / scale.fan_in) * scale.depth ** (scale.depth_alpha - 1)
    )


def takes_muon(role: Role, shape: Shape) -> bool:
    return role == "hidden" and len(shape) > 1


def _muon_group(role: Role, shape: Shape, stacked: bool) -> dict[str, Any]:
    use_muon = takes_muon(role, shape)
    return {"use_muon": use_muon} | ({"stacked": True} if use_muon and stacked else {})


def _muon_shape_factor(role: Role, matrices: Shape, options: dict[str, Any]) -> float:
    """Return `torch.optim.Muon`'s factor on `lr`, times sqrt(count), which `m_out` counts too."""
    if role != "hidden":
        return 1.0
    count, rows, columns = matrices
    if options.get("adjust_lr_fn") == "match_rms_adamw":
        return 0.2 * math.sqrt(count * max(rows, columns))
    return math.sqrt(count * max(1, rows / columns))


@dataclass(frozen=True, kw_only=True)
class OptimizerRule:
    """An optimizer that has a name. Any other class is probed."""

    class_path: str
    family: str
    """The name under which plans store its factors. Optimizers that step alike share one."""
    factors: Callable[[Role, Scale], Factors]
    coupled_decay: bool = False
    """Decay is added to the gradient."""
    absorbed_power: int = 1
    """A weight that is c times larger has 1/c of the gradient, and needs c^this times the `lr`."""
    shape_factor: Callable[[Role, Shape, dict[str, Any]], float] = lambda role, shape, options: 1.0
    """What the optimizer multiplies `lr` by, for a `matrix_shape`. Its growth is divided out."""
    group_keys: Callable[[Role, Shape, bool], dict[str, Any]] | None = None
    """For an optimizer that treats tensors unlike: what it needs in a tensor's group."""
    config_options: tuple[str, ...]
    """The keywords that a config's `optimizer.params` may give it."""
    default_lr: float
    lowest_octave: int
    """log2 of the learning rate at which a sweep's default grid starts."""


_ADAMW = OptimizerRule(
    class_path="torch.optim:AdamW",
    family="adam",
    factors=_adam,
    config_options=("betas", "eps"),
    default_lr=2e-3,
    lowest_octave=-12,
)
OPTIMIZERS = {
    "adamw": _ADAMW,
    "adam": replace(_ADAMW, class_path="torch.optim:Adam", coupled_decay=True),
    "sgd": OptimizerRule(
        class_path="torch.optim:SGD",
        family="sgd",
        factors=_sgd,
        coupled_decay=True,
        absorbed_power=2,
        config_options=("momentum",),
        default_lr=0.05,
        lowest_octave=-5,
    ),
    "muon": OptimizerRule(
        class_path="mupkit.scaling.runtime.muon:MuonWithAdamW",
        family="muon",
        factors=_muon,
        shape_factor=_muon_shape_factor,
        group_keys=_muon_group,
        config_options=("betas", "eps", "momentum", "adjust_lr_fn", "adam_lr", "adam_weight_decay"),
        default_lr=4e-3,
        lowest_octave=-8,
    ),
}
