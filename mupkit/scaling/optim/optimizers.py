"""Make an optimizer whose groups hold the base model's settings, under the scaled step."""

import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.scaling.model import guarding
from mupkit.scaling.model.matching import match_plan
from mupkit.scaling.model.patch import patched_root
from mupkit.scaling.optim import state_dict
from mupkit.scaling.optim.choice import OptimizerKind
from mupkit.scaling.optim.construct import OWN_KEYS, Group
from mupkit.scaling.optim.groups import (
    DECAY_CENTER,
    L2_CENTER,
    TUNED_LR,
    Grouper,
    Listed,
    group_model,
    listed,
)
from mupkit.scaling.runtime.group_step import (
    GroupStep,
    carry_frozen,
    frozen_members,
    unfrozen_groups,
)


class _Source:
    """Where an optimizer's groups came from. A pickle leaves it out, or it would hold the model."""

    def __init__(self, model: nn.Module | None = None, grouper: Grouper | None = None) -> None:
        self._model = None if model is None else weakref.ref(model)
        self.grouper = grouper

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Source":
        return _Source(memo.get(id(self.model)), self.grouper)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Source, ()

    def split(self, given: Listed) -> list[Group]:
        """Split an added group into groups that hold the base model's `lr`."""
        if "width_mult" in given.settings:  # from param_groups
            lr = given.settings.get(TUNED_LR, given.settings["lr"] * given.settings["width_mult"])
            return [given.settings | {"params": given.parameters, "lr": lr}]
        if self.model is None or self.grouper is None:
            raise MupkitError(
                "This optimizer was copied or loaded apart from its model, so it cannot scale a "
                "new group. Add those of mupkit.param_groups(model, groups=..., partial=True)."
            )
        matched = match_plan(self.model)
        known = set(matched.parameters.values())
        planned = [parameter for parameter in given.parameters if parameter in known]
        groups = self.grouper.split(matched, [Listed(planned, given.settings)])
        if others := [parameter for parameter in given.parameters if parameter not in known]:
            message = f"The plan lacks {len(others)} of the added tensors, which are not scaled."
            warnings.warn(message, MupkitWarning, stacklevel=3)
            groups.append(given.settings | {"params": others, "width_mult": 1.0})
        return groups


def _release(optimizer: Optimizer, tensors: Collection[Tensor]) -> None:
    """Take frozen tensors out of the groups that carry them."""
    for group in filter(frozen_members, optimizer.param_groups):
        kept = [member for member in frozen_members(group) if member[0] not in tensors]
        group["params"] = group["params"][: group["mup"]["trainable"]] + [p for p, _ in kept]
        group["mup"]["frozen"] = [settings for _, settings in kept]


def _centered(optimizer: Optimizer, key: str) -> Iterator[tuple[Group, Tensor]]:
    groups = (group for group in optimizer.param_groups if group.get(key))
    return ((group, p) for group in groups for p in group["params"] if p.grad is not None)


class PlannedStep(GroupStep):
    """The scaled step, with what only the library has: added groups, stored states and centers."""

    def __init__(
        self, scheduler_divides: bool | None = None, source: _Source | None = None
    ) -> None:
        super().__init__(scheduler_divides)
        self.source = source or _Source()

    def attach(self, optimizer: Any) -> Any:
        optimizer.register_state_dict_post_hook(partial(state_dict.on_save, self))
        optimizer.register_load_state_dict_pre_hook(partial(state_dict.on_load, self))
        optimizer.register_load_state_dict_post_hook(self.reset)
        self.stand_in(optimizer, "add_param_group", self.add_param_group)
        return super().attach(optimizer)

    def add_param_group(self, optimizer: Optimizer, param_group: Group) -> None:
        given = listed(param_group)
        is_divided = self.is_divided(optimizer)
        groups = self.source.split(given)
        new = set(given.parameters)
        carried = {p for group in optimizer.param_groups for p, _ in frozen_members(group)}
        if any(new.intersection(group["params"]) - carried for group in optimizer.param_groups):
            raise MupkitError("add_param_group lists a tensor that this optimizer steps already.")
        _release(optimizer, new)
        origin = -len(optimizer.param_groups)  # unlike that of any group so far
        for group in groups:
            plain = {key: value for key, value in group.items() if key not in OWN_KEYS}
            type(optimizer).add_param_group(optimizer, plain)
            added = optimizer.param_groups[-1]
            added |= {key: group[key] for key in OWN_KEYS if key in group}
            added |= {
                "base_lr": float(added["lr"]),
                "mup": added.get("mup", {}) | {"origin": origin},
            }
            if is_divided:
                added["lr"] = added["lr"] / added["width_mult"]
        self.skip_written()

    def settings(self, optimizer: Any, group: Group, is_divided: bool) -> Group:
        """Return a group's settings during the step.

        torch's Adafactor steps by min(lr, t^-1/2), so a divided `lr` would escape the cap.
        """
        settings = super().settings(optimizer, group, is_divided)
        if isinstance(optimizer, torch.optim.Adafactor) and group.get("width_mult", 1) != 1:
            states = (optimizer.state[p] for p in group["params"] if p in optimizer.state)
            cap = (float(next((state["step"] for state in states if state), 0)) + 1) ** -0.5
            stepped = group | settings
            if (excess := float(stepped["lr"]) * group["width_mult"] / cap) > 1:
                settings["lr"] = cap / group["width_mult"]
                settings["weight_decay"] = stepped["weight_decay"] * excess
        return settings

    @torch.no_grad()
    def before_update(self, optimizer: Any) -> None:
        """Shift the gradients, so that the optimizer's `decay * w` is `decay * (w - center)`."""
        for group, parameter in _centered(optimizer, L2_CENTER):
            assert parameter.grad is not None
            parameter.grad.sub_(group["weight_decay"] * group[L2_CENTER])

    @torch.no_grad()
    def after_step(self, optimizer: Any, *_: Any) -> None:
        """Add the center's part of decoupled decay, while the groups are still scaled."""
        for group, parameter in _centered(optimizer, DECAY_CENTER):
            parameter.add_(group["lr"] * group["weight_decay"] * group[DECAY_CENTER])
        super().after_step(optimizer)


def scale_steps(
    optimizer: Optimizer, model: nn.Module, grouper: Grouper, scheduler_divides: bool | None
) -> Optimizer:
    """Put the scaled step on an optimizer of the grouper's groups."""
    root = patched_root(model)
    PlannedStep(scheduler_divides, _Source(root, grouper)).install(optimizer)
    guarding.follow(root, optimizer)
    return optimizer


def is_scaled(optimizer: Optimizer) -> bool:
    return "mup_step" in vars(optimizer)


def regroup_frozen(optimizer: Any) -> None:
    """Drop what is frozen, and give what was unfrozen groups of its own, before ZeRO flattens."""
    groups = optimizer.param_groups
    is_divided = optimizer.mup_step.is_divided(optimizer)
    unfrozen = [own for group in groups for own in unfrozen_groups(group, is_divided=is_divided)]
    _release(optimizer, {tensor for group in groups for tensor, _ in frozen_members(group)})
    groups += unfrozen
    optimizer.mup_step.skip_written()


def make_optimizer(
    model: nn.Module,
    optimizer: OptimizerKind = "adamw",
    lr: float = 1e-3,
    *,
    family: str | None = None,
    groups: Iterable[Group] | None = None,
    no_decay: Sequence[str] = (),
    decay_exponent: float = 1.0,
    scale_eps: bool = True,
    adamw: Mapping[str, Any] | None = None,
    partial: bool = False,
    scheduler_divides: bool | None = None,
    **options: Any,
) -> Optimizer:
    """Make an optimizer for a patched model, given the settings tuned at the base width.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped or sharded.
        optimizer: "adamw", "adam", "sgd", "muon", or any optimizer class. A class takes a few steps
            on made-up tensors, and its rule follows from them. A Muon that steps matrices only
            gets the hidden ones, and AdamW the rest.
        lr: The base model's learning rate.
        family: "adam" or "sgd": the rule for a class that cannot be tried in that way.
        groups: Your own parameter groups. Each is split further and keeps its settings.
        no_decay: Name patterns of parameters that take no weight decay.
        decay_exponent: Decay is multiplied by `width_mult` to this power.
        scale_eps: Shrink Adam's eps along with the gradients. `mup` does not.
        adamw: `lr`, `weight_decay`, `betas` or `eps` for the tensors that Muon leaves to AdamW.
        partial: Let `groups` leave tensors out, for another optimizer to step.
        scheduler_divides: Whether your scheduler writes lr / width_mult, as GPT-NeoX's does. By
            default the groups' learning rates show it, and `step()` raises if they do not.
        **options: Passed to the optimizer, as `weight_decay`, `betas` or `momentum`.

    Returns:
        The optimizer. Its groups hold the base model's `lr`, decay and eps. muP's factors apply
        only during the update, so a scheduler may write one value into all groups.

    Raises:
        MupkitError: If the model has no plan, the optimizer or a tensor has no rule, or `groups`
            leaves out a trainable tensor.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> optimizer = mupkit.make_optimizer(model, "adamw", lr=0.004, weight_decay=0.1)
        >>> sorted({(group["lr"], group["width_mult"]) for group in optimizer.param_groups})
        [(0.004, 1.0), (0.004, 4.0)]
    """
    grouped = group_model(
        model,
        optimizer,
        lr=lr,
        family=family,
        groups=groups,
        no_decay=no_decay,
        decay_exponent=decay_exponent,
        scale_eps=scale_eps,
        adamw=adamw,
        partial=partial,
        **options,
    )
    made = grouped.grouper.choice.build(grouped.groups)
    carry_frozen(made.param_groups, grouped.frozen())
    return scale_steps(made, model, grouped.grouper, scheduler_divides)
