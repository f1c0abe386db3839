"""Split parameters into optimizer groups by the plan's factors."""

import inspect
import pkgutil
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mupkit import names
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling import upkeep
from mupkit.scaling.fresh_init import examine_for_optimizer
from mupkit.scaling.live import read_live
from mupkit.scaling.plan import Plan
from mupkit.scaling.rules import OPTIMIZERS, OptimizerRule

Group = dict[str, Any]
OptimizerKind = str | type[torch.optim.Optimizer]

_L2_DECAY = (torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad)
# A group's key for the value that its tensors decay to, if that is not zero.
DECAY_CENTER, L2_CENTER = "decay_center", "l2_center"
# One for the base model's lr. Frameworks read `base_lr` as the group's own peak.
TUNED_LR = "base_model_lr"


def resolve(kind: OptimizerKind, family: str | None = None) -> tuple[Any, OptimizerRule]:
    """Return an optimizer's class and its rule."""
    if isinstance(kind, str):
        if kind.lower() not in OPTIMIZERS:
            raise MupkitError(
                f"Unknown optimizer {kind!r}. Use one of {', '.join(OPTIMIZERS)}, or pass its "
                "class with family='adam' or family='sgd'."
            )
        rule = OPTIMIZERS[kind.lower()]
        return pkgutil.resolve_name(rule.class_path), rule
    for rule in OPTIMIZERS.values():
        if family is None and pkgutil.resolve_name(rule.class_path) is kind:
            return kind, rule
        # Another class would not know the keys that some optimizers need in their groups.
        if family == rule.family and rule.group_keys is None:
            return kind, rule
    raise MupkitError(
        f"Name the family of {kind.__name__}: family='adam' if its step ignores the gradient's "
        f"size, family='sgd' if it is proportional to it (got {family!r})."
    )


def _rounded(factor: float) -> float:
    """So that factors that differ in the last bit share a group."""
    return float(f"{factor:.14g}")


@dataclass(frozen=True)
class _Scaling:
    """How an optimizer's base settings become one tensor's."""

    plan: Plan
    rule: OptimizerRule
    decay_exponent: float
    scale_eps: bool
    coupled_decay: bool
    """Decay is added to the gradient, as in SGD and in Adam's L2."""

    def settings(self, name: str, base: Group) -> Group:
        """`lr` stays, to be divided by `width_mult`."""
        tensor, rule = self.plan.tensors[name], self.rule
        scaled = rule.group_keys(name, tensor.role, tensor.shape) if rule.group_keys else {}
        scaled["width_mult"] = _rounded(1 / self.plan.lr_factor(name, rule, base))
        if "weight_decay" in base:
            by_rule = _rounded(scaled["width_mult"] * tensor.absorbed**rule.absorbed_power)
            # A weight that is c times larger has 1/c of the gradient, and c times the step.
            absorbed = tensor.absorbed ** (2 if self.coupled_decay else rule.absorbed_power)
            scaled["weight_decay"] = base["weight_decay"] * by_rule**self.decay_exponent / absorbed
            if scaled["weight_decay"] and tensor.decay_center:
                scaled[L2_CENTER if self.coupled_decay else DECAY_CENTER] = tensor.decay_center
        eps_factor = tensor.factors[rule.family].eps
        if eps_factor and isinstance(base.get("eps"), float):
            scaled["eps"] = base["eps"] * (eps_factor if self.scale_eps else 1) / tensor.absorbed
        return scaled


def _named_groups(
    parameters: dict[str, nn.Parameter], given: Iterable[Group] | None
) -> list[tuple[list[str], Group]]:
    """The user's groups as lists of names. Each trainable tensor must be in exactly one."""
    name_of = {id(parameter): name for name, parameter in parameters.items()}
    placed: set[str] = set()
    result = []
    for group in [{"params": parameters.values()}] if given is None else given:
        listed = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        members = []
        for parameter in listed:
            name = name_of.get(id(parameter[1] if isinstance(parameter, tuple) else parameter))
            if name is None or name in placed:
                what = f"{name} twice" if name else "a tensor that is not this model's"
                raise MupkitError(f"groups lists {what}.")
            placed.add(name)
            members += [name] if parameters[name].requires_grad else []
        result.append((members, {key: value for key, value in group.items() if key != "params"}))
    if missing := [n for n, p in parameters.items() if p.requires_grad and n not in placed]:
        raise MupkitError(
            f"groups leaves out {names.summarize(missing)}. Add it, or set requires_grad=False."
        )
    return result


def base_lr_groups(
    model: nn.Module,
    optimizer: OptimizerKind,
    family: str | None = None,
    groups: Iterable[Group] | None = None,
    no_decay: Sequence[str] = (),
    decay_exponent: float = 1.0,
    scale_eps: bool = True,
    **options: Any,
) -> list[Group]:
    """Groups with scaled decay and eps, whose `lr` is still the base model's."""
    kind, rule = resolve(optimizer, family)
    upkeep.maintain(model)
    live = read_live(model)
    live.require_rules()
    parameters = live.parameters
    l2_decay = kind in _L2_DECAY and not options.get("decoupled_weight_decay")
    scaling = _Scaling(live.plan, rule, decay_exponent, scale_eps, l2_decay or rule.coupled_decay)
    undecayed = names.select(no_decay, parameters, "no_decay")
    signature = inspect.signature(kind).parameters
    defaults = {k: signature[k].default for k in ("eps", "weight_decay") if k in signature}

    result: dict[Any, Group] = {}
    for index, (members, settings) in enumerate(_named_groups(parameters, groups)):
        if "width_mult" in settings:
            raise MupkitError("groups already have a width_mult, and would be scaled twice.")
        for name in members:
            base = (
                defaults | options | settings | ({"weight_decay": 0.0} if name in undecayed else {})
            )
            scaled = scaling.settings(name, base)
            group = result.setdefault((index, *scaled.items()), {"params": [], **base, **scaled})
            group["params"].append(parameters[name])
    if not result:
        raise MupkitError("The model has no trainable parameter.")
    examine_for_optimizer(model)
    upkeep.expect_training(model)
    decays = any(group.get("weight_decay") for group in result.values())
    if l2_decay and decays:
        message = f"{kind.__name__}'s L2 weight decay does not transfer across width. Use AdamW."
        warnings.warn(message, MupkitWarning, stacklevel=3)
    return list(result.values())


def param_groups(
    model: nn.Module, optimizer: OptimizerKind = "adamw", lr: float = 1e-3, **options: Any
) -> list[Group]:
    """Make parameter groups, for a framework that builds its own optimizer.

    Args:
        model, optimizer, lr, **options: As for `make_optimizer`.

    Returns:
        Groups whose `lr` is already divided by their `width_mult`. A scheduler must keep the ratios
        between them, or divide by `width_mult` itself.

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
    groups = base_lr_groups(model, optimizer, lr=lr, **options)
    if any(DECAY_CENTER in group or L2_CENTER in group for group in groups):
        message = (
            "A multiplier is folded into a gain that acts as 1 + w, and plain weight decay would "
            "undo it. Use make_optimizer, or leave the norms out with no_decay."
        )
        warnings.warn(message, MupkitWarning, stacklevel=2)
    return [g | {"lr": g["lr"] / g["width_mult"], TUNED_LR: float(g["lr"])} for g in groups]
