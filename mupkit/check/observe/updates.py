"""Measure each tensor's first real update, whatever the optimizer's groups claim."""

import torch
from torch import Tensor

from mupkit.check.observe.samples import sample
from mupkit.check.records import RunRecord, Update
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import Step
from mupkit.engines.local import Weights


def _spectral_norm(matrix: Tensor) -> Tensor:
    """By power iteration."""
    vector = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    vector = vector.to(matrix)
    for _ in range(12):
        vector = matrix.T @ (matrix @ vector)
        vector = vector / vector.norm().clamp_min(1e-30)
    return (matrix @ vector).norm()


class UpdateMeter:
    """Call `before` when the gradients are ready, and `after` once the step is taken."""

    def __init__(self, weights: Weights, start: RunRecord) -> None:
        self.weights, self.groups = weights, start.groups
        self.models = {name: start.behaviour(name).model for name in weights.parameters}
        self.updates: dict[str, Update] = {}
        self._held: dict[str, tuple[Tensor, Tensor]] = {}

    def before(self) -> None:
        self._held = {}
        for name, parameter in self.weights.parameters.items():
            done = name in self.updates and self.updates[name].lr > 0
            if parameter.requires_grad and not done:
                gradient, weight = self.weights.gradient(name), self.weights.weight(name)
                if gradient is not None:
                    kept = weight.clone() if self.models[name].spectral else sample(weight)
                    self._held[name] = sample(gradient.to_dense().reshape_as(weight)), kept

    def _statistics(self, name: str, gradient: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Share, lr, damping, the gradient's RMS, and whether the update is above rounding."""
        spectral_norm = gradient.new_zeros(())
        if self.models[name].spectral:
            spectral_norm, before = _spectral_norm((before - after).float()), sample(before)
        fall = before - sample(after)
        top = gradient.to(fall).abs().max().clamp_min(1e-30)
        unit = gradient.to(fall) / top
        eps = self.groups[name].eps if name in self.groups else 0.0
        step = Step(unit, top, before, fall, eps, spectral_norm.to(fall))
        lr, descent, damping = self.models[name].estimate(step)
        share = descent * top * (after.numel() / unit.numel())
        rounding = torch.finfo(after.dtype).eps * (unit * before).abs().sum()
        resolved = (unit * fall).abs().sum() > rounding
        rms = top * unit.square().mean().sqrt()
        return torch.stack([share, lr, damping, rms, resolved]).float()

    def after(self, step: int) -> None:
        held, self._held = self._held, {}
        rows = [self._statistics(n, *pair, self.weights.weight(n)) for n, pair in held.items()]
        table = torch.stack([row.to(rows[0].device) for row in rows]).tolist() if rows else []
        for name, row in zip(held, table, strict=True):
            values = dict(zip(("share", "lr", "damping", "gradient", "resolved"), row, strict=True))
            if values["gradient"] > THRESHOLDS.min_gradient:
                self.updates[name] = Update(step=step, **values)
