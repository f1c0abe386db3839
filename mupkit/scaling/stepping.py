"""The hooks that turn groups of base learning rates into muP's, for the length of a step."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mupkit.scaling import frozen
from mupkit.scaling.construct import Group
from mupkit.scaling.groups import DECAY_CENTER, L2_CENTER
from mupkit.scaling.schedulers import Convention, Written

_TENSOR_READS = 3  # each waits for the device; a warm-up may hold the first two at zero
_STATE_IT = "Pass scheduler_divides=True or False to make_optimizer."
_LR_DOUBT = (
    "mupkit cannot tell whether the scheduler divides each lr by width_mult, as GPT-NeoX's does, "
    f"and takes it that it does not. {_STATE_IT}"
)
_LR_CHANGE = f"The scheduler has started or stopped dividing each lr by width_mult. {_STATE_IT}"
_WRITE_IT = "Multiply the decay by each group's wd_mult."
_DECAY_DOUBT = (
    "weight_decay was written over, and mupkit cannot tell whether that has muP's factor in it. It "
    f"is used as written. {_WRITE_IT}"
)
_DECAY_CHANGE = f"The scheduler has started or stopped scaling weight_decay. {_WRITE_IT}"


def learning_rates(groups: list[Group]) -> list[Written]:
    return [Written(float(g["lr"]), 1 / g["width_mult"], g["base_lr"] or 0.0) for g in groups]


class ScaledSteps:
    """`scheduler_divides` is None if the groups' learning rates are to show it."""

    def __init__(self, optimizer: Optimizer, scheduler_divides: bool | None) -> None:
        self.stated = scheduler_divides
        self._undo: list[tuple[Group, str, Any, Any]] = []
        self._unfrozen: list[Group] = []
        self._known_unfrozen: set[Tensor] = set()
        self._held_elsewhere: set[Tensor] = set()
        self.start(optimizer)

    def start(self, optimizer: Optimizer) -> None:
        """The groups are as mupkit left them, whatever a scheduler did before."""
        self._lr = Convention(bool(self.stated), _LR_DOUBT, _LR_CHANGE)
        self._lr.is_final = self.stated is not None
        self._decay = Convention(True, _DECAY_DOUBT, _DECAY_CHANGE)
        self._tensor_reads = 0
        self.watch(optimizer)

    def watch(self, optimizer: Optimizer) -> None:
        # ZeRO shows `step` one group at a time, and loading a checkpoint replaces the dicts.
        self.groups = [group for group in optimizer.param_groups if "width_mult" in group]
        self._lrs = [group["lr"] for group in self.groups]
        self._decays = [group.get("weight_decay") for group in self.groups]

    def doubt_learning_rates(self) -> None:
        """For a copy, whose groups a scheduler may have written to."""
        self._lrs = [group["base_lr"] for group in self.groups]

    def scheduler_divides(self) -> bool:
        """Whether each group's `lr` is divided by its `width_mult` already."""
        lrs = [group["lr"] for group in self.groups]
        if self._lr.is_final:
            return self._lr.applies
        if any(isinstance(lr, Tensor) for lr in lrs):
            if len(set(map(id, lrs))) == 1:
                return False
            self._tensor_reads += 1
            is_written = self._tensor_reads <= _TENSOR_READS and any(
                not math.isclose(lr.value, lr.base, rel_tol=1e-6)
                for lr in learning_rates(self.groups)
            )
        else:
            is_written = any(isinstance(lr, Tensor) for lr in self._lrs) or lrs != self._lrs
        self._lrs = lrs
        if not is_written:
            return self._lr.applies
        # torch's schedulers leave this key, and multiply each group's own lr.
        is_torch = all("initial_lr" in group for group in self.groups)
        return self._lr.read(learning_rates(self.groups), is_likely=is_torch)

    def scale_written_decay(self) -> None:
        """A scheduler may write the base model's decay into every group."""
        groups = [
            (group, last)
            for group, last in zip(self.groups, self._decays, strict=True)
            if isinstance(group.get("weight_decay"), int | float)
        ]
        rewritten = [group for group, last in groups if group["weight_decay"] != last]
        if any(group.get("decay_mult", 1.0) != 1 for group in rewritten):
            written = [Written(g["weight_decay"], g.get("decay_mult", 1.0), 0.0) for g, _ in groups]
            if not self._decay.read(written):
                for group in rewritten:
                    group["weight_decay"] *= group.get("decay_mult", 1.0)
        self._decays = [group.get("weight_decay") for group in self.groups]

    def _set(self, group: Group, key: str, value: Any) -> None:
        self._undo.append((group, key, group[key], value))
        group[key] = value

    def _take_out_frozen(self, optimizer: Optimizer, is_divided: bool) -> None:
        hosts = [host for host in optimizer.param_groups if frozen.guests(host)]
        unfrozen = {p for host in hosts for p, _ in frozen.guests(host) if p.requires_grad}
        if new := unfrozen - self._known_unfrozen:
            self._known_unfrozen |= new
            self._held_elsewhere |= frozen.held_elsewhere(optimizer, new)
        for host in hosts:
            for group in frozen.own_groups(host, without=self._held_elsewhere):
                if is_divided:
                    group["lr"] = group["lr"] * host["width_mult"] / group["width_mult"]
                self._unfrozen.append(group)
            self._set(host, "params", host["params"][: host["trainable"]])
        optimizer.param_groups += self._unfrozen

    def _keep_adafactor_uncapped(self, optimizer: Optimizer) -> None:
        """torch's Adafactor steps by min(lr, t^-1/2), so a divided `lr` would escape the cap."""
        for group in optimizer.param_groups:
            states = (optimizer.state[p] for p in group["params"] if p in optimizer.state)
            cap = (float(next((state["step"] for state in states if state), 0)) + 1) ** -0.5
            if group.get("width_mult", 1.0) != 1:
                base_lr = float(group["lr"]) * group["width_mult"]
                if base_lr > cap:
                    self._set(group, "lr", cap / group["width_mult"])
                    self._set(group, "weight_decay", group["weight_decay"] * base_lr / cap)

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.restore(optimizer)
        is_divided = self.scheduler_divides()
        self.scale_written_decay()
        self._take_out_frozen(optimizer, is_divided)
        for group in optimizer.param_groups:
            if not is_divided and group.get("width_mult", 1.0) != 1:
                self._set(group, "lr", group["lr"] / group["width_mult"])
        if isinstance(optimizer, torch.optim.Adafactor):
            self._keep_adafactor_uncapped(optimizer)
        _center_l2(optimizer)

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        _center_decay(optimizer)
        self.restore(optimizer)

    def before_saving(self, optimizer: Optimizer) -> None:
        self.restore(optimizer)
        self.scale_written_decay()

    def restore(self, optimizer: Optimizer) -> None:
        for group, key, before, during in reversed(self._undo):
            if group[key] is during:
                group[key] = before
        if self._unfrozen:
            del optimizer.param_groups[-len(self._unfrozen) :]
        self._undo, self._unfrozen = [], []


def _centered(optimizer: Optimizer, key: str) -> Iterator[tuple[Group, Tensor]]:
    groups = (group for group in optimizer.param_groups if key in group)
    return ((group, p) for group in groups for p in group["params"] if p.grad is not None)


@torch.no_grad()
def _center_l2(optimizer: Optimizer) -> None:
    """With this, the optimizer's `decay * w` comes to `decay * (w - center)`."""
    for group, parameter in _centered(optimizer, L2_CENTER):
        assert parameter.grad is not None
        parameter.grad.sub_(group["weight_decay"] * group[L2_CENTER])


@torch.no_grad()
def _center_decay(optimizer: Optimizer) -> None:
    """The same for decoupled decay, while `lr` is still divided."""
    for group, parameter in _centered(optimizer, DECAY_CENTER):
        parameter.add_(group["lr"] * group["weight_decay"] * group[DECAY_CENTER])
