"""What `mupkit.sweep` returns."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mupkit.errors import MupkitError
from mupkit.tuning.function_arguments import Objects
from mupkit.tuning.page import as_cell
from mupkit.tuning.picture import draw
from mupkit.tuning.stages import Findings
from mupkit.tuning.table import function_columns, runs_table
from mupkit.util import files


class SweepResult:
    """The trials of `mupkit.sweep`, and what was fitted to them. A notebook shows it as tables.

    Args:
        found, objects: From `mupkit.sweep`, which alone makes these.

    Attributes:
        warnings: The reasons not to trust the result, which were also issued as warnings.
        exponents: By setting and by "batch" or "tokens": `value`, `error` and `measured`.

    Raises:
        MupkitError: From `best`, if every trial diverged.

    Example:
        >>> import mupkit
        >>> train = lambda width, lr: 1 / width + (lr - 0.02) ** 2
        >>> result = mupkit.sweep(train, widths=[32, 64], space={"lr": [0.01, 0.02, 0.04]})
        >>> result.intervals
        {'lr': (0.01, 0.04)}
        >>> result.optima[["width", "setting", "tried"]].values.tolist()
        [[32, 'lr', 0.02], [64, 'lr', 0.02]]
    """

    def __init__(self, found: Findings, objects: Objects) -> None:
        self._found, self._objects = found, objects
        self.warnings, self.exponents = found.warnings, found.exponents

    @property
    def best(self) -> dict[str, Any]:
        """The fitted optimum at the least size, as keywords for the training function."""
        if not self._found.best:
            raise MupkitError(f"The sweep has no best settings: {self.warnings[-1]}")
        settings = self._found.settings.items()
        return {name: self._objects.get(name, {}).get(value, value) for name, value in settings}

    @property
    def intervals(self) -> dict[str, tuple[Any, Any]]:
        """The uncertainty of each number in `best`, as (low, high)."""
        estimates = self._found.best.items()
        return {name: (best.low, best.high) for name, best in estimates if best.low is not None}

    @property
    def frame(self) -> pd.DataFrame:
        """One row for each trial. One that diverged or was pruned has an infinite loss."""
        return runs_table(self._found, function_columns(self._found.design))

    @property
    def optima(self) -> pd.DataFrame:
        """The grid's optimum and its interval, for each size and setting."""
        rows = [
            {self._found.design.grid.axis: size, "setting": name, **dict(best), "loss": fit.loss}
            for size, fit in self._found.fits["mup"].items()
            for name, best in fit.estimates.items()
        ]
        return pd.DataFrame(rows)

    def plot(self, path: files.PathLike | None = None) -> Figure:
        """Return the figure of the loss against each setting, and save it if a path is given."""
        figure = draw(self._found)
        if path is not None:
            with files.writing(path):
                figure.savefig(path)
        return figure

    def _repr_html_(self) -> str:
        return as_cell(self._found)

    def __repr__(self) -> str:
        best = self.best if self._found.best else None
        return f"SweepResult(best={best}, warnings={len(self.warnings)})"
