"""Let a loop that writes its own learning rates go on, and read nothing but those."""

from collections.abc import Callable
from dataclasses import replace

from torch.optim import Optimizer

from mupkit.check.records import RunRecord
from mupkit.check.watch.learning_rates import LearningRates, seen_schedule
from mupkit.check.watch.steps import OptimizerStep, StepWatch


class ScheduleWatch(StepWatch):
    """Extends a finished record's schedule to `steps`, and then calls `finish` with that record."""

    def __init__(
        self,
        start: RunRecord,
        rates: dict[Optimizer, LearningRates],
        steps: int,
        finish: Callable[[RunRecord], None],
    ) -> None:
        super().__init__()
        self.start, self.rates, self.steps, self.finish = start, rates, steps, finish

    def after_update(self, step: OptimizerStep) -> None:
        if step.optimizer in self.rates and not step.skipped:
            self.rates[step.optimizer].seen.append(step.lrs)
            if all(len(rates.seen) >= self.steps for rates in self.rates.values()):
                self.finish(self.record())

    def record(self) -> RunRecord:
        """Return the record with the steps so far. If the loop has ended, they are all it has."""
        schedule = seen_schedule(list(self.rates.values()), boost=1.0)
        if schedule is None:
            return self.start
        whole = replace(schedule, audited=True, stated_steps=schedule.steps + 1)
        return replace(self.start, schedule=whole)
