"""Split parameters into optimizer groups by the plan's factors."""

import inspect
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mupkit import names
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling.muon import MuonWithAdamW, takes_muon
from mupkit.scaling.patch import init_is_pending, plan_of, planned_parameters
from mupkit.scaling.plan import Plan
from mupkit.scaling.rules import Family, decay_factor

Group = dict[str, Any]
OptimizerKind = str | type[torch.optim.Optimizer]

_KNOWN: dict[str, tuple[type[torch.optim.Optimizer], Family]] = {
    "adamw": (torch.optim.AdamW, "adam"),
    "adam": (torch.optim.Adam, "adam"),
    "sgd": (torch.optim.SGD, "sgd"),
    "muon": (MuonWithAdamW, "muon"),
}


def resolve(kind: OptimizerKind, family: str | None) -> tuple[type[torch.optim.Optimizer], Family]:
    """An optimizer's class, and the column of the rule table that it follows."""
    if isinstance(kind, str):
        if kind.lower() not in _KNOWN:
            raise MupkitError(
                f"Unknown optimizer {kind!r}. Use one of {', '.join(_KNOWN)}, or pass its class "
                "with family='adam' or family='sgd'."
            )
        return _KNOWN[kind.lower()]
    if family in ("adam", "sgd"):
        return kind, _KNOWN[family][1]
    for known in _KNOWN.values():
        if known[0] is kind and family is None:
            return known
    raise MupkitError(
        f"Name the family of {kind.__name__}: family='adam' if its step ignores the gradient's "
        f"size, family='sgd' if it is proportional to it (got {family!r})."
    )


@dataclass(frozen=True)
class Scaler:
    """Turns the base model's optimizer settings into one tensor's."""

    plan: Plan
    family: Family
    decay_exponent: float = 1.0
    scale_eps: bool = True

    def settings(self, name: str, base: Group) -> Group:
        """`lr` is left as it is, to be divided by `width_mult`."""
        family, extra = self.family, {}
        if family == "muon":
            extra = {"use_muon": takes_muon(name, self.plan.tensors[name])}
            family = "muon" if extra["use_muon"] else "adam"
        rate = self.plan.factor(name, family, base.get("adjust_lr_fn"))
        scaled: Group = {"width_mult": float(f"{1 / rate:.14g}"), **extra}
        if "weight_decay" in base:
            decay = decay_factor(1 / scaled["width_mult"], self.decay_exponent)
            scaled["weight_decay"] = base["weight_decay"] * decay
        if family == "adam" and self.scale_eps and isinstance(base.get("eps"), float):
            scaled["eps"] = base["eps"] * self.plan.factor(name, "eps")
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


def base_rate_groups(
    model: nn.Module,
    optimizer: OptimizerKind,
    *,
    family: str | None = None,
    groups: Iterable[Group] | None = None,
    no_decay: Sequence[str] = (),
    decay_exponent: float = 1.0,
    scale_eps: bool = True,
    **options: Any,
) -> list[Group]:
    """Groups with scaled decay and eps, whose `lr` is still the base rate."""
    kind, column = resolve(optimizer, family)
    parameters = planned_parameters(model)
    scaler = Scaler(plan_of(model), column, decay_exponent, scale_eps)
    patterns = [no_decay] if isinstance(no_decay, str) else no_decay
    undecayed = {name for p in patterns for name in names.select(p, parameters, "no_decay")}
    signature = inspect.signature(kind).parameters
    defaults = {k: signature[k].default for k in ("eps", "weight_decay") if k in signature}

    result: dict[Any, Group] = {}
    for index, (members, own) in enumerate(_named_groups(parameters, groups)):
        if "width_mult" in own:
            raise MupkitError("groups already have a width_mult, and would be scaled twice.")
        for name in members:
            base = defaults | options | own | ({"weight_decay": 0.0} if name in undecayed else {})
            scaled = scaler.settings(name, base)
            group = result.setdefault((index, *scaled.items()), {"params": [], **base, **scaled})
            group["params"].append(parameters[name])
    if not result:
        raise MupkitError("The model has no trainable parameter.")
    if init_is_pending(model):
        message = "This model was built on meta: load a checkpoint, or call mupkit.rescale_init."
        warnings.warn(message, MupkitWarning, stacklevel=3)
    coupled = kind in (torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad)
    decays = any(group.get("weight_decay") for group in result.values())
    if coupled and decays and not options.get("decoupled_weight_decay"):
        message = f"{kind.__name__}'s L2 weight decay does not transfer across width. Use AdamW."
        warnings.warn(message, MupkitWarning, stacklevel=3)
    return list(result.values())


def param_groups(
    model: nn.Module, optimizer: OptimizerKind = "adamw", lr: float = 1e-3, **options: Any
) -> list[Group]:
    """Groups for a framework that builds its own optimizer; options as for `make_optimizer`.

    Each `lr` is already divided by the group's `width_mult`, so the scheduler must keep the
    ratios between groups, or divide by `width_mult` itself.
    """
    groups = base_rate_groups(model, optimizer, lr=lr, **options)
    return [group | {"lr": group["lr"] / group["width_mult"]} for group in groups]
