"""Give AdamW the tensors that someone else's Muon does not take."""

from collections.abc import Callable
from typing import Any

import torch

from mupkit.scaling.optim.construct import Group, OptimizerClass, construct
from mupkit.scaling.runtime.muon import closure_loss, step_adamw


class BesideAdamW(torch.optim.Optimizer):
    """Groups with `use_muon` go to a class that steps matrices only, and the others to AdamW."""

    def __init__(self, groups: list[Group], kind: OptimizerClass, options: Group) -> None:
        muon = construct(kind, [group for group in groups if group["use_muon"]], options)
        # Kept as its attributes, since a copy of an optimizer drops those of its own class.
        self.muon = type(muon), vars(muon)
        others = [group for group in groups if not group["use_muon"]]
        super().__init__([*muon.param_groups, *others], {"lr": options["lr"]})
        self.state = muon.state

    def add_param_group(self, param_group: Group) -> None:
        if param_group.get("use_muon"):
            param_group |= self.muon[1]["defaults"] | param_group
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"muon": self.muon}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure_loss(closure)
        groups = [group for group in self.param_groups if group["params"]]
        muon = object.__new__(self.muon[0])
        muon.__dict__ = self.muon[1]
        muon.param_groups = [group for group in groups if group["use_muon"]]
        muon.state = self.state
        muon.step()
        for group in groups:
            if not group["use_muon"]:
                step_adamw(group, self.state)
        return loss
