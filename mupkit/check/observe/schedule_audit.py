"""Step a scheduler through its whole schedule, without training."""

import inspect
import math
import re
import warnings
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mupkit.check.records import Schedule
from mupkit.check.thresholds import THRESHOLDS
from mupkit.errors import MupkitError
from mupkit.util.compat import chained_schedulers

MakeScheduler = Callable[[Optimizer], Any]
Groups = Sequence[dict[str, Any]]

_SOME_RESPONSE = 1e-6  # more than rounding
_TAKES_ONE = re.compile("metric|loss|score|increment")
# What torch, Hugging Face, DeepSpeed, GPT-NeoX, Megatron-LM, timm and nanoGPT call the length.
_LENGTHS = (
    "T_max", "total_steps", "total_iters", "num_training_steps", "total_num_steps", "end_iter",
    "lr_decay_steps", "t_initial", "lr_decay_iters", "max_iters", "max_steps", "T_0", "total_size",
)  # fmt: skip


def _counting_arguments(scheduler: Any) -> list[bool]:
    """Return, for each argument that `step` needs, whether it takes the step's number."""
    if not hasattr(scheduler, "step"):
        raise MupkitError(f"scheduler must return an object with step(), not {scheduler!r:.60}.")
    parameters = inspect.signature(scheduler.step).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [not _TAKES_ONE.search(p.name) for p in needed]


class SchedulerStepper:
    """Steps any schedulers. One that watches a metric sees a plateau; others get the step."""

    def __init__(self, *schedulers: Any) -> None:
        self.position = 0
        self._schedulers = [(scheduler, _counting_arguments(scheduler)) for scheduler in schedulers]
        for scheduler, arguments in self._schedulers:
            if any(arguments):
                self._step(scheduler, arguments)  # such a scheduler may have written nothing yet

    def _step(self, scheduler: Any, arguments: list[bool]) -> None:
        scheduler.step(*(self.position if counts else 1 for counts in arguments))

    def advance(self, steps: int = 1, after_each: Callable[[], None] = lambda: None) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping before the optimizer
            for _ in range(steps):
                self.position += 1
                for scheduler, arguments in self._schedulers:
                    self._step(scheduler, arguments)
                after_each()


def stated_length(scheduler: Any) -> int | None:
    """Return the schedule's length, if the scheduler holds it under a known name."""
    parts, switches = chained_schedulers(scheduler)
    if switches:
        last = stated_length(parts[-1])
        return switches[-1] + last if last else None
    lengths = [*map(stated_length, parts), *(getattr(scheduler, name, None) for name in _LENGTHS)]
    for function in getattr(scheduler, "lr_lambdas", ()):  # Hugging Face's are partials
        lengths += map(getattr(function, "keywords", {}).get, _LENGTHS)
    numbers = [float(length) for length in lengths if isinstance(length, Real)]
    return max((int(number) for number in numbers if 0 < number < math.inf), default=None)


def _audit(groups: Groups, stepper: SchedulerStepper, steps: int, max_steps: int = 0) -> list[Any]:
    """Return each group's `lr` over `steps`, which double up to `max_steps` while it changes."""
    lrs = [array("d") for _ in groups]

    def read() -> None:
        for series, group in zip(lrs, groups, strict=True):
            series.append(float(group["lr"]))

    read()
    try:
        stepper.advance(steps, read)
        while stepper.position < max_steps and any(len(set(s[len(s) // 2 :])) > 1 for s in lrs):
            stepper.advance(stepper.position, read)
    except Exception:
        # Some schedules raise at their end, as OneCycleLR does. At the start, it is a bug.
        if len(lrs[0]) == 1:
            raise
    return lrs


def audit_schedule(groups: Groups, schedulers: Sequence[Any], steps: int | None) -> Schedule:
    """Audit `steps`, or else the length that a scheduler states, or else until they settle."""
    stepper = SchedulerStepper(*schedulers)
    length = THRESHOLDS.min_audit_steps
    stated = steps or max(filter(None, map(stated_length, schedulers)), default=None)
    if stated and stated <= THRESHOLDS.max_audit_steps:
        length = max(length, stated + stated // 50)  # a little beyond, to meet any floor
    most = 0 if stated else THRESHOLDS.max_blind_audit_steps
    return Schedule(lrs=tuple(_audit(groups, stepper, steps or length, most)), stated_steps=stated)


def _response(optimizer: Optimizer, make: MakeScheduler, key: str, schedule: Schedule) -> float:
    """Return the largest relative change in a schedule's start, when a group's key is doubled."""
    for group in optimizer.param_groups:
        if isinstance(group.get(key), Real | Tensor):
            group[key] = group[key] * 2
    try:
        doubled = _audit(
            optimizer.param_groups, SchedulerStepper(make(optimizer)), min(schedule.steps, 20)
        )
    except Exception:  # it objects to the new value, so it reads it
        return _SOME_RESPONSE
    changes = [
        abs(new / usual - 1)
        for news, usuals in zip(doubled, schedule.lrs, strict=True)
        for new, usual in zip(news[1:], usuals[1:], strict=False)
        if usual > 0
    ]
    return max(changes, default=_SOME_RESPONSE)


def read_schedule(
    model: nn.Module,
    make_optimizer: Callable[[nn.Module], Optimizer],
    make: MakeScheduler,
    steps: int | None,
) -> Schedule:
    """Audit a schedule, and see where it takes each group's learning rate from."""
    optimizer = make_optimizer(model)
    groups = optimizer.param_groups
    keys = {key: None for g in groups for key, value in g.items() if isinstance(value, Real)}
    schedule = audit_schedule(groups, [make(optimizer)], steps)
    if _response(make_optimizer(model), make, "lr", schedule) >= _SOME_RESPONSE:
        return schedule
    responses = {key: _response(make_optimizer(model), make, key, schedule) for key in keys}
    heeded = [key for key in keys if responses[key] > _SOME_RESPONSE]
    key = max(heeded, key=responses.__getitem__, default=None)
    return replace(schedule, overwrites=True, key=key)


def end_of_warmup(schedule: Schedule) -> int:
    """Return the first step whose updates are large enough to measure."""
    tops = [max(rates) for rates in zip(*schedule.lrs, strict=True)]
    peak = max(tops)
    if tops[0] >= THRESHOLDS.warmup_start * peak:
        return 0
    return next(step for step, top in enumerate(tops) if top >= THRESHOLDS.warmup_end * peak)
