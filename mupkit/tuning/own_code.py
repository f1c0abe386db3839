"""What the user's function and the user's command share, as sources of trials."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from mupkit.errors import MupkitError
from mupkit.tuning.arguments import Objects
from mupkit.tuning.design import Design
from mupkit.tuning.source import TrialSource
from mupkit.tuning.stages import Findings
from mupkit.tuning.table import TableLayout, runs_table
from mupkit.tuning.trials import Trial
from mupkit.util.runs import Identity


class OwnCode(TrialSource):
    """Gives the code a trial's sizes and settings by name. None may have a `reserved` name."""

    def __init__(
        self,
        design: Design,
        objects: Objects,
        base_width: int | None,
        columns: TableLayout,
        reserved: Collection[str],
    ) -> None:
        for name in design.setting_names:
            if not isinstance(name, str) or name in (*columns.before, *columns.after, *reserved):
                raise MupkitError(f"{name!r} cannot be a setting's name. Choose another.")
        self._design, self._objects, self._columns = design, objects, columns
        self.grid = design.grid
        self.identity = {
            "base_width": base_width,
            "ranges": design.ranges,
            "start": design.defaults,
            "batch_size": design.batch_size,
            "steps": design.steps,
        }

    @property
    def varies_seed(self) -> bool:
        return self.grid.seeds > 1 or self.grid.confirm > 0

    def go_on_from(self, stored: Identity | None) -> None:
        """Settle the base width: the given one, or the stored one, or the narrowest."""
        if self.identity["base_width"] is None:
            stored_base = stored.get("base_width") if stored else None
            self.identity["base_width"] = stored_base or self.grid.widths[0]

    def design(self) -> Design:
        return self._design

    def keywords(self, trial: Trial) -> dict[str, Any]:
        keywords: dict[str, Any] = self._design.size_keywords(trial)
        for name, value in (self._design.defaults | trial.settings).items():
            keywords[name] = self._objects.get(name, {}).get(value, value)
        if self._design.takes_seed:
            keywords["seed"] = trial.seed
        return keywords

    def table(self, found: Findings) -> pd.DataFrame:
        return runs_table(found, self._columns)
