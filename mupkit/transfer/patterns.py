"""Turn a plan into the rules of `mup_setup.py`: one for each kind of tensor, by name pattern."""

import math
from collections import defaultdict

from torch import nn

from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.optim.groups import param_groups
from mupkit.scaling.plan import Plan
from mupkit.transfer.setup_template import Rule
from mupkit.util import names


def _rule(plan: Plan, name: str, lr: float, decay: float, eps: float) -> Rule:
    tensor = plan.tensors[name]
    rule = Rule([], tensor.shape, lr, decay, eps, fold=tensor.absorbed, offset=tensor.offset)
    if tensor.std:
        scale = plan.init_scale * tensor.absorbed
        rule = rule._replace(std=tensor.std * scale, init=tensor.init_factor * scale)
    else:
        rule = rule._replace(start=tensor.constant)
    for part in (part for part in plan.zeroed if part.parameter == name):
        if columns := part.columns:
            rule = rule._replace(zeros=(part.axis, columns.period, columns.start, columns.length))
        else:
            rule = rule._replace(init=0.0)
    return rule


def _alike(first: Rule, second: Rule, count: int) -> bool:
    """Stds are measured, on `count` entries, so those of like layers differ a little."""
    close = math.isclose(first.std, second.std, rel_tol=max(0.02, 5 / math.sqrt(count)))
    return close and first._replace(std=0.0) == second._replace(std=0.0)


def _pattern(name: str) -> str:
    """The path inside a block, since a pipeline names and numbers the blocks in its own way."""
    _, star, inside = names.abbreviate(name).partition("*.")
    if not star:
        return name
    return inside if "." in inside else f"*.{inside}"


def rules_of(model: nn.Module, optimizer: str) -> list[Rule]:
    """`model` has a folded plan. Layers that differ under one pattern keep their full names."""
    plan = plan_of(model)
    ones = {"weight_decay": 1.0} | ({} if optimizer == "sgd" else {"eps": 1.0})
    # As in the sweep's trials, biases and norm gains do not decay.
    vectors = [name for name, tensor in plan.tensors.items() if len(tensor.shape) < 2]
    groups = param_groups(model, optimizer, 1.0, no_decay=vectors, **ones)
    group_of = {id(parameter): group for group in groups for parameter in group["params"]}
    all_names = defaultdict(list)  # a tied tensor has several
    for name, parameter in model.named_parameters(remove_duplicate=False):
        all_names[id(parameter)].append(name)

    by_pattern: dict[str, dict[str, Rule]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        group = group_of.get(id(parameter), {"lr": 0.0, "weight_decay": 0.0})  # or it is frozen
        rule = _rule(plan, name, group["lr"], group["weight_decay"], group.get("eps", 1.0))
        by_pattern[_pattern(name)][name] = rule

    rules = []
    for pattern, members in by_pattern.items():
        name, first = next(iter(members.items()))
        count = math.prod(plan.tensors[name].base_shape)
        tied = {name: all_names[id(model.get_parameter(name))][1:] for name in members}
        if all(_alike(first, rule, count) for rule in members.values()):
            std = math.fsum(rule.std for rule in members.values()) / len(members)
            patterns = dict.fromkeys([pattern, *map(_pattern, tied[name])])
            rules.append(first._replace(names=[*patterns], std=std))
        else:
            rules += [rule._replace(names=[name, *tied[name]]) for name, rule in members.items()]
    return rules
