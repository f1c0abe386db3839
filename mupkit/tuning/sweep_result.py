"""What `mupkit.sweep` returns."""

from dataclasses import replace
from typing import Any

import pandas as pd

from mupkit.errors import MupkitError
from mupkit.tuning.arguments import Objects
from mupkit.tuning.display.page import Display
from mupkit.tuning.display.sweep_display import display_sweep
from mupkit.tuning.fitting.forecast import Forecast
from mupkit.tuning.result import Fit
from mupkit.tuning.stages import Findings
from mupkit.tuning.table import failures_table, own_code_columns, runs_table
from mupkit.tuning.trials import Settings
from mupkit.tuning.tuned import intervals_of


class SweepResult(Fit):
    """The trials of `mupkit.sweep`. It is also the `Fit` of their grid, with all that a `Fit` has.

    Args:
        found, objects: From `mupkit.sweep`, which alone makes these.

    Attributes:
        warnings: The reasons not to trust the result, which were also issued as warnings.
        exponents: By setting and by "batch" or "tokens": `value`, `error` and `measured`.

    Raises:
        MupkitError: From `best`, if no point of the least size trained.

    Example:
        >>> import math, mupkit
        >>> train = lambda width, lr: 1 / width + math.log(lr / 0.02) ** 2
        >>> result = mupkit.sweep(train, widths=[32, 128], space={"lr": [0.01, 0.02, 0.04]})
        >>> result.verdict, result.best
        ('transfers', {'lr': 0.02})
        >>> result.optima[["width", "setting", "tried"]].values.tolist()
        [[32, 'lr', 0.02], [128, 'lr', 0.02]]
    """

    def __init__(self, found: Findings, objects: Objects) -> None:
        super().__init__(found.fits["mup"], found.conclusion)
        self._found, self._objects = found, objects
        self.exponents = found.exponents

    @property
    def best(self) -> dict[str, Any]:
        """The fitted optimum at the least size, as keywords for the training function."""
        if not self._found.best:
            raise MupkitError(f"The sweep has no best settings: {self._found.failure}")
        return self._as_given(self._found.settings)

    @property
    def intervals(self) -> dict[str, tuple[Any, Any]]:
        """The uncertainty of each number in `best`, as (low, high)."""
        return intervals_of(self._found.best)

    @property
    def frame(self) -> pd.DataFrame:
        """One row for each trial. One that diverged or was pruned has an infinite loss."""
        return runs_table(self._found, own_code_columns(self._found.design))

    @property
    def failures(self) -> pd.DataFrame:
        """One row for each trial that failed at every attempt on an `executor`, with why."""
        return failures_table(self._found)

    def _forecast(self, sizes: dict[str, float]) -> Forecast:
        forecast = super()._forecast(sizes)
        return replace(forecast, best=self._as_given(forecast.best))

    def _as_given(self, settings: Settings) -> dict[str, Any]:
        """Return the function's own objects in place of their stored forms."""
        return {name: self._objects.get(name, {}).get(v, v) for name, v in settings.items()}

    def _display(self, forecast: Forecast | None) -> Display:
        return display_sweep(self._found, forecast, {})

    def __str__(self) -> str:
        best = f"Best settings: {self.best}\n" if self._found.best else ""
        return best + super().__str__()

    def __repr__(self) -> str:
        best = self.best if self._found.best else None
        return f"SweepResult(best={best}, verdict={self.verdict!r}, warnings={len(self.warnings)})"
