"""Measure each tensor's first real update, whatever the optimizer's groups claim."""

import math
from collections.abc import Container, Iterable, Mapping
from statistics import median

import torch
from torch import Tensor

from mupkit.check.records import DEFAULT_BEHAVIOUR, Behaviour, GroupReading, Update
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import Step, UpdateModel, as_matrices
from mupkit.engines.local import Weights
from mupkit.trace.tensor_utils import sample
from mupkit.util.compat import full_shape

_NO_GROUP = GroupReading(index=-1, lr=0.0)


def _spectral_norm(matrices: Tensor) -> Tensor:
    """Return the largest spectral norm in a batch of matrices, by power iteration."""
    noise = torch.Generator().manual_seed(0)
    vectors = torch.randn(matrices.shape[2], 1, generator=noise, device="cpu").to(matrices)
    for _ in range(12):
        vectors = matrices.mT @ (matrices @ vectors)
        vectors = vectors / vectors.norm(dim=1, keepdim=True).clamp_min(1e-30)
    return (matrices @ vectors).norm(dim=1).max()


def _orthogonal_size(step: Tensor, behaviour: Behaviour) -> tuple[Tensor, Tensor]:
    """Return a step's spectral norm as on a batch of full rank, and that over its actual one.

    A stack of n matrices counts as one that is sqrt(n) times as large, as its fan-out counts all n.
    """
    matrices = as_matrices(step, behaviour.stacked)
    at_full_rank = matrices.norm(dim=(1, 2)).max() / min(matrices.shape[1:]) ** 0.5
    stack = len(matrices) ** 0.5
    one = step.new_ones(())
    if behaviour.iterates:  # its directions have unit length, long before they are orthogonal
        return at_full_rank * stack, one
    norm = _spectral_norm(matrices)
    if behaviour.fixed_norm:  # a small batch piles that norm on a few directions
        return at_full_rank * stack, at_full_rank / norm.clamp_min(1e-30)
    return norm * stack, one


class UpdateMeter:
    """Measures each tensor's first update. One that is larger than its rounding is resolved.

    Call `read_gradients` once they are complete, `before` and `after` around each optimizer's step,
    and `end_step` once all have stepped. `groups` and `behaviours` may grow until a tensor's first
    step.
    """

    def __init__(
        self,
        weights: Weights,
        groups: Mapping[str, GroupReading],
        behaviours: Mapping[str, Behaviour],
    ) -> None:
        self.weights, self.groups, self.behaviours = weights, groups, behaviours
        self.updates: dict[str, Update] = {}
        self.gradients: dict[str, Tensor] = {}
        """Samples, for the tensors whose update is still to be measured."""
        self.has_idled = False
        """The optimizer has taken in gradients at a learning rate of zero."""
        self._held: dict[str, Tensor] = {}
        self._clipping = 1.0
        self._inherited = 1.0
        """What clipping of earlier SGD steps has done to the gradients that waited for them."""

    def _model(self, name: str) -> UpdateModel:
        return self.behaviours.get(name, DEFAULT_BEHAVIOUR).model

    def _sample_gradient(self, name: str) -> Tensor | None:
        gradient = self.weights.gradient(name)
        if gradient is None:
            return None
        return sample(gradient.to_dense().reshape(full_shape(self.weights.parameters[name])))

    def read_gradients(self, loss_scale: float = 1.0) -> None:
        """Sample the gradients of the tensors whose update is still to be measured."""
        self.gradients = {}
        for name, parameter in self.weights.parameters.items():
            done = name in self.updates and self.updates[name].lr > 0
            if not parameter.requires_grad or done:
                continue
            if (gradient := self._sample_gradient(name)) is not None:
                self.gradients[name] = gradient / loss_scale

    def clipping_to(self, limit: float) -> float:
        """Return the factor that clipping puts on this rank's gradients: min(1, limit / norm)."""
        squares = 0.0
        for name, parameter in self.weights.parameters.items():
            if parameter.requires_grad and (gradient := self._sample_gradient(name)) is not None:
                squares += float(gradient.square().mean()) * math.prod(full_shape(parameter))
        return min(1.0, limit / math.sqrt(squares)) if 0 < squares < math.inf else 1.0

    def clipping_seen(self, names: Iterable[str]) -> float:
        """Return the factor that some gradients have in common, against those that were read.

        What was done to single tensors is left to show in their learning rates.
        """
        ratios = []
        for name in names:
            if name in self.gradients and (gradient := self._sample_gradient(name)) is not None:
                ratios.append(float(gradient.norm() / self.gradients[name].norm()))
        return median([ratio for ratio in ratios if 0 < ratio < math.inf] or [1.0])

    def before(self, names: Container[str], clipping: float = 1.0) -> None:
        """Keep these weights. `clipping` is the factor on the gradients since they were read."""
        self._held, self._clipping = {}, clipping
        for name in [name for name in self.gradients if name in names]:
            weight = self.weights.weight(name)
            whole = self._model(name).spectral
            self._held[name] = weight.to("cpu", copy=True) if whole else sample(weight)

    def _statistics(self, name: str, before: Tensor, after: Tensor, count: int) -> Tensor:
        """Return share, lr, damping, the gradient's RMS, and the blurred part of the update."""
        gradient, model = self.gradients[name], self._model(name)
        spectral_norm, at_full_rank = gradient.new_zeros(()), gradient.new_ones(())
        if model.spectral:
            before = before.to(after.device)
            whole = (before - after).float()
            before = sample(before)
            spectral_norm, at_full_rank = _orthogonal_size(whole, self.behaviours[name])
        fall = sample(after).neg_().add_(before)
        top = gradient.to(fall).abs().max().clamp_min(1e-30)
        unit = gradient.to(fall) / top
        group = self.groups.get(name, _NO_GROUP)
        # After zero gradients, Adam's second moment is gradient^2 / count, and eps weighs more.
        eps = group.eps if name in self.updates else group.eps * count**0.5
        # Under SGD, a factor that enlarges every gradient is part of the learning rate.
        clipping = min(self._clipping, 1.0) if model.power == 2 else self._clipping
        step = Step(unit, top * clipping, before, fall, eps, spectral_norm.to(fall))
        lr, descent, damping = model.estimate(step)
        share = descent * top * (after.numel() / unit.numel()) / clipping ** (model.power - 1)
        share = share * at_full_rank.to(share) / self._inherited**model.power
        sizes = unit.abs()
        weight = sizes.dot(before.abs())
        rounding = torch.finfo(after.dtype).eps * weight
        # Under SGD, decay may move a weight far more than its gradient does.
        moved = descent.abs() if model.power == 2 else sizes.dot(fall.abs())
        rms = top * (sizes.dot(sizes) / sizes.numel()).sqrt()
        decay = group.weight_decay * weight / sizes.sum()
        blur = rounding / moved + decay * (1 / damping - 1)
        return torch.stack([share, lr, damping, rms, blur]).float()

    def after(self, step: int) -> None:
        """Measure how the weights that `before` kept have moved."""
        held, self._held = self._held, {}
        rows = [self._statistics(n, old, self.weights.weight(n), step) for n, old in held.items()]
        table = torch.stack([row.to(rows[0].device) for row in rows]).tolist() if rows else []
        for name, row in zip(held, table, strict=True):
            values = dict(zip(("share", "lr", "damping", "gradient", "rounding"), row, strict=True))
            if values["gradient"] > THRESHOLDS.min_gradient:
                resolved = values["rounding"] < 1
                self.updates[name] = Update(
                    step=step,
                    resolved=resolved,
                    has_momentum=self.has_idled or name in self.updates,
                    **values,
                )

    def end_step(self) -> None:
        """Note what this step's clipping does to later gradients under SGD.

        Behind a zero readout, a gradient is proportional to the readout's clipped step.
        """
        if all(behaviour.model.power == 2 for behaviour in self.behaviours.values()):
            self._inherited = max(1e-9, self._inherited**2 * min(self._clipping, 1.0))
