"""Step a scheduler through its whole schedule, without training."""

import inspect
import warnings
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from mupkit.engines.local import MakeOptimizer
from mupkit.errors import MupkitError

MakeScheduler = Callable[[Optimizer], Any]

_LEAST_STEPS = 5_000
_MOST_STEPS = 1_000_000


@dataclass(frozen=True)
class Schedule:
    rates: np.ndarray
    """Each group's `lr` at each step."""
    overwrites: bool
    """The scheduler ignores the rates that the groups came with."""

    @property
    def first_useful_step(self) -> int:
        """The end of a warm-up, in which updates would be too small to measure."""
        top = self.rates.max(axis=1)
        return 0 if top[0] >= 0.3 * top.max() else int(np.argmax(top >= 0.999 * top.max()))


def advance(scheduler: Any, steps: int = 1) -> Iterator[None]:
    """Step a scheduler, yielding after each step. One that watches a metric sees a plateau."""
    parameters = inspect.signature(scheduler.step).parameters.values()
    metric = [1.0 for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about stepping before the optimizer
        for _ in range(steps):
            scheduler.step(*metric)
            yield


def _numbers(item: Any, depth: int = 6) -> Iterator[float]:
    """Numbers that a scheduler holds, in attributes or in the functions that it calls."""
    inner: list[Any] = []
    if isinstance(item, int | float):
        yield item
    elif isinstance(item, dict):
        inner = [*item, *item.values()]
    elif isinstance(item, list | tuple | set):
        inner = list(item)
    elif isinstance(item, partial):
        inner = [item.func, item.args, item.keywords]
    elif inspect.isfunction(item):
        scope = inspect.getclosurevars(item)
        inner = [item.__code__.co_consts, item.__defaults__, *scope.nonlocals.values()]
        inner += scope.globals.values()
    elif not (isinstance(item, Optimizer | nn.Module | type) or inspect.ismodule(item)):
        inner = list(getattr(item, "__dict__", {}).values())
        if not type(item).__module__.startswith("torch."):
            inner += filter(inspect.isfunction, vars(type(item)).values())
    for child in inner[:200] if depth else ():
        yield from _numbers(child, depth - 1)


def guess_length(scheduler: Any) -> int:
    """Schedulers share no attribute for their length, so take the two largest counts in sight."""
    counts = sorted({n for n in _numbers(scheduler) if 1 < n <= _MOST_STEPS and n == int(n)})
    return int(min(_MOST_STEPS, max(_LEAST_STEPS, 1.02 * sum(counts[-2:]))))


def _rates(optimizer: Optimizer, scheduler: Any, steps: int) -> np.ndarray:
    rates = array("d", [float(group["lr"]) for group in optimizer.param_groups])
    try:
        for _ in advance(scheduler, steps):
            rates.extend([float(group["lr"]) for group in optimizer.param_groups])
    except (ValueError, IndexError, ZeroDivisionError):
        # Some schedules raise at their end, as OneCycleLR does. At the start, it is a bug.
        if len(rates) == len(optimizer.param_groups):
            raise
    return np.array(rates).reshape(-1, len(optimizer.param_groups)).real


def read_schedule(
    model: nn.Module, make_optimizer: MakeOptimizer, make: MakeScheduler, steps: int | None
) -> Schedule:
    optimizer, doubled = make_optimizer(model), make_optimizer(model)
    scheduler = make(optimizer)
    if not hasattr(scheduler, "step"):
        raise MupkitError(f"scheduler must return an object with step(), not {scheduler!r:.60}.")
    rates = _rates(optimizer, scheduler, steps or guess_length(scheduler))
    for group in doubled.param_groups:
        group["lr"] = group["lr"] * 2
    other = _rates(doubled, make(doubled), min(len(rates) - 1, 20))
    same = np.allclose(other[1:], rates[1 : len(other)], rtol=1e-6, atol=0)
    return Schedule(rates, overwrites=bool(same and other[1:].any()))
