"""From the user's choice of optimizer to the class that is built, and each tensor's rule."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch.optim import Optimizer

from mupkit.errors import MupkitError, describe
from mupkit.scaling.optim.construct import Group, OptimizerClass, construct, name_of, takes_keywords
from mupkit.scaling.optim.measured_rules import layout_of, measured_rule
from mupkit.scaling.optim.muon import BesideAdamW
from mupkit.scaling.optim.probe import EPS_KEYS, NoRuleError, Probe
from mupkit.scaling.plan import Plan
from mupkit.scaling.plan.rules import OPTIMIZERS, OptimizerRule, Shape, TensorRule, takes_muon

OptimizerKind = str | OptimizerClass

_L2_DECAY = (torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad)
_FAMILIES = {"adam": "sign-like", "sgd": "proportional", "muon": "orthogonalized"}
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
_MATRIX, _VECTOR = (0, 0), (0,)


def resolve(kind: OptimizerKind) -> tuple[Any, OptimizerRule | None]:
    """Return an optimizer's class, and its rule if that needs no probe."""
    if isinstance(kind, str):
        if kind.lower() not in OPTIMIZERS:
            raise MupkitError(
                f"Unknown optimizer {kind!r}. Use one of {', '.join(OPTIMIZERS)}, or a class."
            )
        rule = OPTIMIZERS[kind.lower()]
        return pkgutil.resolve_name(rule.class_path), rule
    if not callable(kind):
        raise MupkitError(f"optimizer must be a name or a class, not {type(kind).__name__}.")
    known = (r for r in OPTIMIZERS.values() if pkgutil.resolve_name(r.class_path) is kind)
    return kind, next(known, None)


def _new_probe(kind: OptimizerClass, options: Any, settings: Any, *layout: Any) -> Probe:
    return Probe(kind, dict(options), dict(settings), *layout)


# A check makes the same optimizer dozens of times.
_earlier_probe = lru_cache(maxsize=64)(_new_probe)


@dataclass(frozen=True)
class Choice:
    """`options` are the class's keywords, and `adamw` the settings of what Muon leaves to AdamW."""

    kind: OptimizerClass
    rule: OptimizerRule | None
    family: str | None
    options: Group
    adamw: Group
    device: torch.device
    beside_adamw: bool = False
    """The class steps matrices only."""
    flags_muon: bool = False
    """The class has an Adam of its own, and needs `use_muon` in each group."""
    _probes: dict[str, Probe] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_probes": {}}

    def _probe(self, settings: Group, layout: Shape, stacked: bool = False) -> Probe:
        if not takes_keywords(self.kind):
            settings = self.options | settings
        place = layout, stacked, self.device
        arguments = self.kind, tuple(self.options.items()), tuple(settings.items()), *place
        try:
            return _earlier_probe(*arguments)
        except TypeError:  # a setting is a list
            return self._probes.setdefault(repr(arguments), _new_probe(*arguments))

    def _kind_on(self, layout: Shape, settings: Group) -> str | None:
        """Return the class's kind of step on such a tensor, or None if it fails there."""
        with suppress(Exception):
            return self._probe(settings, layout).kind
        return None

    def split_for(self, given: Sequence[Group], *, partial: bool) -> "Choice":
        """Find out whether the class leaves some tensors to Adam, under the groups' settings."""
        choice = self
        if self.rule is None:
            on_matrices = {self._kind_on(_MATRIX, settings) for settings in given}
            if on_matrices == {None} and not any("use_muon" in settings for settings in given):
                flagged = self._kind_on(_MATRIX, given[0] | {"use_muon": True})
                choice = replace(self, flags_muon=flagged == "orthogonalized")
            elif "orthogonalized" in on_matrices and not partial:
                steps_vectors = any(self._kind_on(_VECTOR, settings) for settings in given)
                choice = replace(self, beside_adamw=not steps_vectors)
        if self.adamw and not choice.splits:
            raise MupkitError(
                f"adamw= is for the tensors that Muon leaves to AdamW, and {name_of(self.kind)} "
                "leaves none. Give other settings through groups."
            )
        return choice

    @property
    def splits(self) -> bool:
        return self.beside_adamw or self.flags_muon or bool(self.rule and self.rule.group_keys)

    @cached_property
    def _signature_defaults(self) -> Group:
        parameters = inspect.signature(self.kind).parameters
        return {
            key: parameters[key].default for key in ("eps", "weight_decay") if key in parameters
        }

    def _by_table(
        self, plan: Plan, name: str, settings: Group, rule: OptimizerRule
    ) -> tuple[Group, TensorRule]:
        base = self._signature_defaults | self.options | settings
        tensor_rule = plan.tensor_rule(name, rule, base)
        if self.kind in _L2_DECAY:
            is_coupled = not base.get("decoupled_weight_decay")
            tensor_rule = tensor_rule._replace(coupled_decay=is_coupled)
        return base, tensor_rule

    def _by_probe(
        self, plan: Plan, name: str, settings: Group, warn: Callable[[str, str], None]
    ) -> tuple[Group, TensorRule]:
        tensor = plan.tensors[name]
        title = name_of(self.kind)
        probe = self._probe(settings, layout_of(tensor), tensor.is_stack)
        try:
            # A keyword that the class keeps out of its groups may be no plain data.
            kept = {*self.options, *EPS_KEYS, "weight_decay"} & probe.defaults.keys()
            base = {key: probe.defaults[key] for key in sorted(kept)} | settings
            decays = bool(base.get("weight_decay"))
            rule = measured_rule(probe, plan, name, decays=decays)
        except Exception as error:
            why = str(error) if isinstance(error, NoRuleError) else describe(error)
            if self.family not in ("adam", "sgd"):
                raise _refusal(title, name, why, isinstance(error, NoRuleError)) from error
            warn(f"family={self.family!r} is taken on trust for {title} on {{}} ({why}).", name)
            rule_name = "adamw" if self.family == "adam" else self.family
            return self._by_table(plan, name, settings, OPTIMIZERS[rule_name])
        is_adam_part = self.family == "muon" and probe.kind == "sign-like"
        if self.family and probe.kind != _FAMILIES[self.family] and not is_adam_part:
            warn(self._contradiction(probe.kind), name)
        if rule.caveat:
            warn(f"Under {title}, {rule.caveat}", name)
        return base, rule

    def _contradiction(self, kind: str) -> str:
        return (
            f"family={self.family!r} is wrong for {name_of(self.kind)}: its step on {{}} is "
            f"{kind}, and gets the rule for that. Leave family out."
        )

    def for_tensor(
        self, plan: Plan, name: str, settings: Group, warn: Callable[[str, str], None]
    ) -> tuple[Group, TensorRule]:
        """Return a tensor's base settings and rule.

        `warn` takes a message with `{}`, and a name.
        """
        tensor, keys = plan.tensors[name], {}
        if self.splits:
            use_muon = takes_muon(tensor.role, tensor.shape) and settings.get("use_muon", True)
            keys = {"use_muon": bool(use_muon)}
            settings = settings | keys if use_muon else self.adamw | settings | keys
            if not use_muon and self.beside_adamw:
                shared = {k: self.options[k] for k in ("lr", "weight_decay") if k in self.options}
                rule = plan.tensor_rule(name, OPTIMIZERS["adamw"], {})
                return _ADAMW_DEFAULTS | shared | settings, rule._replace(keys=keys)
        if self.rule is None:
            base, rule = self._by_probe(plan, name, settings, warn)
        else:
            if self.family not in (None, self.rule.family):
                warn(self._contradiction(_FAMILIES.get(self.rule.family, "its own")), name)
            by_table = self.rule if keys.get("use_muon", True) else OPTIMIZERS["adamw"]
            base, rule = self._by_table(plan, name, settings, by_table)
        return base, rule._replace(keys=keys | rule.keys)

    def build(self, groups: list[Group]) -> Optimizer:
        if self.beside_adamw:
            if not any(group["use_muon"] for group in groups):
                raise MupkitError(
                    f"The model has no hidden matrix for {name_of(self.kind)} to step."
                )
            return BesideAdamW(groups, self.kind, self.options)
        return construct(self.kind, groups, self.options)


def _refusal(title: str, name: str, why: str, has_stepped: bool) -> MupkitError:
    if has_stepped:
        return MupkitError(f"No muP rule is known for {title} on {name}: {why}.")
    return MupkitError(
        f"{title} could not take a step on a tensor like {name}, so its rule is unknown ({why}). "
        "Give it the keys that it needs through groups; 'muon' takes experts and convolutions. If "
        "it needs more than gradients, state its rule: family='adam' if its step ignores the "
        "gradient's size, or 'sgd' if it is proportional to it."
    )


def choose(
    optimizer: OptimizerKind, family: str | None, options: Group, adamw: Group, device: torch.device
) -> Choice:
    if family not in (None, *_FAMILIES):
        raise MupkitError(f"family must be one of {', '.join(_FAMILIES)}, not {family!r}.")
    if unknown := adamw.keys() - {"lr", *_ADAMW_DEFAULTS}:
        raise MupkitError(f"adamw= takes lr, {', '.join(_ADAMW_DEFAULTS)}; not {min(unknown)}.")
    if optimizer is torch.optim.Muon:
        # That class steps nothing but plain matrices, and its eps is Newton-Schulz's.
        optimizer = "muon"
        options = {"ns_eps" if key == "eps" else key: value for key, value in options.items()}
    kind, rule = resolve(optimizer)
    return Choice(kind, rule, family, options, adamw, device)
