"""What a sweep needs of the thing that it tunes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mupkit.jobs.pools import Failure
from mupkit.tuning.design import Design, Grid
from mupkit.tuning.fitting.forecast import Forecast, default_forecast
from mupkit.tuning.stages import Findings
from mupkit.tuning.sweep_folder import shell_command
from mupkit.tuning.trials import Trial
from mupkit.tuning.tuned import Tuned
from mupkit.util.runs import Identity

ReportLoss = Callable[[int, float], bool]
"""(step, loss) -> whether the trial is to go on."""


class Measurement(NamedTuple):
    loss: float
    flops: float = 0.0
    losses_given: int = 0
    """How many a command printed or wrote, of which this is the last."""


Train = Callable[[Any, ReportLoss], Measurement | Failure]
"""Trains one trial from its inputs, and stops early if told to as it reports."""


class TrialSource(ABC):
    """Trains a sweep's trials: the user's command or function, or mupkit's own trainer."""

    grid: Grid
    identity: Identity
    """It has the `base_width`."""
    together = False
    """Whether all ranks train each trial, and rank 0's losses count. Otherwise they share them."""

    @abstractmethod
    def go_on_from(self, stored: Identity | None) -> None:
        """Take over what a sweep keeps of the one in its folder. None if there is none."""

    @abstractmethod
    def design(self) -> Design:
        """Return the grid, with all that is known of the settings."""

    @property
    @abstractmethod
    def train(self) -> Train:
        """For this process and its forks."""

    @abstractmethod
    def table(self, found: Findings) -> pd.DataFrame:
        """Return what `trials.csv` holds."""

    @property
    @abstractmethod
    def subject(self) -> str:
        """What is tuned, for the title of the results."""

    def portable(self) -> Train:
        """Return what trains in a process that shares no memory with this one."""
        return self.train

    def inputs(self, trial: Trial) -> Any:
        """Return what `train` takes for a trial."""
        return trial

    def log(self, trial: Trial) -> Path | None:
        """Return the file with a trial's output, if it has one."""
        return None

    def twin(self, trial: Trial) -> Trial:
        """Return a trial that gives the same result. Of those with one twin, one is trained."""
        return trial

    def training(self) -> AbstractContextManager[object]:
        """Return the context in which all trials run."""
        return nullcontext()

    def tuned(self, found: Findings) -> Tuned:
        """Return the best settings, for `mupkit transfer`."""
        return found.as_tuned(self.identity["base_width"])

    def forecast(self, found: Findings) -> Forecast | None:
        """Return the grid's forecast that the results show."""
        return default_forecast(found.fits["mup"])

    def extra_files(self, found: Findings) -> dict[str, bytes]:
        """Return, by name, the results that only this kind of sweep has."""
        return {}

    def next_commands(self, found: Findings, folder: Path) -> dict[str, str]:
        """Return, by purpose, the commands that use the best settings."""
        transfer = shell_command("transfer", "--tuned", path=folder)
        return {"For your own trainer": f"{transfer} --config YOUR.yml --out DIR"}
