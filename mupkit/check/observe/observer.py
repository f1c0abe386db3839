"""Make a record of a run in mupkit's own loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from mupkit.check.observe.activations import Recorder, add_up, means
from mupkit.check.observe.groups import Place, SteppedSettings
from mupkit.check.observe.updates import UpdateMeter, clipping_to
from mupkit.check.records import RunRecord
from mupkit.engines.local import Engine, Weights


class Observer:
    """Adds what training shows to `start`, the record of a model that has taken no step yet."""

    def __init__(
        self, weights: Weights, start: RunRecord, engine: Engine, places: list[Place]
    ) -> None:
        self.model, self.start = weights.model, start
        self.gather, self.clip = engine.gather, engine.clip
        self.recorder = Recorder()
        self.meter = UpdateMeter(weights, start.groups, start.behaviours or {})
        self.activations: list[dict[str, float]] = []
        self.decays: dict[str, float] = {}
        self.stepped, self._places = SteppedSettings(), places

    def attached(self) -> AbstractContextManager[None]:
        attention = {s.module: s.normalizer for s in self.start.structure.attention.values()}
        return self.recorder.attached(self.model, attention)

    def before_update(self) -> None:
        self.meter.read_gradients()
        clipping = clipping_to(self.clip, self.meter.squared_norm()) if self.clip else 1.0
        self.meter.before(self.meter.gradients, clipping)

    def end_step(self) -> None:
        ranks = self.gather(self.recorder.collect())
        self.activations.append(means(add_up(row for rank in ranks for row in rank.items())))
        self.stepped.fill(self._places, self.start.groups, self.decays)
        self.meter.after(len(self.activations))
        self.meter.end_step()

    def record(self, losses: Sequence[float] = ()) -> RunRecord:
        fields: dict[str, Any] = {"losses": tuple(losses), "activations": tuple(self.activations)}
        for key, items in (
            ("updates", self.meter.updates),
            ("skipped", self.recorder.skipped),
            ("decays", self.decays),
        ):
            fields[key] = {name: item for rank in self.gather(items) for name, item in rank.items()}
        return self.start.model_copy(update=fields)
