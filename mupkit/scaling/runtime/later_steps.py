"""What stays with an optimizer once the guard has left, for faults that show only later.

It logs each once. To raise would lose all since the last checkpoint, perhaps at the last step.
"""

from __future__ import annotations

import functools
from typing import Any, Mapping

import torch
from torch import Tensor

from mupkit.scaling.runtime.clipping import LaterClipping
from mupkit.scaling.runtime.rates import Stepper
from mupkit.scaling.runtime.ratios import TELLING, near, times_applied
from mupkit.scaling.runtime.updates import log

Group = dict[str, Any]
_FAULTS = {
    "lr": "The scheduler no longer keeps the ratio of the groups' learning rates, as at a minimum "
    "that all of them share",
    "weight_decay": "The scheduler has written one weight decay into groups that muP scales apart",
}


class _Schedule:
    """Holds the groups of `param_groups` to their ratios, at every step."""

    def __init__(self) -> None:
        self._groups: dict[float, dict[tuple[float, float], Group]] = {}
        """By the user's own rate, one of each kind. ZeRO shows a step only one at a time."""
        self._were_right: set[tuple[float, ...]] = set()
        self._logged: set[str] = set()

    def __call__(self, optimizer: Any, *_: Any) -> None:
        if len(optimizer.param_groups) > 1:
            self._groups = {}
        for group in optimizer.param_groups:
            # Reading a tensor would wait for the device.
            if "width_mult" in group and isinstance(group.get("lr"), float):
                kinds = self._groups.setdefault(Stepper("", group, False, 0.0).own_scale, {})
                kinds[group["width_mult"], group.get("wd_mult") or 0.0] = group
        for own_scale, kinds in self._groups.items():
            first = min(kinds, key=lambda kind: (not kind[1], kind))  # one that decays, if any does
            for kind, group in kinds.items():
                if not near(kind[0], first[0], TELLING):
                    self._compare((own_scale, *first, *kind), kinds[first], group)

    def _compare(self, pair: tuple[float, ...], first: Group, second: Group) -> None:
        if first["lr"] > 0 and second["lr"] > 0:
            planned = first["width_mult"] / second["width_mult"]
            if times_applied(second["lr"] / first["lr"], planned) == 1:
                self._were_right.add(pair)
            elif pair in self._were_right:
                self._log("lr")
        mults = first.get("wd_mult"), second.get("wd_mult")
        are_apart = all(mults) and not near(first["wd_mult"], second["wd_mult"], TELLING)
        if are_apart and first.get("weight_decay", 0) == second.get("weight_decay", 0) != 0:
            self._log("weight_decay")

    def _log(self, key: str) -> None:
        if key not in self._logged:
            self._logged.add(key)
            log.warning(
                "%s, so from this step on the run is not muP. Multiply each group's own value, or "
                "use mupkit.make_optimizer, which takes any scheduler.",
                _FAULTS[key],
            )


def _look_at_clipping(test: LaterClipping, absorbed: Mapping[Tensor, float], *_: Any) -> None:
    if test.is_due() and (fault := test.look(absorbed)):
        log.warning(fault)


def watch_schedule(optimizer: Any) -> None:
    """Stay with an optimizer of `param_groups`. No scheduler can undo the scaled step."""
    has_our_groups = any("width_mult" in group for group in optimizer.param_groups)
    if has_our_groups and not hasattr(optimizer, "mup_step"):
        optimizer.register_step_post_hook(torch.compiler.disable(_Schedule().__call__))


def watch_clipping(optimizer: Any, absorbed: Mapping[Tensor, float], advice: str) -> None:
    """Stay with an optimizer that steps a folded model as SGD does."""
    hook = functools.partial(_look_at_clipping, LaterClipping(advice), absorbed)
    optimizer.register_step_post_hook(torch.compiler.disable(hook))
