"""Follow the learning rates of someone else's loop, and audit its schedulers on copies."""

import gc
import math
from array import array
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Number
from types import FunctionType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mupkit.check.observe.schedule_audit import audit_schedule, end_of_warmup
from mupkit.check.records import Schedule
from mupkit.check.watch.optimizer_copy import copy_attributes, copy_optimizer
from mupkit.check.watch.steps import OptimizerStep
from mupkit.trace.state import forked_rng
from mupkit.util import compat


def _is_plain(value: Any, above: tuple[int, ...] = ()) -> bool:
    """Whether a value is a setting: a number, a text, a function, or a container of those."""
    if id(value) in above:
        return True
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_plain(item, (*above, id(value))) for item in items)
    is_array = type(value).__name__ == "ndarray"
    return value is None or is_array or isinstance(value, Number | str | FunctionType | partial)


def _is_scheduler(item: Any) -> bool:
    """Whether it holds only settings beside its optimizer, unlike a trainer with a `step`."""
    settings = (value for key, value in vars(item).items() if key != "optimizer")
    return isinstance(item, LRScheduler) or all(map(_is_plain, settings))


def _holders(optimizer: Any) -> list[Any]:
    """Return the objects with a `step` that hold the optimizer, or a framework's wrapper of it."""
    referrers = gc.get_referrers(optimizer)
    dicts = [item for item in referrers if type(item) is dict]
    if dicts:
        referrers += gc.get_referrers(*dicts)
    holders = {}
    for item in referrers:
        if (
            hasattr(type(item), "step")
            and getattr(item, "__dict__", {}).get("optimizer") is optimizer
        ):
            holders[id(item)] = item
            if hasattr(item, "param_groups"):
                holders |= {id(outer): outer for outer in _holders(item)}
    return list(holders.values())


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    """Return an optimizer's schedulers, without the parts of a chained one."""
    found = [item for item in _holders(optimizer) if _is_scheduler(item)]
    parts = {id(part) for item in found for part in compat.chained_schedulers(item)[0]}
    return [item for item in found if id(item) not in parts]


class LearningRates:
    """One optimizer's learning rates: those seen, and what its schedulers have in store."""

    def __init__(self, step: OptimizerStep, audit: bool, steps: int | None, built: float) -> None:
        """`steps` is the length to audit, and `built` the highest rate before any schedule."""
        self.seen: list[list[float]] = []
        self._built = built
        self.audit = self._audit(step, steps) if audit else None

    @staticmethod
    def _audit(step: OptimizerStep, steps: int | None) -> Schedule | None:
        """Run copies of the schedulers. Return None if there is none, or one cannot run alone."""
        if not (schedulers := _schedulers_of(step.optimizer)):
            return None
        duplicate, memo = copy_optimizer(step, {})
        memo |= {id(scheduler.optimizer): duplicate for scheduler in schedulers}
        with forked_rng(), ExitStack() as stack, suppress(Exception):
            # A scheduler may reach the real groups through a closure, which is not copied.
            for group in step.optimizer.param_groups:
                stack.callback(group.update, dict(group))
            copies = [object.__new__(type(scheduler)) for scheduler in schedulers]
            for scheduler, copied in zip(schedulers, copies, strict=True):
                vars(copied).update(copy_attributes(vars(scheduler), memo))
            audit = audit_schedule(duplicate.param_groups, copies, steps)
            writes = any(len(set(series)) > 1 for series in audit.lrs)
            return audit if writes or isinstance(schedulers[0], LRScheduler) else None
        return None

    @property
    def confirmed_audit(self) -> Schedule | None:
        """The audit, if it foretold all that was seen. The loop may step at a pace of its own."""
        if self.audit is None:
            return None
        close = partial(math.isclose, rel_tol=1e-6)
        for seen in self.seen:
            if not any(all(map(close, row, seen)) for row in zip(*self.audit.lrs, strict=True)):
                return None
        return self.audit

    @property
    def warming_up(self) -> bool:
        tops = [max(row) for row in self.seen]
        audit = self.confirmed_audit
        return max(tops) > tops[0] or (audit is not None and end_of_warmup(audit) > 0)

    @property
    def first_over_peak(self) -> float:
        """The first rate above zero over the highest that is known. A loop's own may come later."""
        tops = [top for row in self.seen if (top := max(row))]
        if not tops:
            return 1.0
        if audit := self.confirmed_audit:
            return tops[0] / max(map(max, audit.lrs))
        return tops[0] / max(*tops, self._built if self.warming_up else 0.0)


def joint_schedule(optimizers: list[LearningRates], boost: float) -> Schedule | None:
    """Return all groups' rates, in order. `boost` keeps a warm-up from looking negligible."""
    audits = [rates.confirmed_audit for rates in optimizers]
    if all(audits):
        whole = [audit for audit in audits if audit]
        length = min(audit.steps for audit in whole) + 1
        lrs = [series[:length] for audit in whole for series in audit.lrs]
        stated = max(filter(None, (audit.stated_steps for audit in whole)), default=None)
        return Schedule(lrs=tuple(lrs), stated_steps=stated)
    return seen_schedule(optimizers, boost)


def seen_schedule(optimizers: list[LearningRates], boost: float) -> Schedule | None:
    """Return the rates of the steps that were seen, if there were two."""
    length = min(len(rates.seen) for rates in optimizers)
    if length < 2:
        return None
    groups = (series for rates in optimizers for series in zip(*rates.seen[:length], strict=False))
    lrs = tuple(array("d", (lr * boost for lr in series)) for series in groups)
    return Schedule(lrs=lrs, audited=False)
