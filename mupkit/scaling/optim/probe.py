"""Find out how an optimizer class steps, by giving it made-up gradients.

The gradient is a spike, an outer product of signs, with noise that gives it full rank. A layer's
output changes with the part of the step that lies along the spike, so that part is the step's size.
"""

import inspect
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from mupkit.scaling.optim.construct import Group, OptimizerClass, construct
from mupkit.scaling.plan.rules import Shape, matrix_shape
from mupkit.trace import dry_run
from mupkit.trace.state import forked_rng

Kind = Literal["sign-like", "proportional", "relative", "orthogonalized", "rotated", "normalized"]
EPS_KEYS = ("eps", "epsilon")

_SIDE = 32
_STEPS = 4  # Dion's power iteration needs a few, and SOAP skips its first
_LATE = 64  # by when a preconditioner that starts as the identity shows
_WAIT = re.compile(r"start.*(step|iter)|precond.*(start|step|freq|interval)")
_LEAST_LR = 1e-2  # a smaller step would be lost in rounding
_MAX_GROWTH = 20.0  # momentum or a warm-up gives 8 over as many steps
# By the powers of the gradient and of the weight that a step goes as.
_ENTRYWISE: dict[tuple[float, float], Kind] = {
    (0, 0): "sign-like",
    (1, 0): "proportional",
    (0, 1): "relative",
}


class NoRuleError(Exception):
    """The optimizer steps, in a way that no rule covers."""


class Stimulus(NamedTuple):
    """The inputs of a few steps. Sizes are root mean squares."""

    shape: Shape
    weight: float = 1 / _SIDE
    gradient: float = 1e-3  # as small as real ones are, so that nothing is clipped
    noise: float = 0.5
    lr_factor: float = 1.0
    decay: float = 0.0
    eps: float = 1e-10
    steps: int = _STEPS


class Response(NamedTuple):
    """What the last step did, for a learning rate of 1."""

    size: float
    """Its mean along the spike."""
    rms: float
    shrinkage: float
    """Its part along the weight, as a fraction of that."""
    growth: float
    """How the size has grown in the first steps, since the first that moved."""


class Decay(NamedTuple):
    """How an optimizer applies weight decay."""

    coupled: bool = False
    """It is added to the gradient."""
    follows_lr: bool = True
    follows_step: bool = False
    """It is inside a relative step, as in LAMB."""


def exponent(ratio: float, span: float) -> float:
    """Return the power of `span` that `ratio` is, to the nearest half."""
    if not 0 < ratio < math.inf:
        raise NoRuleError("its step does not follow the gradient")
    return round(2 * math.log(ratio, span)) / 2


def _noise_beside(spike: Tensor, stacked: bool) -> Tensor:
    """Return noise of RMS 1 with no part in the spike's singular vectors, which so stay exact."""
    matrices = spike.view(matrix_shape(spike.shape, stacked))
    _, rows, columns = matrices.shape
    if min(rows, columns) == 1:
        return torch.zeros_like(spike)
    left, right = matrices[:, :, :1], matrices[:, :1]
    noise = torch.randn_like(matrices)
    noise -= left * (left * noise).mean(1, keepdim=True)
    noise -= right * (right * noise).mean(2, keepdim=True)
    return (noise / noise.square().mean((1, 2), keepdim=True).sqrt()).view_as(spike)


@dataclass(frozen=True)
class Probe:
    """One class, with one group's settings, on tensors of one layout."""

    optimizer: OptimizerClass
    options: Group
    settings: Group
    layout: Shape
    """A small shape whose matrix sides are 0."""
    stacked: bool
    device: torch.device
    _responses: dict[Stimulus, Response] = field(default_factory=dict)

    def shape(self, side: int = _SIDE) -> Shape:
        return tuple(size or side for size in self.layout)

    def build(self, parameter: nn.Parameter) -> Any:
        return construct(self.optimizer, [self.settings | {"params": [parameter]}], self.options)

    @cached_property
    def defaults(self) -> Group:
        """A group's settings, with what the class fills in."""
        with forked_rng(0):
            made = self.build(nn.Parameter(torch.zeros(self.shape(), device=self.device)))
        return {key: value for key, value in made.param_groups[0].items() if key != "params"}

    def _run(self, stimulus: Stimulus) -> Response:
        spike = torch.ones((), device="cpu")
        for size in stimulus.shape:
            spike = spike[..., None] * torch.randn(size, device="cpu").sign()
        start = torch.randn(stimulus.shape, device="cpu")
        start /= start.square().mean().sqrt()
        parameter = nn.Parameter((start * stimulus.weight).to(self.device))
        optimizer = self.build(parameter)
        group = next(group for group in optimizer.param_groups if group["params"])
        if group.get("lr") is None:
            raise NoRuleError("it finds its own learning rate")
        lr = max(float(group["lr"]), _LEAST_LR) * stimulus.lr_factor
        group |= {key: stimulus.eps for key in EPS_KEYS if isinstance(group.get(key), float)}
        if "weight_decay" in group:
            group["weight_decay"] = stimulus.decay
        dry_run.prepare(optimizer, lr)
        sizes = []
        for _ in range(stimulus.steps):
            gradient = spike + stimulus.noise * _noise_beside(spike, self.stacked)
            before = parameter.detach().clone()
            dry_run.take_step(
                optimizer, {parameter: (gradient * stimulus.gradient).to(self.device)}
            )
            fall = (before - parameter.detach()).cpu() / lr
            sizes.append(float((fall * spike).mean()))
        shrinkage = float((fall * start).mean()) / (stimulus.weight or 1.0)
        first_move = next(filter(None, sizes), 1.0)
        growth = sizes[: dry_run.SETTLED_STEPS][-1] / first_move
        return Response(sizes[-1], float(fall.square().mean().sqrt()), shrinkage, growth)

    def respond(self, stimulus: Stimulus) -> Response:
        """Return what a new optimizer does to a made-up tensor. Each stimulus runs once."""
        if stimulus not in self._responses:
            with dry_run.isolated([self.device], seed=0):
                self._responses[stimulus] = self._run(stimulus)
        return self._responses[stimulus]

    def power_of(self, usual: Stimulus, span: float, **change: Any) -> float:
        """Return the power of `span` by which the step grows, when one input changes by `span`."""
        return exponent(
            self.respond(usual._replace(**change)).size / self.respond(usual).size, span
        )

    def _hastened(self) -> "Probe":
        """Return the probe, with any wait for a preconditioner cut short enough to see its end."""
        keywords = {k: p.default for k, p in inspect.signature(self.optimizer).parameters.items()}
        given = keywords | self.defaults | self.options | self.settings
        waits = [k for k, v in given.items() if _WAIT.search(k) and type(v) is int and v >= _LATE]
        options = self.options | {k: _LATE // 2 for k in waits if k in keywords | self.options}
        settings = self.settings | dict.fromkeys(waits, _LATE // 2)
        return replace(self, options=options, settings=settings, _responses={}) if waits else self

    @cached_property
    def kind(self) -> Kind:
        """The kind of step. Raises `NoRuleError` if it is of none, or whatever the class raises."""
        usual = Stimulus(self.shape(), steps=dry_run.SETTLED_STEPS)
        response = self.respond(usual)
        if not 0 < response.size < math.inf:
            raise NoRuleError("its step does not follow the gradient")
        late = usual._replace(steps=_LATE, gradient=1.0)
        if self.respond(late).growth > _MAX_GROWTH or self.power_of(usual, 4, lr_factor=1 / 4):
            raise NoRuleError("it finds its own learning rate")
        if self.power_of(usual, 100, eps=usual.eps / 100):
            raise NoRuleError("eps sets the size of its step")
        by_gradient = self.power_of(usual, 16, gradient=usual.gradient * 16)
        if self._hastened().power_of(late, usual.gradient, gradient=usual.gradient) != by_gradient:
            raise NoRuleError("its kind of step changes with the gradient's size, or over time")
        by_weight = self.power_of(usual, 4, weight=usual.weight * 4)
        by_shape = self.power_of(usual, 4, shape=self.shape(4 * _SIDE))
        is_entrywise = response.size > response.rms / 2
        if is_entrywise and not by_shape and (by_gradient, by_weight) in _ENTRYWISE:
            return _ENTRYWISE[by_gradient, by_weight]
        if by_gradient or by_weight:
            raise NoRuleError(
                f"its step goes as gradient^{by_gradient:g} * weight^{by_weight:g} * "
                f"width^{by_shape:g}"
            )
        if is_entrywise:
            return "normalized"
        # An orthogonal step is sqrt(side) times its part along the spike. SOAP's is side times.
        early = self.respond(usual._replace(steps=3))
        return "rotated" if early.rms > early.size * _SIDE**0.75 else "orthogonalized"

    @cached_property
    def is_grafted(self) -> bool:
        """Whether an orthogonalized step has Adam's RMS, whatever the gradient's rank."""
        usual = Stimulus(self.shape())
        rms, wider = (self.respond(t).rms for t in (usual, Stimulus(self.shape(4 * _SIDE))))
        return (
            not exponent(wider / rms, 4) and self.respond(usual._replace(noise=0.0)).rms > rms / 2
        )

    def decay_rate(self, stimulus: Stimulus) -> float:
        """Return the fraction of the weight that a step takes away, over lr times decay."""
        with_decay, without = (self.respond(stimulus._replace(decay=d)) for d in (0.25, 0.0))
        return (with_decay.shrinkage - without.shrinkage) / 0.25

    @cached_property
    def decay(self) -> Decay:
        if self.kind == "proportional":
            return Decay(coupled=True)
        usual = Stimulus(self.shape(2 * _SIDE), weight=1 / (2 * _SIDE), gradient=0.05)
        if not (rate := self.decay_rate(usual)) > 0:
            return Decay()

        def changes(**change: Any) -> bool:
            return not 1 / 2 < self.decay_rate(usual._replace(**change)) / rate < 2

        if changes(gradient=usual.gradient * 16):
            return Decay(coupled=True)
        follows_step = self.kind == "relative" and changes(weight=usual.weight * 4)
        return Decay(follows_lr=not changes(lr_factor=1 / 4), follows_step=follows_step)
