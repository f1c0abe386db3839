"""Step a scheduler through its whole schedule, without training."""

import inspect
import re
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
_MOST_STEPS = 5_000_000
_TAKES_ONE = re.compile("metric|loss|score|increment")


@dataclass(frozen=True)
class Schedule:
    rates: np.ndarray
    """Each group's `lr` at each step."""
    overwrites: bool
    """The scheduler ignores the rates that the groups came with."""
    cut_short: bool
    """The rates were still moving when the audit ended, and the scheduler holds a larger count."""

    @property
    def first_useful_step(self) -> int:
        """The end of a warm-up, in which updates would be too small to measure."""
        top = self.rates.max(axis=1)
        return 0 if top[0] >= 0.3 * top.max() else int(np.argmax(top >= 0.999 * top.max()))


class Stepper:
    """Steps any scheduler. One that watches a metric sees a plateau; others get the step."""

    def __init__(self, scheduler: Any) -> None:
        if not hasattr(scheduler, "step"):
            raise MupkitError(
                f"scheduler must return an object with step(), not {scheduler!r:.60}."
            )
        self.scheduler, self.position = scheduler, 0
        parameters = inspect.signature(scheduler.step).parameters.values()
        needed = [
            p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
        ]
        self._counts = [not _TAKES_ONE.search(p.name) for p in needed]
        if any(self._counts):
            self._step()  # such a scheduler may have written no rate yet

    def _step(self) -> None:
        self.scheduler.step(*(self.position if counts else 1 for counts in self._counts))

    def advance(self, steps: int = 1, after_each: Callable[[], None] = lambda: None) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping before the optimizer
            for _ in range(steps):
                self.position += 1
                self._step()
                after_each()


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


def _guess_length(counts: list[float]) -> int:
    """Schedulers share no attribute for their length, so take the two largest counts in sight."""
    plausible = [count for count in counts if count <= _MOST_STEPS]
    return int(min(_MOST_STEPS, max(_LEAST_STEPS, 1.02 * sum(plausible[-2:]))))


def _rates(optimizer: Optimizer, stepper: Stepper, steps: int) -> np.ndarray:
    rates = array("d")

    def read() -> None:
        rates.extend([float(group["lr"]) for group in optimizer.param_groups])

    read()
    try:
        stepper.advance(steps, read)
    except (ValueError, IndexError, ZeroDivisionError):
        # Some schedules raise at their end, as OneCycleLR does. At the start, it is a bug.
        if len(rates) == len(optimizer.param_groups):
            raise
    return np.array(rates).reshape(-1, len(optimizer.param_groups))


def read_schedule(
    model: nn.Module, make_optimizer: MakeOptimizer, make: MakeScheduler, steps: int | None
) -> Schedule:
    optimizer, doubled = make_optimizer(model), make_optimizer(model)
    stepper = Stepper(make(optimizer))
    counts = sorted({n for n in _numbers(stepper.scheduler) if n > 1 and n % 1 == 0})
    length = steps or _guess_length(counts)
    rates = _rates(optimizer, stepper, length)
    still_moving = len(rates) > length and bool((rates[-1] != rates[-2]).any())
    for group in doubled.param_groups:
        group["lr"] = group["lr"] * 2
    other = _rates(doubled, Stepper(make(doubled)), min(len(rates) - 1, 20))
    same = np.allclose(other[1:], rates[1 : len(other)], rtol=1e-6, atol=0)
    return Schedule(
        rates,
        overwrites=bool(same and other[1:].any()),
        cut_short=not steps and still_moving and max(counts, default=0) > length,
    )
