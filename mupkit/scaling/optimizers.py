"""Optimizers whose per-group learning rates survive any scheduler.

A group's `lr` always holds the base model's, which is what schedulers read and write. It is
divided by the group's `width_mult` only while `step()` runs.
"""

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.compat import step_pre_hooks
from mupkit.scaling.fresh_init import examine_at_first_step
from mupkit.scaling.groups import (
    DECAY_CENTER,
    L2_CENTER,
    Group,
    OptimizerKind,
    base_lr_groups,
    resolve,
)


def _uniform(values: list[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)


class _DivideDuringStep:
    def __init__(self, optimizer: Optimizer) -> None:
        self.changed: list[tuple[Group, Any, Any]] = []
        self.watch(optimizer)

    def watch(self, optimizer: Optimizer) -> None:
        # ZeRO shows `step` one group at a time, and loading a checkpoint replaces the dicts.
        self.groups = list(optimizer.param_groups)

    def scheduler_divides(self) -> bool:
        """GPT-NeoX's scheduler writes `lr / width_mult` itself; that must not happen twice."""
        groups = [g for g in self.groups if g.get("base_lr") and "width_mult" in g]
        divided = _uniform([float(g["lr"]) * g["width_mult"] for g in groups])
        as_built = _uniform([float(g["lr"]) / g["base_lr"] for g in groups])
        return divided and not as_built and not _uniform([g["width_mult"] for g in groups])

    def divide(self, optimizer: Optimizer, *_: Any) -> None:
        self.restore()  # a step that raised never reached its post-hook
        if not self.scheduler_divides():
            for group in optimizer.param_groups:
                lr = group["lr"]
                group["lr"] = lr / group.get("width_mult", 1.0)
                self.changed.append((group, lr, group["lr"]))

    def restore(self, *_: Any) -> None:
        for group, lr, divided in self.changed:
            if group["lr"] is divided:
                group["lr"] = lr
        self.changed.clear()


def _centered(optimizer: Optimizer, key: str) -> Iterator[tuple[Group, Tensor]]:
    groups = (group for group in optimizer.param_groups if key in group)
    return ((group, p) for group in groups for p in group["params"] if p.grad is not None)


@torch.no_grad()
def _center_l2(optimizer: Optimizer, *_: Any) -> None:
    """With this, the optimizer's `decay * w` comes to `decay * (w - center)`."""
    for group, parameter in _centered(optimizer, L2_CENTER):
        assert parameter.grad is not None
        parameter.grad.sub_(group["weight_decay"] * group[L2_CENTER])


@torch.no_grad()
def _center_decay(optimizer: Optimizer, *_: Any) -> None:
    """The same for decoupled decay, while `lr` is still divided."""
    for group, parameter in _centered(optimizer, DECAY_CENTER):
        parameter.add_(group["lr"] * group["weight_decay"] * group[DECAY_CENTER])


def _rebuild(kind: type[Optimizer], state: dict[str, Any]) -> Optimizer:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(state)
    return divide_during_step(optimizer)


def _reduce(reference: "weakref.ref[Optimizer]", protocol: int) -> tuple[Any, ...]:
    optimizer = reference()
    assert optimizer is not None
    return _rebuild, (type(optimizer), optimizer.__getstate__())


def divide_during_step(optimizer: Optimizer) -> Optimizer:
    """Hook an optimizer whose groups hold base rates. Its class stays, since ZeRO checks it."""
    for group in optimizer.param_groups:
        group.setdefault("base_lr", float(group["lr"]))
    hooks = _DivideDuringStep(optimizer)
    optimizer.register_step_pre_hook(hooks.divide)
    optimizer.register_step_pre_hook(_center_l2)
    optimizer.register_step_post_hook(_center_decay)
    optimizer.register_step_post_hook(hooks.restore)
    optimizer.register_state_dict_pre_hook(hooks.restore)
    optimizer.register_load_state_dict_post_hook(hooks.watch)
    # A copied or pickled optimizer would otherwise lose its hooks, and with them the scaling.
    vars(optimizer)["__reduce_ex__"] = partial(_reduce, weakref.ref(optimizer))
    return optimizer


def _divider(optimizer: Optimizer) -> _DivideDuringStep | None:
    owners = (getattr(hook, "__self__", None) for hook in step_pre_hooks(optimizer))
    return next((owner for owner in owners if isinstance(owner, _DivideDuringStep)), None)


def divides_during_step(optimizer: Optimizer) -> bool:
    return _divider(optimizer) is not None


def lr_divisors(optimizer: Optimizer) -> list[float]:
    """What each group's `lr` will be divided by, in the step that is about to begin."""
    divider = _divider(optimizer)
    divides = divider is not None and not divider.scheduler_divides()
    return [group.get("width_mult", 1.0) if divides else 1.0 for group in optimizer.param_groups]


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
    **options: Any,
) -> Optimizer:
    """Make an optimizer for a patched model, given the settings tuned at the base width.

    Args:
        model: From `parametrize` or `apply_plan`; it may be wrapped or sharded.
        optimizer: "adamw", "adam", "sgd", "muon", or any optimizer class with `family`.
        lr: The base model's learning rate.
        family: "adam" or "sgd", the rule that another optimizer class follows.
        groups: Your own parameter groups. Each is split further and keeps its settings.
        no_decay: Name patterns of parameters that take no weight decay.
        decay_exponent: Decay is multiplied by `width_mult` to this power.
        scale_eps: Shrink Adam's eps along with the gradients. `mup` does not.
        **options: Passed to the optimizer, as `weight_decay`, `betas` or `momentum`.

    Returns:
        The optimizer. Each group's `lr` holds the base value, and is divided by the group's
        `width_mult` only while `step()` runs, so any scheduler is safe.

    Raises:
        MupkitError: If the model has no plan, the optimizer or a tensor has no rule, `groups`
            leaves out a trainable tensor, or a layer was initialized again after the patch.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> model = mupkit.parametrize(build, width=128, base_width=32)
        >>> optimizer = mupkit.make_optimizer(model, "adamw", lr=0.004, weight_decay=0.1)
        >>> sorted({(group["lr"], group["width_mult"]) for group in optimizer.param_groups})
        [(0.004, 1.0), (0.004, 4.0)]
    """
    kind, _ = resolve(optimizer, family)
    refined = base_lr_groups(
        model, optimizer, family, groups, no_decay, decay_exponent, scale_eps, lr=lr, **options
    )
    made = kind(refined, lr=lr, **options)
    examine_at_first_step(model, made)
    return divide_during_step(made)
