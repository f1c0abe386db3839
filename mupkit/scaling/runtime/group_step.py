"""The scaled step of `make_optimizer`, whose groups hold their own factors.

A group's `lr` is divided by its `width_mult`. Its `mup` entry holds the `factors` on its other
settings, its `origin` among the caller's own groups, and any `frozen` tensors that it carries.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from mupkit.errors import MupkitError
from mupkit.scaling.runtime.step import ScaledStep


def stepped_settings(group: dict[str, Any], *, is_divided: bool = False) -> dict[str, Any]:
    """Return the settings that differ during a step. A scheduler may have divided `lr` already."""
    factors = group.get("mup", {}).get("factors", {})
    settings = {key: group[key] * factor for key, factor in factors.items() if factor != 1}
    if group.get("width_mult", 1) != 1 and not is_divided:
        settings["lr"] = group["lr"] / group["width_mult"]
    return settings


def _all_equal(values: Sequence[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=1e-6)


def _looks_divided(groups: Sequence[dict[str, Any]]) -> bool:
    """Whether each `lr` is one value, or one multiple of its base, over its `width_mult`."""
    values = [float(group["lr"]) * group["width_mult"] for group in groups]
    multiples = [value / (group["base_lr"] or 1) for value, group in zip(values, groups)]
    return _all_equal(values) or _all_equal(multiples)


def _splits_a_group(groups: Sequence[dict[str, Any]]) -> bool:
    """Whether muP gave two values of `width_mult` to what the caller made one group of."""
    parts = {(group.get("mup", {}).get("origin"), group["width_mult"]) for group in groups}
    return len(parts) > len({origin for origin, _ in parts})


def frozen_members(group: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Return the tensors that were frozen when the group was made, each with its own settings."""
    frozen = group.get("mup", {}).get("frozen")
    if not frozen or len(group["params"]) != group["mup"]["trainable"] + len(frozen):
        return []  # ZeRO has flattened the group
    return list(zip(group["params"][-len(frozen) :], frozen))


def _differences(group: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    def differs(key: str) -> bool:
        ours = group[key]
        theirs = other.get(key)
        return ours is not theirs and (torch.is_tensor(ours) or ours != theirs)

    return {key: group[key] for key in group if key not in ("params", "lr", "mup") and differs(key)}


def carry_frozen(groups: Sequence[dict[str, Any]], frozen: Sequence[dict[str, Any]]) -> None:
    """Append each group of frozen tensors to the trainable group that is most like it.

    ZeRO fails on a group that is all frozen, and schedulers and stored states count the groups.
    """

    def stepped(group: dict[str, Any]) -> dict[str, Any]:
        return {**group, **stepped_settings(group)}

    for group in (*groups, *frozen):
        group["base_lr"] = float(group["lr"])
    for group in frozen:
        carrier = min(groups, key=lambda other: len(_differences(stepped(group), stepped(other))))
        centers = {key: 0.0 for key in carrier if key.endswith("_center") and key not in group}
        settings = {**_differences(group, carrier), **centers, "mup": group["mup"]}
        carrier["mup"].setdefault("trainable", len(carrier["params"]))
        carrier["mup"].setdefault("frozen", []).extend([settings] * len(group["params"]))
        carrier["params"] += group["params"]


def unfrozen_groups(carrier: dict[str, Any], *, is_divided: bool = False) -> list[dict[str, Any]]:
    """Return groups for the carried tensors that now train. They follow the carrier's schedule."""
    groups: dict[int, dict[str, Any]] = {}
    for tensor, settings in frozen_members(carrier):
        if tensor.requires_grad:
            group = groups.setdefault(id(settings), {**carrier, **settings, "params": []})
            group["params"].append(tensor)
    for group in groups.values():
        if carrier["base_lr"]:
            group["lr"] = carrier["lr"] * (group["base_lr"] / carrier["base_lr"])
        if is_divided:
            group["lr"] = group["lr"] * carrier["width_mult"] / group["width_mult"]
    return list(groups.values())


class GroupStep(ScaledStep):
    """Scales one optimizer's groups while it steps.

    `scheduler_divides` says whether the scheduler writes lr / width_mult, as GPT-NeoX's does. If it
    is None, the first learning rates that are written decide.
    """

    def __init__(self, scheduler_divides: bool | None = None) -> None:
        self.stated = self._divides = scheduler_divides
        self._groups: list[dict[str, Any]] = []
        self._lrs: list[float] = []
        self._tensor_reads = 0
        self._undo: list[tuple[dict[str, Any], str, Any, Any]] = []
        self._added, self.is_stepping = 0, False

    def install(self, optimizer: Any) -> Any:
        """Start on an optimizer whose groups hold the base settings, and return it."""
        for group in optimizer.param_groups:
            group.setdefault("base_lr", float(group["lr"]))
            if self.stated:
                group["lr"] = group["lr"] / group["width_mult"]
        self.reset(optimizer)
        return self.attach(optimizer)

    def attach(self, optimizer: Any) -> Any:
        optimizer.mup_step = self
        self.keep_in_copies(optimizer)
        return super().attach(optimizer)

    def reset(self, optimizer: Any) -> None:
        """Forget the scheduler, whose work is not in these groups."""
        self._groups, self._divides, self._tensor_reads = optimizer.param_groups, self.stated, 0
        self.skip_written()

    def skip_written(self, key: str = "lr") -> None:
        """Take these values for mupkit's own, which show nothing of any scheduler."""
        self._lrs = [float(group[key]) for group in self._groups if "width_mult" in group]

    def _all_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        """Return the scaled groups. ZeRO shows `step` one at a time, and a load replaces them."""
        shown = optimizer.param_groups
        if shown and not any(group is shown[0] for group in self._groups):
            for loaded, earlier in zip(shown, self._groups):
                if "width_mult" in earlier and "width_mult" not in loaded:  # a plain state
                    loaded.update({k: earlier[k] for k in ("width_mult", "base_lr", "mup")})
            self._groups = shown
        return [group for group in self._groups if "width_mult" in group]

    def is_divided(self, optimizer: Any) -> bool:
        """Whether the scheduler has divided each group's `lr` by its `width_mult`."""
        groups = self._all_groups(optimizer)
        self._tensor_reads += any(torch.is_tensor(group["lr"]) for group in groups)
        # Each read of a tensor waits for the device. A warm-up may hold the first two at zero.
        if self.stated is None and self._tensor_reads <= 3:
            lrs = [float(group["lr"]) for group in groups]
            earlier = self._lrs
            self._lrs = lrs
            if lrs != earlier:
                self._read_scheduler([group for group, lr in zip(groups, lrs) if lr > 0])
        return bool(self._divides)

    def _read_scheduler(self, groups: Sequence[dict[str, Any]]) -> None:
        """Decide from the written rates whether the scheduler divides them.

        Only a division by `width_mult` can tell apart the parts of the caller's own group.
        """
        if all(group["width_mult"] == 1 for group in groups):
            return
        divides = _looks_divided(groups)
        is_proven = not divides or _splits_a_group(groups)
        # torch's schedulers leave this key. They multiply, and two groups may cross by chance.
        is_torch = all("initial_lr" in group for group in groups)
        if self._divides is None and (is_proven or is_torch):
            self._divides = divides and is_proven
        elif self._divides is None or (is_proven and divides != self._divides and not is_torch):
            raise MupkitError(
                "The learning rates do not show whether the scheduler divides each by its group's "
                "width_mult, as GPT-NeoX's does. Pass scheduler_divides=True or False to "
                "make_optimizer."
            )

    def _set(self, group: dict[str, Any], key: str, value: Any) -> None:
        self._undo.append((group, key, group[key], value))
        group[key] = value

    def settings(self, optimizer: Any, group: dict[str, Any], is_divided: bool) -> dict[str, Any]:
        return stepped_settings(group, is_divided=is_divided)

    def scale(self, optimizer: Any) -> None:
        self.restore(optimizer)
        is_divided = self.is_divided(optimizer)
        added = []
        for carrier in filter(frozen_members, optimizer.param_groups):
            added += unfrozen_groups(carrier, is_divided=is_divided)
            self._set(carrier, "params", carrier["params"][: carrier["mup"]["trainable"]])
        optimizer.param_groups += added
        self._added = len(added)
        self.is_stepping = True
        for group in optimizer.param_groups:
            for key, value in self.settings(optimizer, group, is_divided).items():
                self._set(group, key, value)

    def restore(self, optimizer: Any) -> None:
        for group, key, before, during in reversed(self._undo):
            if group[key] is during:
                group[key] = before
        if self._added:
            del optimizer.param_groups[-self._added :]
        self._undo, self._added, self.is_stepping = [], 0, False
