"""Split parameters into optimizer groups by the plan's factors."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling.model import fresh_init, guarding, hook_repair
from mupkit.scaling.model.matching import Matched, match_plan
from mupkit.scaling.model.patch import patched_root
from mupkit.scaling.optim.choice import Choice, OptimizerKind, choose
from mupkit.scaling.optim.construct import Group, name_of
from mupkit.scaling.optim.probe import EPS_KEYS
from mupkit.scaling.plan import TensorPlan
from mupkit.scaling.plan.rules import TensorRule
from mupkit.scaling.runtime.group_step import stepped_settings
from mupkit.util import names, sharding_compat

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


def reads_shapes(group: Group) -> bool:
    return bool(group.get("use_muon")) or "step_rule" in group


def _rounded(factor: float) -> float:
    """Round a factor, so that those which differ in the last bit share a group."""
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

    def _factors(self, tensor: TensorPlan, rule: TensorRule, base: Group) -> dict[str, float]:
        """Return the factors on the settings other than `lr`."""
        factors = {}
        if "weight_decay" in base:
            factors["weight_decay"] = self._decay_mult(tensor, rule)
        for key in EPS_KEYS:
            if rule.eps and isinstance(base.get(key), float):
                factors[key] = (rule.eps if self.scale_eps else 1) / tensor.absorbed
        return factors

    def _own_settings(self, tensor: TensorPlan, rule: TensorRule, base: Group) -> Group:
        """Return the keys that a tensor's group has beside the base model's."""
        own = rule.keys | {"width_mult": _rounded(1 / rule.lr)}
        if base.get("weight_decay") and tensor.decay_center:
            own[L2_CENTER if rule.coupled_decay else DECAY_CENTER] = tensor.decay_center
        if self.choice.kind is torch.optim.Adafactor and rule.eps and self.scale_eps:
            # It holds squared gradients to this, which by default is float32's own eps.
            first, second = base["eps"]
            first = torch.finfo(torch.float32).eps if first is None else first
            own["eps"] = first * (rule.eps / tensor.absorbed) ** 2, second
        return own

    def _group(self, tensor: TensorPlan, rule: TensorRule, base: Group, origin: int) -> Group:
        group = {"params": [], **base, **self._own_settings(tensor, rule, base)}
        group["mup"] = {"factors": self._factors(tensor, rule, base), "origin": origin}
        if rule.absorbed_power == 2:
            group["mup"]["proportional"] = True
        if "weight_decay" in base:
            # Megatron's scheduler writes the usual decay times each group's `wd_mult`.
            usual = self.choice.options.get("weight_decay")
            group.setdefault("wd_mult", base["weight_decay"] / usual if usual else 1.0)
        return group

    def split(
        self, matched: Matched, given: Sequence[Listed], *, quietly: bool = False
    ) -> list[Group]:
        """Return groups that hold the base model's settings, and the factors on them."""
        name_by_id = {id(parameter): name for name, parameter in matched.parameters.items()}
        undecayed = {*names.select(self.no_decay, matched.parameters, "no_decay")}
        caveats: dict[str, list[str]] = defaultdict(list)
        result: dict[Any, Group] = {}

        def warn(message: str, name: str) -> None:
            caveats[message].append(name)

        for index, (parameters, settings) in enumerate(given):
            for parameter in parameters:
                name = name_by_id[id(parameter)]
                base, rule = self.choice.for_tensor(matched.plan, name, settings, warn)
                if name in undecayed:
                    base |= {"weight_decay": 0.0, "wd_mult": 0.0}
                if rule.coupled_decay and rule.absorbed_power < 2 and base.get("weight_decay"):
                    message = "'s L2 weight decay does not transfer across width. Use AdamW."
                    warn(name_of(self.choice.kind) + message, name)
                tensor = matched.plan.tensors[name]
                group = self._group(tensor, rule, base, index)
                scaled = (group[key] * factor for key, factor in group["mup"]["factors"].items())
                key = index, *self._own_settings(tensor, rule, base).items(), *scaled
                result.setdefault(key, group)["params"].append(parameter)
        for message, tensors in caveats.items():
            if not quietly:
                text = message.replace("{}", names.summarize(tensors))
                warnings.warn(text, MupkitWarning, stacklevel=4)
        return list(result.values())


class Grouped(NamedTuple):
    grouper: Grouper
    groups: list[Group]
    """Of the trainable tensors."""
    matched: Matched
    given: list[Listed]

    def frozen(self) -> list[Group]:
        """Return the groups that frozen tensors would have, less those that could never train."""
        groups = []
        for parameters, settings in self.given:
            frozen = [p for p in parameters if not p.requires_grad and p.is_floating_point()]
            with suppress(MupkitError):
                groups += self.grouper.split(self.matched, [Listed(frozen, settings)], quietly=True)
        return groups


def _require_each_once(matched: Matched, given: Sequence[Listed], *, partial: bool) -> None:
    name_by_id = {id(parameter): name for name, parameter in matched.parameters.items()}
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
    missing = [n for n, p in matched.parameters.items() if p.requires_grad and n not in placed]
    if missing and not partial:
        raise MupkitError(
            f"groups leaves out {names.summarize(missing)}. Add it, set requires_grad=False, or "
            "pass partial=True if another optimizer steps it."
        )


def group_model(
    model: nn.Module,
    optimizer: OptimizerKind,
    *,
    family: str | None = None,
    groups: Iterable[Group] | None = None,
    no_decay: Sequence[str] = (),
    decay_exponent: float = 1.0,
    scale_eps: bool = True,
    adamw: Mapping[str, Any] | None = None,
    partial: bool = False,
    **options: Any,
) -> Grouped:
    """Split a model's parameters into groups. `make_optimizer` documents the arguments."""
    hook_repair.repair(model)
    matched = match_plan(model)
    matched.require_rules()
    given = [*map(listed, [{"params": matched.parameters.values()}] if groups is None else groups)]
    _require_each_once(matched, given, partial=partial)
    trainable = [Listed([p for p in ps if p.requires_grad], settings) for ps, settings in given]
    first = next((p for group in trainable for p in group.parameters), None)
    if first is None:
        raise MupkitError("The model has no trainable parameter.")
    device = torch.device("cpu") if first.is_meta else first.device
    choice = choose(optimizer, family, options, dict(adamw or {}), device)
    grouper = Grouper(choice, no_decay, decay_exponent, scale_eps)
    choice = choice.split_for([group.settings for group in given], partial=partial)
    grouper = replace(grouper, choice=choice)
    made = grouper.split(matched, trainable)
    if any(map(sharding_compat.is_flattened, matched.parameters.values())) and any(
        map(reads_shapes, made)
    ):
        raise MupkitError(f"{name_of(choice.kind)} needs whole tensors, and FSDP1 flattens them.")
    fresh_init.warn_if_pending(patched_root(model))
    guarding.follow(patched_root(model))
    return Grouped(grouper, made, matched, given)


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
    groups = []
    for group in group_model(model, optimizer, lr=lr, **options).groups:
        scaled: Group = group | stepped_settings(group) | {TUNED_LR: float(group["lr"])}
        factors = scaled.pop("mup")["factors"]
        if "wd_mult" in group:
            scaled["wd_mult"] *= factors.get("weight_decay", 1.0)
        if scaled.pop(DECAY_CENTER, None) or scaled.pop(L2_CENTER, None):
            scaled |= {"weight_decay": 0.0, "wd_mult": 0.0}
            message = (
                "A multiplier is folded into a gain that acts as 1 + w, and plain weight decay "
                "would undo it, so that gain gets none. make_optimizer can decay it."
            )
            warnings.warn(message, MupkitWarning, stacklevel=2)
        groups.append(scaled)
    return groups
