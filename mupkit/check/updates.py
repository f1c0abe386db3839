"""Measure each tensor's first real update, whatever the optimizer's groups claim."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mupkit.check.optimizer import Behaviour, GroupReading
from mupkit.check.structure import sample
from mupkit.engines.local import Session
from mupkit.trace.state import forked_rng


@dataclass(frozen=True)
class Update:
    step: int
    share: float
    """The first-order fall in the loss that this tensor's update brings."""
    rate: float
    """The learning rate that explains the update."""
    damping: float
    """The fraction of an Adam step that eps leaves."""
    gradient: float
    resolved: bool
    """Whether the update stands clear of the weights' rounding."""


def _spectral_norm(matrix: Tensor) -> Tensor:
    with forked_rng(0):
        vector = torch.randn(matrix.shape[1], device=matrix.device, dtype=matrix.dtype)
    for _ in range(12):
        vector = matrix.T @ (matrix @ vector)
        vector = vector / vector.norm().clamp_min(1e-30)
    return (matrix @ vector).norm()


def _statistics(
    style: str, eps: float, g: Tensor, w: Tensor, step: Tensor, spectral: Tensor
) -> Tensor:
    """Mean share, rate, damping, and the sizes of gradient, step and weight."""
    size = g.abs()
    top = size.max().clamp_min(1e-30)  # squares of small gradients would underflow
    unit = g / top
    moved, damping = (unit * step).sum(), torch.ones_like(top)
    if style == "sgd":
        # Fit step = rate * g + c * w, so that weight decay is not mistaken for a rate.
        ww = w.square().sum().clamp_min(1e-30)
        free = unit - w * ((unit * w).sum() / ww) if w.numel() > 2 else unit
        rate = (free * step).sum() / free.square().sum() / top
        moved = rate * top * unit.square().sum()
    elif style == "muon":
        rate = spectral
    else:
        weights = unit.abs()
        passed = (weights * size / (size + eps).clamp_min(1e-38)).sum()
        rate, damping = (weights * step.abs()).sum() / passed, passed / weights.sum()
    where_it_counts = [(unit.abs() * x.abs()).sum() / unit.abs().sum() for x in (step, w)]
    gradient = top * unit.square().mean().sqrt()
    return torch.stack([moved * top / g.numel(), rate, damping, gradient, *where_it_counts])


class UpdateMeter:
    """Call `before` when the gradients are ready, and `after` once the step is taken."""

    def __init__(
        self, session: Session, behaviours: dict[str, Behaviour], groups: dict[str, GroupReading]
    ) -> None:
        self.session, self.behaviours, self.groups = session, behaviours, groups
        self.updates: dict[str, Update] = {}
        self._held: dict[str, tuple[Tensor, Tensor]] = {}

    def _style(self, name: str) -> str:
        return self.behaviours[name].style if name in self.behaviours else "adam"

    def before(self) -> None:
        self._held = {}
        for name, parameter in self.session.parameters.items():
            done = name in self.updates and self.updates[name].rate > 0
            if parameter.requires_grad and not done:
                gradient, weight = self.session.gradient(name), self.session.weight(name)
                if gradient is not None:
                    kept = weight.clone() if self._style(name) == "muon" else sample(weight)
                    self._held[name] = sample(gradient.to_dense().reshape_as(weight)), kept

    def after(self, step: int) -> None:
        rows, facts = [], []
        for name, (gradient, before) in self._held.items():
            weight, style = self.session.weight(name), self._style(name)
            spectral = gradient.new_zeros(())
            if style == "muon":
                spectral, before = _spectral_norm((before - weight).float()), sample(before)
            eps = self.groups[name].eps if name in self.groups else 0.0
            change = before - sample(weight)
            rows.append(
                _statistics(
                    style, eps, gradient.to(change), before, change, spectral.to(change)
                ).float()
            )
            facts.append((name, weight.numel(), torch.finfo(weight.dtype).eps))
        table = torch.stack([row.to(rows[0].device) for row in rows]).tolist() if rows else []
        for (name, size, rounding), row in zip(facts, table, strict=True):
            share, rate, damping, gradient_size, moved, magnitude = row
            if gradient_size > 1e-28:  # a zero readout or query holds the gradient back a step
                resolved = moved > rounding * magnitude
                self.updates[name] = Update(
                    step, share * size, rate, damping, gradient_size, resolved
                )
        self._held = {}
