"""Split parameters into optimizer groups by the plan's factors."""

import inspect
import pkgutil
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mupkit import names
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling.patch import init_is_pending, plan_of, planned_parameters
from mupkit.scaling.plan import Plan
from mupkit.scaling.rules import OPTIMIZERS, OptimizerRule

Group = dict[str, Any]
OptimizerKind = str | type[torch.optim.Optimizer]

_L2_DECAY = (torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad)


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


def _scaled_settings(
    plan: Plan, name: str, rule: OptimizerRule, base: Group, decay_exponent: float, scale_eps: bool
) -> Group:
    """One tensor's settings, from the base model's. `lr` stays, to be divided by `width_mult`."""
    tensor = plan.tensors[name]
    scaled = rule.group_keys(name, tensor.role, tensor.shape) if rule.group_keys else {}
    # Rounded, so that factors that differ in the last bit share a group.
    scaled["width_mult"] = float(f"{1 / plan.lr_factor(name, rule, base):.14g}")
    if "weight_decay" in base:
        scaled["weight_decay"] = base["weight_decay"] * scaled["width_mult"] ** decay_exponent
    eps_factor = tensor.factors[rule.family].eps
    if scale_eps and eps_factor and isinstance(base.get("eps"), float):
        scaled["eps"] = base["eps"] * eps_factor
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
    parameters, plan = planned_parameters(model), plan_of(model)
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
            scaled = _scaled_settings(plan, name, rule, base, decay_exponent, scale_eps)
            group = result.setdefault((index, *scaled.items()), {"params": [], **base, **scaled})
            group["params"].append(parameters[name])
    if not result:
        raise MupkitError("The model has no trainable parameter.")
    if init_is_pending(model):
        message = "This model was built on meta: load a checkpoint, or call mupkit.rescale_init."
        warnings.warn(message, MupkitWarning, stacklevel=3)
    decays = any(group.get("weight_decay") for group in result.values())
    if kind in _L2_DECAY and decays and not options.get("decoupled_weight_decay"):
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
    return [group | {"lr": group["lr"] / group["width_mult"]} for group in groups]
