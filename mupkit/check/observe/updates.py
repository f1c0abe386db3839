"""Measure each tensor's first real update, whatever the optimizer's groups claim."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from mupkit.check.records import DEFAULT_BEHAVIOUR, Behaviour, GroupReading, Update
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import Step, UpdateModel, as_matrices
from mupkit.trace.tensor_utils import beside, sample
from mupkit.util.sharding_compat import full_shape

_NO_GROUP = GroupReading(index=-1, lr=0.0)
_QUANTILES = 8
_SORTED_ENTRIES = 2048
_FEWER_ENTRIES = 1 << 14  # enough for one number, such as a norm or a decay


class Weights(Protocol):
    """Reads a model's weights and gradients whole, by name."""

    model: nn.Module
    parameters: dict[str, nn.Parameter]

    def weight(self, name: str) -> Tensor: ...

    def gradient(self, name: str) -> Tensor | None: ...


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
    if behaviour.iterates:
        # Its directions have unit length long before they are orthogonal, and their count is the
        # optimizer's own. This mean of the singular values leaves out those that are zero.
        values = torch.linalg.svdvals(matrices.nan_to_num(0.0, 0.0, 0.0).cpu())
        mean = values.square().sum(1) / values.sum(1).clamp_min(1e-30)
        return mean.max().to(step) * stack, one
    norm = _spectral_norm(matrices)
    if behaviour.fixed_norm:  # a small batch piles that norm on a few directions
        return at_full_rank * stack, at_full_rank / norm.clamp_min(1e-30)
    return norm * stack, one


class _Decay(NamedTuple):
    fraction: Tensor
    """Of each weight."""
    is_clear: Tensor
    """Whether the step itself shows that fraction."""


def _fit_decay(
    fall: Tensor, direction: Tensor, weight: Tensor, *, stated: float, eps: float
) -> _Decay:
    """Fit fall = lr * direction + decay * weight, for weights of machine epsilon `eps`.

    What the group has `stated` stands unless the step refutes it, since a step that mixes entries,
    or one of a few entries, cannot show a small decay.
    """
    free, rest = beside(weight, direction), beside(fall, direction)
    spread = free.dot(free).clamp_min(1e-30)
    fitted = free.dot(rest) / spread
    residual = rest - fitted * free
    freedom = len(weight) - 2
    error = (residual.dot(residual) / spread / max(freedom, 1)).sqrt()
    doubt = THRESHOLDS.decay_errors * error + eps * weight.norm() / spread.sqrt()
    if freedom < 2:
        doubt = doubt + math.inf
    fraction = torch.where((fitted - stated).abs() > doubt, fitted, stated)
    return _Decay(fraction, fitted > doubt)


def _weighted_quantiles(sizes: Tensor) -> Tensor:
    """Return the sizes that cut their own sum into equal parts, one from the middle of each."""
    ordered = sample(sizes, _SORTED_ENTRIES).sort().values
    sums = ordered.cumsum(0)
    levels = (torch.arange(_QUANTILES, device=sizes.device) + 0.5) / _QUANTILES * sums[-1]
    return ordered[torch.searchsorted(sums, levels).clamp_max(len(ordered) - 1)]


def _as_lists(rows: list[Tensor]) -> list[Any]:
    """Return tensors of one shape as numbers, for which a GPU waits once."""
    return torch.stack([row.to(rows[0].device) for row in rows]).tolist() if rows else []


class UpdateMeter:
    """Measures each tensor's first update. One that is larger than its rounding is resolved.

    Call `read_gradients` once they are complete, `before` and `after` around the update. `groups`
    and `behaviours` may grow until a tensor's first step.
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
        """Samples of the gradients that the next step takes."""
        self.has_idled = False
        """The optimizer has taken in gradients at a learning rate of zero."""
        self.clipping = 1.0
        """The factor on the last step's gradients since they were read."""
        self._held: dict[str, Tensor] = {}
        self._inherited = 1.0
        """What clipping of earlier SGD steps has done to the gradients that waited for them."""

    def _model(self, name: str) -> UpdateModel:
        return self.behaviours.get(name, DEFAULT_BEHAVIOUR).model

    def _sample_gradient(self, name: str) -> Tensor | None:
        gradient = self.weights.gradient(name)
        if gradient is None:
            return None
        whole = gradient.to_dense().reshape(full_shape(self.weights.parameters[name]))
        return sample(whole, _FEWER_ENTRIES) if self.is_measured(name) else sample(whole)

    def read_gradients(self) -> None:
        self.gradients = {}
        for name, parameter in self.weights.parameters.items():
            if parameter.requires_grad and (gradient := self._sample_gradient(name)) is not None:
                self.gradients[name] = gradient

    def clipping_to(self, limit: float) -> float:
        """Return the factor that clipping puts on this rank's gradients: min(1, limit / norm)."""
        squares = 0.0
        for name, gradient in self.gradients.items():
            entries = math.prod(full_shape(self.weights.parameters[name]))
            squares += float(gradient.square().mean()) * entries
        return min(1.0, limit / math.sqrt(squares)) if 0 < squares < math.inf else 1.0

    def is_measured(self, name: str) -> bool:
        return name in self.updates and self.updates[name].lr > 0

    def before(self, names: Container[str], clipping: float = 1.0) -> None:
        """Keep these weights. `clipping` is the factor on the gradients since they were read."""
        self._held, self.clipping = {}, clipping
        for name in self.gradients:
            if name in names and not self.is_measured(name):
                weight = self.weights.weight(name)
                whole = self._model(name).spectral
                self._held[name] = weight.to("cpu", copy=True) if whole else sample(weight)

    def _eps(self, name: str, count: int) -> float:
        """Return eps as it weighs in a step: after zero gradients, Adam divides by less."""
        eps = self.groups.get(name, _NO_GROUP).eps
        return eps if name in self.updates else eps * math.sqrt(count)

    def _statistics(
        self, name: str, before: Tensor, after: Tensor, count: int, stated_decay: float
    ) -> Tensor:
        """Return the numbers that `_update` takes."""
        model, behaviour = self._model(name), self.behaviours.get(name, DEFAULT_BEHAVIOUR)
        before = before.to(after.device)
        weight = sample(before) if model.spectral else before
        fall = weight - sample(after)
        gradient = self.gradients[name].to(fall)
        top = gradient.abs().max().clamp_min(1e-30)
        unit = gradient / top
        # Under SGD, a factor that enlarges every gradient is part of the learning rate.
        clipping = min(self.clipping, 1.0) if model.power == 2 else self.clipping
        clipped_top = top * clipping
        direction = model.direction(unit, self._eps(name, count) / clipped_top)

        precision = torch.finfo(after.dtype).eps
        decay = _Decay(fall.new_zeros(()), fall.new_zeros(()))
        if not behaviour.coupled_decay:
            some = (sample(entries, _FEWER_ENTRIES) for entries in (fall, direction, weight))
            decay = _fit_decay(*some, stated=stated_decay, eps=precision)
        fall.addcmul_(decay.fraction, weight, value=-1)
        spectral_norm, at_full_rank = fall.new_zeros(()), fall.new_ones(())
        if model.spectral:
            whole = (before - after).float() - decay.fraction.float() * before.float()
            spectral_norm, at_full_rank = _orthogonal_size(whole, behaviour)

        step = Step(unit, clipped_top, fall, direction, spectral_norm.to(fall))
        lr, descent, damping = model.estimate(step)
        share = descent * top * (after.numel() / unit.numel()) / clipping ** (model.power - 1)
        share = share * at_full_rank.to(share) / self._inherited**model.power
        sizes = unit.abs()
        # Under SGD, what rounding leaves of the decay may be far more than the gradient's step.
        moved = descent.abs() if model.power == 2 else sizes.dot(fall.abs())
        rounding = precision * sizes.dot(weight.abs()) / moved
        rms = top * (sizes.dot(sizes) / sizes.numel()).sqrt()
        quantiles = _weighted_quantiles(sizes) * clipped_top
        numbers = [share, lr, damping, rms, rounding, decay.fraction * decay.is_clear]
        return torch.cat([torch.stack(numbers), quantiles]).float()

    def _update(self, name: str, step: int, numbers: list[float], precision: float) -> Update:
        share, lr, damping, gradient, rounding, decay, *quantiles = numbers
        eps = self._eps(name, step)
        has_eps = eps > 0 and self._model(name) is DEFAULT_BEHAVIOUR.model
        return Update(
            step=step,
            share=share,
            lr=lr,
            damping=damping,
            gradient=gradient,
            resolved=rounding < 1,
            rounding=rounding,
            has_momentum=self.has_idled or name in self.updates,
            precision=precision,
            decay=decay or None,
            over_eps=tuple(size / eps for size in quantiles) if has_eps and all(quantiles) else (),
        )

    def _follow_gradients(self) -> None:
        """Note how far the gradients of the tensors that were measured have grown since."""
        names = [name for name in self.gradients if self.is_measured(name)]
        norms = _as_lists([self.gradients[name].norm().float() for name in names])
        for name, norm in zip(names, norms, strict=True):
            first = self.updates[name]
            growth = norm / math.sqrt(len(self.gradients[name])) / first.gradient
            if first.growth < growth < math.inf:
                self.updates[name] = replace(first, growth=growth)

    def after(self, step: int, decays: Mapping[str, float]) -> None:
        """Measure how the weights that `before` kept have moved. `decays` are the groups' own."""
        self._follow_gradients()
        held, self._held = self._held, {}
        rows, precisions = [], []
        for name, before in held.items():
            after = self.weights.weight(name)
            rows.append(self._statistics(name, before, after, step, decays.get(name, 0.0)))
            precisions.append(torch.finfo(after.dtype).eps)
        for name, numbers, precision in zip(held, _as_lists(rows), precisions, strict=True):
            update = self._update(name, step, numbers, precision)
            if update.gradient > THRESHOLDS.min_gradient:
                self.updates[name] = update
        self._inherit_clipping()

    def _inherit_clipping(self) -> None:
        """Note what this step's clipping does to later gradients under SGD.

        Behind a zero readout, a gradient is proportional to the readout's clipped step.
        """
        if all(behaviour.model.power == 2 for behaviour in self.behaviours.values()):
            self._inherited = max(1e-9, self._inherited**2 * min(self.clipping, 1.0))
