"""Write `mup_setup.py`: the template, a rule for each kind of tensor, and the scaled step."""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.optim.groups import param_groups
from mupkit.scaling.plan import Plan
from mupkit.scaling.runtime import step
from mupkit.transfer import setup_template
from mupkit.transfer.setup_template import Rule
from mupkit.util import names

_PLAN = re.compile(r"# The plan begins\..*# The plan ends\.", re.DOTALL)
_MUPKIT_IMPORT = re.compile(r"\nfrom mupkit\b.*\n")
_LINE = 100


def _rule(plan: Plan, name: str, lr: float, decay: float, eps: float) -> Rule:
    """Return one tensor's rule, as yet without names."""
    tensor = plan.tensors[name]
    rule = Rule([], tensor.shape, lr, decay, eps, fold=tensor.absorbed, offset=tensor.offset)
    if tensor.std:
        scale = plan.init_scale * tensor.absorbed
        rule = rule._replace(std=tensor.std * scale, init=tensor.init_factor * scale)
    else:
        rule = rule._replace(start=tensor.constant)
    for part in plan.zeroed:
        if part.parameter != name:
            continue
        if columns := part.columns:
            rule = rule._replace(zeros=(part.axis, columns.period, columns.start, columns.length))
        else:
            rule = rule._replace(init=0.0)
    return rule


def _alike(first: Rule, second: Rule, count: int) -> bool:
    """Return whether two rules are one, apart from the noise of a std taken on `count` entries."""
    close = math.isclose(first.std, second.std, rel_tol=max(0.02, 5 / math.sqrt(count)))
    return close and first._replace(std=0.0) == second._replace(std=0.0)


def _pattern(name: str) -> str:
    """Return the path inside a block, since a pipeline names and numbers blocks in its own way."""
    _, star, inside = names.abbreviate(name).partition("*.")
    if not star:
        return name
    return inside if "." in inside else f"*.{inside}"


def rules_of(model: nn.Module, optimizer: str) -> list[Rule]:
    """Return the rules of a model's folded plan, one for each pattern of names.

    Layers that differ under one pattern keep their full names.
    """
    plan = plan_of(model)
    # With settings of 1, each group holds its factors.
    ones = {"weight_decay": 1.0} if optimizer == "sgd" else {"weight_decay": 1.0, "eps": 1.0}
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


def _wrapped(items: Sequence[str], first: str, indent: int) -> Iterator[str]:
    """Yield lines that break only between items, and so never inside a name."""
    line = first + items[0]
    for item in items[1:]:
        if len(line) + len(item) + 4 > _LINE:
            yield f"{line},"
            line = " " * indent + item
        else:
            line += f", {item}"
    yield line


def _rule_text(rule: Rule) -> str:
    """Return a rule as source. Names go through `ascii`, so they are data whatever they hold."""
    fields = [f"shape={rule.shape}"]
    for key in Rule._fields[2:]:
        value = getattr(rule, key)
        if isinstance(value, float):
            value = float(f"{value:.4g}" if key == "std" else f"{value:.9g}")
        if key not in Rule._field_defaults or value != Rule._field_defaults[key]:
            fields.append(f"{key}={value}")
    names = "\n".join(_wrapped([*map(ascii, rule.names)], "    Rule([", 10))
    return f"{names}],\n" + "\n".join(_wrapped(fields, " " * 9, 9)) + "),"


def _scaled_step() -> str:
    """Return the library's own scaled step, as text that needs no mupkit."""
    source = inspect.getsource(step).replace("from __future__ import annotations\n\n", "")
    docstring, code = source.removeprefix('"""').split('"""\n', 1)
    comment = "".join(f"# {line}".rstrip() + "\n" for line in docstring.splitlines())
    return f"\n\n{comment}" + _MUPKIT_IMPORT.sub("\nMupkitError = ValueError\n", code)


def setup_text(plan: Plan, rules: Sequence[Rule], optimizer: str, options: dict[str, Any]) -> str:
    """Return the text of `mup_setup.py`."""
    size = f"width {plan.width} from {plan.base_width}"
    if plan.depth:
        size += f", and {plan.depth} layers from {plan.base_depth}"
    lines = [
        f"# For {size}. A model of another size needs another file.",
        f"OPTIMIZER = {'SGD' if optimizer == 'sgd' else 'AdamW'!r}",
        f"SETTINGS = {options!a}",
        "RULES = [",
        *map(_rule_text, rules),
        "]",
    ]
    template = _MUPKIT_IMPORT.sub("", inspect.getsource(setup_template))
    return _PLAN.sub(lambda _: "\n".join(lines), template) + _scaled_step()
