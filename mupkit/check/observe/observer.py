"""Watch any training loop through hooks, and make a record of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer

from mupkit.check.observe.activations import Recorder, add_up
from mupkit.check.observe.updates import UpdateMeter
from mupkit.check.records import RunRecord
from mupkit.engines.local import Weights


class Observer:
    """Adds what training shows to `start`, the record of a model that has taken no step yet.

    `gather` returns every rank's item, in a distributed run.
    """

    def __init__(
        self, weights: Weights, start: RunRecord, gather: Callable[[Any], list[Any]] = lambda x: [x]
    ) -> None:
        self.model, self.start, self.gather = weights.model, start, gather
        self.recorder, self.meter = Recorder(), UpdateMeter(weights, start)
        self.activations: list[dict[str, float]] = []

    @contextmanager
    def attached(self, optimizer: Optimizer | None = None) -> Iterator[None]:
        """Hook the model, and the optimizer's steps.

        An engine that hides or splits `step()` calls `before_update` and `end_step` instead.
        """
        attention = {s.module: s.normalizer for s in self.start.structure.attention.values()}
        with self.recorder.attached(self.model, attention), ExitStack() as stack:
            if optimizer:
                stack.enter_context(optimizer.register_step_pre_hook(self.before_update))
                stack.enter_context(optimizer.register_step_post_hook(self.end_step))
            yield

    def before_update(self, *_: Any) -> None:
        self.meter.before()

    def end_step(self, *_: Any) -> None:
        ranks = self.gather(self.recorder.collect())
        totals = add_up(row for rank in ranks for row in rank.items())
        self.activations.append({label: total / max(n, 1) for label, (total, n) in totals.items()})
        self.meter.after(len(self.activations))

    def record(self, losses: Sequence[float] = ()) -> RunRecord:
        fields: dict[str, Any] = {"losses": tuple(losses), "activations": tuple(self.activations)}
        for key, items in (("updates", self.meter.updates), ("skipped", self.recorder.skipped)):
            fields[key] = {name: item for rank in self.gather(items) for name, item in rank.items()}
        return self.start.model_copy(update=fields)
