"""The plan of a transfer's `mup_setup.py`: a rule for each kind of tensor, at one size."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn

from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.optim.groups import param_groups
from mupkit.scaling.plan import Plan
from mupkit.scaling.runtime.samples import size_noise
from mupkit.standalone.patterns import by_pattern, widest_pattern
from mupkit.standalone.rule import Rule
from mupkit.standalone.writer import MUON, PlanText, rule_text, setup_text

_CLASSES = {"adamw": "AdamW", "sgd": "SGD", "muon": MUON}
_ABOUT = ("count", "drawn", "constant", "offset", "step")


def _rule(plan: Plan, name: str, group: dict[str, Any], optimizer: str) -> Rule:
    """Return one tensor's rule, as yet without names. Its group had settings of 1."""
    tensor = plan.tensors[name]
    step = "sgd" if optimizer == "sgd" else "muon" if group.get("use_muon") else "adam"
    # Trainers pad the vocabulary in their own ways.
    is_table = tensor.role in ("embedding", "readout", "fixed")
    lengths = zip(tensor.shape, tensor.base_shape, strict=True)
    rule = Rule(
        names=[],
        shape=tuple(None if is_table and length == base else length for length, base in lengths),
        offset=tensor.offset,
        step=step,
        init=tensor.init_factor * tensor.absorbed,
        lr=group["lr"],
        decay=group["weight_decay"],
        eps=group.get("eps", 1.0),
        clip=tensor.absorbed if step == "sgd" else 1.0,  # or as a folded sweep clips
        fold=tensor.absorbed,
    )
    if tensor.std:
        rule = rule._replace(
            drawn=tensor.std / tensor.init_factor, init=rule.init * plan.init_scale
        )
    else:
        rule = rule._replace(constant=tensor.constant / tensor.init_factor)
    for part in plan.zeroed:
        if part.parameter != name:
            continue
        if columns := part.columns:
            rule = rule._replace(zeros=(part.axis, columns.period, columns.start, columns.length))
        else:
            rule = rule._replace(init=0.0)
    return rule


def _alike(first: Rule, second: Rule, entries: int) -> bool:
    """Return whether two rules are one, apart from the noise of a std of so many entries."""
    is_close = math.isclose(first.drawn or 0.0, second.drawn or 0.0, rel_tol=size_noise(entries))
    return is_close and first._replace(drawn=None) == second._replace(drawn=None)


def rules_of(model: nn.Module, optimizer: str, options: dict[str, Any]) -> list[Rule]:
    """Return the rules of a model's folded plan. `options` are those of Muon that factors need."""
    plan = plan_of(model)
    ones = {"weight_decay": 1.0} if optimizer == "sgd" else {"weight_decay": 1.0, "eps": 1.0}
    # As in the sweep's trials, biases and norm gains do not decay.
    vectors = [name for name, tensor in plan.tensors.items() if len(tensor.shape) < 2]
    groups = param_groups(model, optimizer, 1.0, no_decay=vectors, **ones, **options)
    group_of = {id(parameter): group for group in groups for parameter in group["params"]}
    all_names = defaultdict(list)  # a tied tensor has several
    for name, parameter in model.named_parameters(remove_duplicate=False):
        all_names[id(parameter)].append(name)
    frozen = {"lr": 0.0, "weight_decay": 0.0}
    own = {
        name: _rule(plan, name, group_of.get(id(parameter), frozen), optimizer)
        for name, parameter in model.named_parameters()
    }

    def are_alike(members: list[str]) -> bool:
        entries = math.prod(plan.tensors[members[0]].base_shape)
        return all(_alike(own[members[0]], own[name], entries) for name in members)

    rules = []
    for pattern, members in by_pattern(list(own), are_alike).items():
        first = own[members[0]]
        tied = map(widest_pattern, all_names[id(model.get_parameter(members[0]))][1:])
        drawn = math.fsum(own[name].drawn or 0.0 for name in members) / len(members)
        # Trainers build norms and biases that the config has no key for.
        count = len(members) if len(first.shape) > 1 else None
        names = list(dict.fromkeys([pattern, *tied]))
        rules.append(first._replace(names=names, count=count, drawn=drawn or None))
    return rules


def _rule_text(rule: Rule) -> str:
    about = [str(rule.shape)]
    factors: list[str] = []
    for key, default in Rule._field_defaults.items():
        value = getattr(rule, key)
        if isinstance(value, float):
            value = float(f"{value:.4g}" if key == "drawn" else f"{value:.9g}")
        if value != default:
            (about if key in _ABOUT else factors).append(f"{key}={value!r}")
    return rule_text(rule.names, about, factors)


def transfer_setup(plan: Plan, rules: Sequence[Rule], optimizer: str, options: Any) -> str:
    """Return the text of `mup_setup.py`."""
    size = f"width {plan.width} from {plan.base_width}"
    if plan.depth:
        size += f", and {plan.depth} layers from {plan.base_depth}"
    note = "The sweep's four constants are in these factors. For others, run mupkit transfer again."
    text = PlanText(
        summary=f"muP for one model, at {size}. `mupkit transfer` wrote it from a sweep and a "
        "config. A model of another size needs another file.",
        notes=[note],
        base_width=plan.base_width,
        width=plan.width,
        rules=[_rule_text(rule) for rule in rules],
        optimizer=_CLASSES[optimizer],
        settings=options,
    )
    return setup_text(text)
