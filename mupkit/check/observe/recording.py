"""Assemble the record of one run, in mupkit's own loop or in the user's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mupkit.check.observe.activations import Totals, add_up, means
from mupkit.check.observe.updates import UpdateMeter, Weights
from mupkit.check.records import Behaviour, GroupReading, RunRecord
from mupkit.trace.base_shapes import stated_base_shapes


def _alone(item: Any) -> list[Any]:
    return [item]


class Recording:
    """What has been measured of a run so far.

    A loop calls `add_pass` for each training pass, `meter.before` ahead of each update and
    `after_update` behind it. `groups` and `behaviours` may grow until a tensor's first update.
    `gather` returns every rank's item; by default this rank's measurements stand for all.
    """

    def __init__(
        self,
        weights: Weights,
        groups: dict[str, GroupReading],
        behaviours: dict[str, Behaviour],
        gather: Callable[[Any], list[Any]] = _alone,
    ) -> None:
        self.groups, self.behaviours = groups, behaviours
        self.meter = UpdateMeter(weights, groups, behaviours)
        self.losses: list[float] = []
        self.activations: list[dict[str, float]] = []
        self.pass_losses: list[float] = []
        """Of the passes whose gradients the next update will take."""
        self.totals: Totals = {}
        """Of the outputs in the passes since the last update."""
        self._rates: dict[str, float] = {}
        self._decays: dict[str, float] = {}
        self._clipping: list[float] = []
        self._gather = gather

    def add_pass(self, totals: Totals, loss: float) -> None:
        self.totals = add_up([self.totals, totals])
        self.pass_losses.append(loss)

    def end_step(self) -> None:
        """Turn the passes since the last update, if there were any, into one step of the record."""
        if self.pass_losses:
            self.activations.append(means(add_up(self._gather(self.totals))))
            self.losses.append(sum(self.pass_losses))
            self.totals, self.pass_losses = {}, []

    def after_update(self, settings: Mapping[str, GroupReading]) -> None:
        """End the step, and measure the update of the tensors that `meter.before` was given.

        Each tensor's group gets the eps and decay of this update. Its first lr and decay are kept.
        """
        self.end_step()
        decays = {}
        for name, stepped in settings.items():
            if name in self.groups:
                self.groups[name] = replace(
                    self.groups[name], eps=stepped.eps, weight_decay=stepped.weight_decay
                )
                if stepped.lr:
                    self._rates.setdefault(name, stepped.lr)
                if decay := stepped.lr * stepped.weight_decay:
                    decays[name] = decay
        self._decays = decays | self._decays
        if self.meter.gradients:
            self._clipping.append(min(self.meter.clipping, 1.0))
        self.meter.after(len(self.losses), decays)

    def _of_all_ranks(self, items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: item for rank in self._gather(items) for name, item in rank.items()}

    def record(self, start: RunRecord, skipped: Mapping[str, str]) -> RunRecord:
        """Return `start`, which describes the run, with all that its training has shown."""
        measured = {
            "groups": self.groups,
            "behaviours": self.behaviours,
            "losses": tuple(self.losses),
            "activations": tuple(self.activations),
            "skipped": self._of_all_ranks(skipped),
            "updates": self._of_all_ranks(self.meter.updates),
            "rates": self._of_all_ranks(self._rates),
            "decays": self._of_all_ranks(self._decays),
            "clipping": self._gather(tuple(self._clipping))[0],
            "base_shapes": stated_base_shapes(self.meter.weights.model),
        }
        return replace(start, **measured)
