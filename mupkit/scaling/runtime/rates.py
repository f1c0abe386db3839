"""Judge one update: do the tensors' learning rates stand to each other as their plan says?

A schedule multiplies them all, and a trainer may give any layer a rate of its own. So a tensor is
at fault only if it steps exactly as it would with its factor lost, or applied twice.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple

from torch import Tensor

from mupkit.scaling.runtime.group_step import stepped_settings, unfrozen_groups
from mupkit.scaling.runtime.ratios import TELLING, near, times_applied
from mupkit.scaling.runtime.samples import gradient_step, sign_step

_MEASURED = 1.15


class LrFactors(NamedTuple):
    """The plan's factors on one tensor's learning rate."""

    adam: float
    sgd: float


class Stepper(NamedTuple):
    """What updated a tensor."""

    class_name: str
    group: dict[str, Any]
    is_scaled: bool
    """Whether the scaled step applies the group's factors."""
    lr: float
    """The group's, as the update had it."""

    @property
    def is_proportional(self) -> bool:
        return self.class_name.endswith("SGD") or "proportional" in self.group.get("mup", ())

    @property
    def own_scale(self) -> float:
        """The part of `lr` that the group says is the user's choice."""
        if self.is_scaled:
            return self.lr * self.group["width_mult"] or 1.0
        keys = ("base_model_lr", "lr_scale", "lr_mult")
        return math.prod(_number(self.group.get(key)) or 1.0 for key in keys)


class Rate(NamedTuple):
    lr: float
    own_scale: float
    factors: LrFactors
    """The same twice, if the kind of step is known."""
    kind: str
    is_measured: bool
    stepper: Stepper | None

    @property
    def is_surprising(self) -> bool:
        """Whether the tensor moved otherwise than its group says."""
        return self.stepper is not None and self.lr != self.stepper.lr


def _number(value: Any) -> float:
    return float(value) if isinstance(value, (int, float, Tensor)) else 0.0


def steppers_of(optimizer: Any) -> list[Stepper]:
    """Return one for each group, and then those of the tensors that were unfrozen."""
    step = getattr(optimizer, "mup_step", None)
    name = type(optimizer).__name__
    groups = [dict(group) for group in optimizer.param_groups]
    if step is None:
        return [Stepper(name, group, False, _number(group.get("lr"))) for group in groups]
    is_divided = step.is_divided(optimizer)
    groups += [own for group in groups for own in unfrozen_groups(group, is_divided=is_divided)]
    stepped = ({**group, **stepped_settings(group, is_divided=is_divided)} for group in groups)
    return [Stepper(name, group, "width_mult" in group, _number(group["lr"])) for group in stepped]


def _stated(stepper: Stepper, planned: LrFactors) -> tuple[str, LrFactors] | None:
    """Return the kind of step and the factors that the group or the class shows, if either does."""
    group, name = stepper.group, stepper.class_name
    is_special = stepper.is_scaled or group.get("use_muon") or group.get("step_rule")
    if not is_special and name.endswith(("Adam", "AdamW")):
        return "sign-like", LrFactors(planned.adam, planned.adam)
    if not is_special and name.endswith("SGD"):
        return "proportional", LrFactors(planned.sgd, planned.sgd)
    if "width_mult" in group:
        return "its own", LrFactors(1 / group["width_mult"], 1 / group["width_mult"])
    return None


def read_rate(
    before: Tensor, after: Tensor, gradient: Tensor | None, stepper: Stepper | None, plan: LrFactors
) -> Rate | None:
    """Return a tensor's learning rate: from how it moved, or else from its group.

    Only a fresh optimizer's first step shows it. Later ones carry the earlier gradients.
    """
    lr, own_scale = (stepper.lr, stepper.own_scale) if stepper else (0.0, 1.0)
    stated = _stated(stepper, plan) if stepper else None
    by_sign = sign_step(before, after)
    by_gradient = gradient_step(before, after, gradient)
    if by_sign and not by_gradient and not (stepper and stepper.group.get("step_rule")):
        measured = lr if near(by_sign, lr, _MEASURED) else by_sign
        return Rate(
            measured, own_scale, LrFactors(plan.adam, plan.adam), "sign-like", True, stepper
        )
    if stated and lr > 0:
        return Rate(lr, own_scale, stated[1], stated[0], False, stepper)
    if by_gradient and not by_sign:
        # It may yet turn into Adam, as RAdam does, so either factor may be the right one.
        measured = lr if near(by_gradient, lr, _MEASURED) else by_gradient
        return Rate(measured, own_scale, plan, "proportional", True, stepper)
    return None


def _times_applied(rate: Rate, peer: Rate, ratio: float) -> list[int | None]:
    """Return how often two rates hold this ratio, as they are and without the user's own scales."""
    found = rate.lr / peer.lr
    return [times_applied(found / own, ratio) for own in (1, rate.own_scale / peer.own_scale)]


def _excess(rate: Rate, peers: set[Rate], family: int) -> float | None:
    """Return a rate over the planned one: 1 if it is right, and None if no peer tells."""
    ratios = {peer: rate.factors[family] / peer.factors[family] for peer in peers}
    ratios = {peer: ratio for peer, ratio in ratios.items() if not near(ratio, 1, TELLING)}
    applied = {peer: _times_applied(rate, peer, ratio) for peer, ratio in ratios.items()}
    if any(1 in times for times in applied.values()):
        return 1.0
    if near(rate.factors[family], 1, TELLING):
        return 1.0  # it has no factor to lose
    # The peer that muP scales least comes first, since it is the likeliest to be right.
    for peer in sorted(ratios, key=lambda peer: abs(math.log(peer.factors[family]))):
        for times in (0, 2):
            if peer.kind == rate.kind and times in applied[peer]:
                return float(ratios[peer] ** (times - 1))
    return None


def judge(rates: Mapping[str, Rate]) -> dict[str, float]:
    """Return each tensor's rate over its planned one, where that can be told."""
    trusted = {
        name: 1.0
        for name, rate in rates.items()
        if rate.stepper and rate.stepper.is_scaled and not rate.is_surprising
    }
    if any(rate.is_surprising for rate in rates.values()):
        # This optimizer scales its steps itself, so what its groups say is no evidence.
        rates = {name: rate for name, rate in rates.items() if rate.is_measured}
    bare = {name: rate._replace(stepper=None) for name, rate in rates.items()}
    distinct = set(bare.values())
    excesses = {}
    for rate in distinct:
        under_adam, under_sgd = (_excess(rate, distinct, family) for family in (0, 1))
        if 1.0 in (under_adam, under_sgd):
            excesses[rate] = 1.0
        elif under_adam and under_sgd:
            excesses[rate] = under_sgd
    return {**{name: excesses[rate] for name, rate in bare.items() if rate in excesses}, **trusted}


def cause(stepper: Stepper | None) -> str:
    """Return the likely cause of a wrong rate, and its fix."""
    group = stepper.group if stepper else {}
    if stepper and stepper.is_scaled:
        return f"{stepper.class_name} does not step by its groups' lr. Use a class that does."
    if "base_model_lr" in group:
        return (
            "Its group is from param_groups, but a scheduler has written over its lr. Multiply "
            "each group's own lr, or use mupkit.make_optimizer, which takes any scheduler."
        )
    if "width_mult" in group:
        return (
            "Its group is from make_optimizer, but a framework has built the optimizer again, "
            "without the scaled step. Give such a framework mupkit.param_groups."
        )
    return (
        "Its group is not mupkit's: the optimizer is an ordinary one, or a framework has built its "
        "own. Use mupkit.make_optimizer; under DeepSpeed, mupkit.deepspeed_initialize; or for "
        "Hugging Face's Trainer, MupTrainer."
    )
