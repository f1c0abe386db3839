"""Follow the learning rates of someone else's loop, and audit its schedulers on copies."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mupkit import compat
from mupkit.check.observe.schedule import audit_schedule, end_of_warmup
from mupkit.check.records import Schedule
from mupkit.check.watch.copies import copy_attributes, copy_optimizer
from mupkit.check.watch.steps import OptimizerStep
from mupkit.trace.state import forked_rng


def _is_scheduler(item: Any) -> bool:
    """A trainer holds an optimizer and has a `step` too, but it also holds a model or data."""
    if isinstance(item, LRScheduler):
        return True
    if isinstance(item, Optimizer | nn.Module):
        return False
    held = vars(item).values()
    return not any(isinstance(value, nn.Module | Tensor | Iterator) for value in held)


def _schedulers_of(optimizer: Any) -> list[Any]:
    referrers = gc.get_referrers(optimizer)
    dicts = [item for item in referrers if type(item) is dict]
    holders = [*referrers, *(gc.get_referrers(*dicts) if dicts else ())]
    found = {
        id(item): item
        for item in holders
        if hasattr(type(item), "step")
        and getattr(item, "__dict__", {}).get("optimizer") is optimizer
        and _is_scheduler(item)
    }
    parts = {id(part) for item in found.values() for part in compat.chained_schedulers(item)[0]}
    return [item for key, item in found.items() if key not in parts]


class Rates:
    """One optimizer's learning rates: those seen, and what its schedulers have in store."""

    def __init__(self, step: OptimizerStep, audit: bool) -> None:
        self.seen: list[list[float]] = []
        self.audit = self._audit(step) if audit else None

    @staticmethod
    def _audit(step: OptimizerStep) -> Schedule | None:
        """None if there is no scheduler, or if a copy of it cannot run alone."""
        owners = [step.optimizer, *([step.engine.optimizer] if step.engine else ())]
        schedulers = {id(s): s for owner in owners for s in _schedulers_of(owner)}.values()
        if not schedulers:
            return None
        duplicate, memo = copy_optimizer(step, {})
        memo |= {id(owner): duplicate for owner in owners}
        with forked_rng(), ExitStack() as stack, suppress(Exception):
            # A scheduler may reach the real groups through a closure, which is not copied.
            for group in step.optimizer.param_groups:
                stack.callback(group.update, dict(group))
            copies = [object.__new__(type(scheduler)) for scheduler in schedulers]
            for scheduler, copied in zip(schedulers, copies, strict=True):
                vars(copied).update(copy_attributes(vars(scheduler), memo))
            return audit_schedule(duplicate.param_groups, copies, None)
        return None

    @property
    def confirmed_audit(self) -> Schedule | None:
        """The audit, if it foretold all that was seen. The loop may step at a pace of its own."""
        if self.audit is None:
            return None
        table = np.array(self.audit.lrs).T
        foretold = (np.isclose(table, row, 1e-6, 0).all(1).any() for row in self.seen)
        return self.audit if all(foretold) else None

    @property
    def warming_up(self) -> bool:
        tops = [max(row) for row in self.seen]
        audit = self.confirmed_audit
        return max(tops) > tops[0] or (audit is not None and end_of_warmup(audit) > 0)


def joint_schedule(optimizers: list[Rates], boost: float) -> Schedule | None:
    """All groups, in order. `boost` keeps a warm-up's start from looking negligible."""
    audits = [rates.confirmed_audit for rates in optimizers]
    if all(audits):
        whole = [audit for audit in audits if audit]
        length = min(audit.steps for audit in whole) + 1
        lrs = [series[:length] for audit in whole for series in audit.lrs]
        stated = max(filter(None, (audit.stated_steps for audit in whole)), default=None)
        return Schedule(lrs=tuple(lrs), stated_steps=stated)
    length = min(len(rates.seen) for rates in optimizers)
    if length < 2:
        return None
    tables = [np.array(rates.seen[:length]).T * boost for rates in optimizers]
    return Schedule(lrs=tuple(series for table in tables for series in table), audited=False)
