"""Find out what an optimizer does to each tensor, by giving it made-up gradients."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor
from torch.optim import Optimizer

from mupkit.check.observe.groups import Member, SteppedSettings
from mupkit.check.records import Behaviour
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import (
    DEFAULT_UPDATE_MODEL,
    NORMALIZED,
    ROTATED,
    UPDATE_MODELS,
    as_matrices,
)
from mupkit.errors import MupkitError
from mupkit.trace import dry_run
from mupkit.trace.half import fp32_matmul_on_cpu
from mupkit.trace.state import forked_rng

Tensors = dict[str, Tensor]

_LR = 0.01  # a warm-up may start from zero, and a tiny step would be lost in rounding
_GRADIENT_SIZE = 16.0
_LEAST_SIDE = 8  # of a matrix whose step can tell SOAP from Muon
# A repeated gradient is diagonal in SOAP's basis, and the rest of its step would be rounding error.
_JITTER = 0.003
_FAINT = 1e-6  # of the usual gradients: under any limit of clipping, and above any eps
_ROUND_WEIGHT = 1.5  # bf16 has it exactly, and loses any step from it that is under 2^-8
_SMALL_STEP = 2.0**-11
_SMALL_STEPS = 32


class _Experiments:
    """Each method tells one trait, from the first steps of new optimizers."""

    def __init__(self, parameters: Tensors, make: Callable[[], Optimizer]) -> None:
        self.parameters, self.make = parameters, make
        with forked_rng(0):
            self.gradients = {name: torch.randn_like(p) for name, p in parameters.items()}

    def update(
        self,
        gradients: Tensors | None = None,
        *,
        size: float = _GRADIENT_SIZE,
        weight: float = 0.0,
        count: int = 1,
        noise: float = 0.0,
        settings: SteppedSettings | None = None,
    ) -> Tensors:
        """Return the last of a new optimizer's first `count` updates.

        Each starts from weights that all equal `weight`, and takes `size` times the sum of the
        gradients and its own `noise`. The gradients are by default the same random ones. `settings`
        reads the groups inside each step.
        """
        gradients = gradients or self.gradients
        devices = (parameter.device for parameter in self.parameters.values())
        with dry_run.isolated(devices, seed=1), torch.no_grad():
            optimizer = self.make()
            dry_run.prepare(optimizer, _LR)
            for _ in range(count):
                given = {}
                for name, parameter in self.parameters.items():
                    parameter.fill_(weight)
                    given[parameter] = gradients[name] * size
                    if noise:
                        given[parameter] += torch.randn_like(parameter) * noise * size
                reading = settings.attached(optimizer) if settings else nullcontext()
                with reading, fp32_matmul_on_cpu(optimizer, "fp32"):
                    dry_run.take_step(optimizer, given)
            return {name: (p - weight).float() for name, p in self.parameters.items()}

    @cached_property
    def first(self) -> Tensors:
        """The first update on the usual gradients, against which several traits are told."""
        return self.update()

    def kinds(self, count: int) -> dict[str, str]:
        """Return, by tensor, the update model that its `count`th step matches."""
        noise = _JITTER if count > 1 else 0.0
        small = self.update(count=count, noise=noise)
        large = self.update(count=count, noise=noise, size=16 * _GRADIENT_SIZE)
        return {
            name: next(
                k for k, m in UPDATE_MODELS.items() if m.matches(g, small[name], large[name])
            )
            for name, g in self.gradients.items()
        }

    def with_coupled_decay(self) -> set[str]:
        """Return the tensors whose decay is normalized, and so does not grow with the weight."""
        light, heavy = (self.update(size=0.0, weight=weight) for weight in (1.0, 4.0))
        growth = THRESHOLDS.coupled_decay_growth
        return {name for name in light if 0 < heavy[name].norm() < growth * light[name].norm()}

    def shapes_decay(self, orthogonalized: list[str]) -> bool:
        """Whether decay takes another fraction of these than their group's lr times decay."""
        if not orthogonalized:
            return False
        settings = SteppedSettings()
        steps = self.update(size=0.0, weight=1.0, settings=settings)
        members = (Member(name, self.parameters[name], {}, 0) for name in orthogonalized)
        rounding = 2 * torch.finfo(torch.float32).eps
        for name, group in settings.of(members).items():
            taken, stated = -float(steps[name].mean()), group.lr * group.weight_decay
            if taken > 0 and abs(taken - stated) > THRESHOLDS.same_decay * stated + rounding:
                return True
        return False

    def _distances(self, lr: float, dtype: torch.dtype) -> dict[str, float]:
        """Return how far many steps take weights of this type, if each ends in a cast to bf16."""
        devices = (parameter.device for parameter in self.parameters.values())
        originals = {parameter: parameter.data for parameter in self.parameters.values()}
        given = {
            self.parameters[n]: g.to(dtype) * _GRADIENT_SIZE for n, g in self.gradients.items()
        }
        try:
            with dry_run.isolated(devices, seed=1), torch.no_grad():
                for parameter in originals:
                    parameter.grad = None
                    parameter.data = torch.full_like(parameter, _ROUND_WEIGHT, dtype=dtype)
                optimizer = self.make()
                dry_run.prepare(optimizer, lr)
                for _ in range(_SMALL_STEPS):
                    with fp32_matmul_on_cpu(optimizer, "fp32"):
                        dry_run.take_step(optimizer, {p: g.clone() for p, g in given.items()})
                    for parameter in originals:
                        parameter.copy_(parameter.bfloat16())
                return {n: float((p - _ROUND_WEIGHT).norm()) for n, p in self.parameters.items()}
        finally:
            for parameter, original in originals.items():
                parameter.grad, parameter.data = None, original

    def keeping_small_steps(self) -> set[str]:
        """Return those that go further in bf16 than rounding each step to the nearest lets them."""
        steps = self.update(weight=_ROUND_WEIGHT, count=2).values()
        largest = max(float(step.abs().max()) for step in steps)
        if not largest > 0:
            return set()
        lr = _LR * _SMALL_STEP / largest
        nearest, own = (self._distances(lr, dtype) for dtype in (torch.float32, torch.bfloat16))
        return {name for name in own if own[name] > THRESHOLDS.kept_steps * nearest[name]}

    def normalized(self, parallel: list[str]) -> set[str]:
        """Return those that step as far when their gradient is faint and the others' are not.

        A step that is clipped, or divided by the norm of all gradients, then shrinks.
        """
        found = set()
        for half in filter(None, (parallel[::2], parallel[1::2])):
            faint = {name: self.gradients[name] * _FAINT for name in half}
            steps = self.update(self.gradients | faint)
            found |= {name for name in half if steps[name].norm() > self.first[name].norm() / 2}
        return found

    def rotates(self, mixed: list[str]) -> bool:
        """Whether a step that mixes entries is SOAP's, and not an orthogonalized one.

        The gradient's own direction is one part in min(rows, columns) of an orthogonalized step,
        and one in rows * columns of SOAP's.
        """
        ones = {name: torch.ones_like(parameter) for name, parameter in self.parameters.items()}
        steps = self.update(ones, count=3, noise=0.5)
        for name in mixed:
            step = steps[name]
            shorter = max(min(as_matrices(step, stacked).shape[1:]) for stacked in (False, True))
            parts = step.square().mean() / step.mean().square()
            if shorter >= _LEAST_SIDE and parts > (shorter * step.numel()) ** 0.5:
                return True
        return False

    def stacks(self, orthogonalized: list[str]) -> set[str]:
        """Return those whose later slices step as before when the first one's gradient changes."""
        gradients = self.gradients
        candidates = [name for name in orthogonalized if gradients[name].ndim > 2]
        if not candidates:
            return set()
        changed = {n: torch.cat([gradients[n][-1:], gradients[n][1:]]) for n in candidates}
        usual, other = self.first, self.update(gradients | changed)
        return {n for n in candidates if torch.allclose(usual[n][1:], other[n][1:], rtol=1e-3)}

    def with_fixed_norm(self, orthogonalized: list[str], stacks: set[str]) -> set[str]:
        """Return those that step as far on a gradient of rank 1 as on any other."""
        if not orthogonalized:
            return set()
        one_entry = {name: g.new_zeros(g.shape) for name, g in self.gradients.items()}
        for gradient in one_entry.values():
            gradient.view(-1)[:1] = 1.0
        low, full = self.update(one_entry), self.first
        fixed = set()
        for name in orthogonalized:
            of_low, of_full = (as_matrices(step[name], name in stacks)[0] for step in (low, full))
            # Otherwise the ratio would be rank^-1/2. This is midway.
            if of_low.norm() > of_full.norm() * min(of_full.shape) ** -0.25:
                fixed.add(name)
        return fixed

    def iterating(self, orthogonalized: list[str]) -> set[str]:
        """Return those whose step turns while the gradient stays the same."""
        if not orthogonalized:
            return set()
        first, later = self.first, self.update(count=3)
        return {
            name
            for name in orthogonalized
            if torch.cosine_similarity(first[name].flatten(), later[name].flatten(), 0)
            < THRESHOLDS.steady_cosine
        }


def _is_uneven(step: Tensor) -> bool:
    return bool(step.abs().mean() < THRESHOLDS.even_step * step.square().mean().sqrt())


def _proportional(kinds: dict[str, str]) -> list[str]:
    return [name for name, kind in kinds.items() if UPDATE_MODELS[kind].power == 2]


def probe_optimizer(
    parameters: Mapping[str, Tensor], make: Callable[[], Optimizer], *, in_bf16: bool = False
) -> dict[str, Behaviour]:
    """Return what an optimizer does to each parameter, and overwrite them all in finding out.

    `make` returns a new optimizer of the parameters. `in_bf16` says that the real ones are so.
    """
    experiments = _Experiments({n: p for n, p in parameters.items() if p.requires_grad}, make)
    first = experiments.first
    moves = any(step.any() for step in first.values())
    kinds = experiments.kinds(1 if moves else 2)  # SOAP's first step only gathers statistics
    if _proportional(kinds) and not _proportional(experiments.kinds(dry_run.SETTLED_STEPS)):
        raise MupkitError(
            "The optimizer starts as SGD and then turns into Adam, as RAdam does, so its first "
            "steps tell nothing about its scaling. Check the same groups under AdamW."
        )
    kinds |= dict.fromkeys(experiments.normalized(_proportional(kinds)), NORMALIZED)
    coupled = experiments.with_coupled_decay()
    orthogonalized = [name for name, kind in kinds.items() if UPDATE_MODELS[kind].spectral]
    if orthogonalized and experiments.rotates(orthogonalized):
        kinds |= dict.fromkeys(orthogonalized, ROTATED)
        orthogonalized = []
    stacks = experiments.stacks(orthogonalized)
    fixed_norm = experiments.with_fixed_norm(orthogonalized, stacks)
    iterating = experiments.iterating(orthogonalized)
    shaped_decay = experiments.shapes_decay(orthogonalized)
    keeping = experiments.keeping_small_steps() if in_bf16 else set()
    return {
        name: Behaviour(
            update_model=kind,
            coupled_decay=name in coupled,
            fixed_norm=name in fixed_norm,
            stacked=name in stacks,
            iterates=name in iterating,
            uneven=kind == DEFAULT_UPDATE_MODEL and _is_uneven(first[name]),
            shaped_decay=shaped_decay and name in orthogonalized,
            keeps_small_steps=name in keeping,
        )
        for name, kind in kinds.items()
    }
