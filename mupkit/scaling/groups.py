"""Split parameters into optimizer groups by the plan's factors."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mupkit import names
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling import upkeep
from mupkit.scaling.choice import Choice, OptimizerKind, choose
from mupkit.scaling.construct import Group, name_of
from mupkit.scaling.fresh_init import examine_for_optimizer
from mupkit.scaling.live import Live, read_live
from mupkit.scaling.optimizer_probe import EPS_KEYS
from mupkit.scaling.plan import TensorPlan
from mupkit.scaling.rules import TensorRule

# A group's key for the value that its tensors decay to, if that is not zero.
DECAY_CENTER, L2_CENTER = "decay_center", "l2_center"
# One for the base model's lr. Frameworks read `base_lr` as the group's own peak.
TUNED_LR = "base_model_lr"


class Listed(NamedTuple):
    """One of the user's groups."""

    parameters: list[Tensor]
    settings: Group


def listed(group: Group) -> Listed:
    members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
    parameters = [member[1] if isinstance(member, tuple) else member for member in members]
    return Listed(parameters, {key: value for key, value in group.items() if key != "params"})


def _rounded(factor: float) -> float:
    """So that factors that differ in the last bit share a group."""
    return float(f"{factor:.14g}")


@dataclass(frozen=True)
class Grouper:
    """How an optimizer's base settings become each tensor's."""

    choice: Choice
    no_decay: Sequence[str]
    decay_exponent: float
    scale_eps: bool

    def _decay_mult(self, tensor: TensorPlan, rule: TensorRule) -> float:
        by_rule = _rounded(_rounded(1 / rule.lr) * tensor.absorbed**rule.absorbed_power)
        # A weight that is c times larger has 1/c of the gradient, and c times the step.
        absorbed = tensor.absorbed ** (2 if rule.coupled_decay else rule.absorbed_power)
        return _rounded(by_rule**self.decay_exponent / absorbed * rule.decay)

    def _scaled(self, tensor: TensorPlan, rule: TensorRule, base: Group) -> Group:
        """The settings that tell groups apart. `lr` stays, to be divided by `width_mult`."""
        scaled = rule.keys | {"width_mult": _rounded(1 / rule.lr)}
        if "weight_decay" in base:
            scaled["weight_decay"] = base["weight_decay"] * self._decay_mult(tensor, rule)
            if scaled["weight_decay"] and tensor.decay_center:
                scaled[L2_CENTER if rule.coupled_decay else DECAY_CENTER] = tensor.decay_center
        for key in EPS_KEYS:
            if rule.eps and isinstance(base.get(key), float):
                scaled[key] = base[key] * (rule.eps if self.scale_eps else 1) / tensor.absorbed
        if self.choice.kind is torch.optim.Adafactor and rule.eps and self.scale_eps:
            # It holds squared gradients to this, which by default is float32's own eps.
            first, second = base["eps"]
            first = torch.finfo(torch.float32).eps if first is None else first
            scaled["eps"] = first * (rule.eps / tensor.absorbed) ** 2, second
        return scaled

    def _for_schedulers(self, tensor: TensorPlan, rule: TensorRule, base: Group) -> Group:
        """Megatron's scheduler writes the usual decay times each group's `wd_mult`."""
        if "weight_decay" not in base:
            return {}
        usual, mult = self.choice.options.get("weight_decay"), self._decay_mult(tensor, rule)
        own = base.get("wd_mult", base["weight_decay"] / usual if usual else 1.0)
        return {"wd_mult": own * mult, "decay_mult": mult}

    def split(self, live: Live, given: Sequence[Listed], *, quietly: bool = False) -> list[Group]:
        """Groups with scaled decay and eps, whose `lr` is still the base model's."""
        name_by_id = {id(parameter): name for name, parameter in live.parameters.items()}
        undecayed = {*names.select(self.no_decay, live.parameters, "no_decay")}
        caveats: dict[str, list[str]] = defaultdict(list)
        result: dict[Any, Group] = {}

        def warn(message: str, name: str) -> None:
            caveats[message].append(name)

        for index, (parameters, settings) in enumerate(given):
            for parameter in parameters:
                name = name_by_id[id(parameter)]
                base, rule = self.choice.for_tensor(live.plan, name, settings, warn)
                if name in undecayed:
                    base |= {"weight_decay": 0.0, "wd_mult": 0.0}
                if rule.coupled_decay and rule.absorbed_power < 2 and base.get("weight_decay"):
                    message = "'s L2 weight decay does not transfer across width. Use AdamW."
                    warn(name_of(self.choice.kind) + message, name)
                tensor = live.plan.tensors[name]
                scaled = self._scaled(tensor, rule, base)
                group = {"params": [], **base, **scaled, **self._for_schedulers(tensor, rule, base)}
                result.setdefault((index, *scaled.items()), group)["params"].append(parameter)
        for message, tensors in caveats.items():
            if not quietly:
                text = message.replace("{}", names.summarize(tensors))
                warnings.warn(text, MupkitWarning, stacklevel=4)
        return list(result.values())


class Grouped(NamedTuple):
    grouper: Grouper
    groups: list[Group]
    """Of the trainable tensors."""
    live: Live
    given: list[Listed]

    def frozen(self) -> list[Group]:
        """The groups that frozen tensors would have, less those that could never train."""
        groups = []
        for parameters, settings in self.given:
            frozen = [p for p in parameters if not p.requires_grad and p.is_floating_point()]
            with suppress(MupkitError):
                groups += self.grouper.split(self.live, [Listed(frozen, settings)], quietly=True)
        return groups


def _require_each_once(live: Live, given: Sequence[Listed], *, partial: bool) -> None:
    name_by_id = {id(parameter): name for name, parameter in live.parameters.items()}
    placed: set[str] = set()
    for parameters, settings in given:
        if "width_mult" in settings:
            raise MupkitError("groups already have a width_mult, and would be scaled twice.")
        for parameter in parameters:
            name = name_by_id.get(id(parameter))
            if name is None or name in placed:
                what = f"{name} twice" if name else "a tensor that is not this model's"
                raise MupkitError(f"groups lists {what}.")
            placed.add(name)
    missing = [n for n, p in live.parameters.items() if p.requires_grad and n not in placed]
    if missing and not partial:
        raise MupkitError(
            f"groups leaves out {names.summarize(missing)}. Add it, set requires_grad=False, or "
            "pass partial=True if another optimizer steps it."
        )


def group_model(
    model: nn.Module,
    optimizer: OptimizerKind,
    family: str | None = None,
    groups: Iterable[Group] | None = None,
    no_decay: Sequence[str] = (),
    decay_exponent: float = 1.0,
    scale_eps: bool = True,
    adamw: Mapping[str, Any] | None = None,
    partial: bool = False,
    **options: Any,
) -> Grouped:
    """`make_optimizer` documents the arguments."""
    upkeep.maintain(model)
    live = read_live(model)
    live.require_rules()
    given = [*map(listed, [{"params": live.parameters.values()}] if groups is None else groups)]
    _require_each_once(live, given, partial=partial)
    trainable = [Listed([p for p in ps if p.requires_grad], settings) for ps, settings in given]
    first = next((p for group in trainable for p in group.parameters), None)
    if first is None:
        raise MupkitError("The model has no trainable parameter.")
    device = torch.device("cpu") if first.is_meta else first.device
    choice = choose(optimizer, family, options, dict(adamw or {}), device)
    grouper = Grouper(choice, no_decay, decay_exponent, scale_eps)
    choice = choice.split_for([group.settings for group in given], partial=partial)
    grouper = replace(grouper, choice=choice)
    made = grouper.split(live, trainable)
    examine_for_optimizer(model)
    upkeep.expect_training(model)
    return Grouped(grouper, made, live, given)


def param_groups(
    model: nn.Module, optimizer: OptimizerKind = "adamw", lr: float = 1e-3, **options: Any
) -> list[Group]:
    """Make parameter groups, for a framework that builds its own optimizer.

    Args:
        model, optimizer, lr, **options: As for `make_optimizer`.

    Returns:
        Groups of the trainable tensors, whose `lr` is already divided by their `width_mult`. A
        scheduler must keep the ratios between them, or divide by `width_mult` itself.

    Raises:
        MupkitError: As `make_optimizer` does.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> sorted({group["lr"] for group in mupkit.param_groups(model, "adamw", lr=0.004)})
        [0.001, 0.004]
    """
    groups = group_model(model, optimizer, lr=lr, **options).groups
    if any(DECAY_CENTER in group or L2_CENTER in group for group in groups):
        message = (
            "A multiplier is folded into a gain that acts as 1 + w, and plain weight decay would "
            "undo it. Use make_optimizer, or leave the norms out with no_decay."
        )
        warnings.warn(message, MupkitWarning, stacklevel=2)
    return [g | {"lr": g["lr"] / g["width_mult"], TUNED_LR: float(g["lr"])} for g in groups]
