"""The user's training function, as a source of trials."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch

from mupkit.errors import MupkitError
from mupkit.tuning.design import Design
from mupkit.tuning.function_arguments import Objects
from mupkit.tuning.source import Measurement, ReportLoss, TrialSource
from mupkit.tuning.stages import Findings
from mupkit.tuning.table import function_columns, runs_table
from mupkit.tuning.trials import Trial
from mupkit.util.runs import Identity


class _Pruned(BaseException):
    """Ends a hopeless trial. It is no `Exception`, so that it passes a loop's own handlers."""


def _as_loss(value: Any, what: str) -> float:
    if isinstance(value, torch.Tensor):
        value = value.detach()
    if not isinstance(value, str | bytes | bool):
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            pass
    raise MupkitError(f"{what} one number, the loss, not {value!r:.80}.")


class UserFunction(TrialSource):
    """Making one refuses a function that cannot take the sweep's keywords."""

    together = True

    def __init__(
        self, function: Callable[..., Any], design: Design, objects: Objects, base_width: int | None
    ) -> None:
        if not callable(function):
            raise MupkitError(f"train must be a function, not {function!r:.80}.")
        self.grid = design.grid
        self.identity = {
            "function": getattr(function, "__name__", "the function"),
            "base_width": base_width,
            "ranges": design.ranges,
            "start": design.defaults,
            "batch_size": design.batch_size,
            "steps": design.steps,
        }
        self._function = function
        self._design = design
        self._objects = objects
        sizes = design.size_keywords(self.grid.sizes[0])
        self._columns = function_columns(design)
        settings = [*self.grid.space, *design.ranges]
        taken = (*self._columns.before, *self._columns.after, "report")
        for name in settings:
            if not isinstance(name, str) or name in taken:
                raise MupkitError(f"{name!r} cannot be a setting's name. Choose another.")
        parameters = inspect.signature(function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._takes_seed = "seed" in parameters or takes_any
        self._takes_report = "report" in parameters
        self._require_keywords([*sizes, *settings])

    def _require_keywords(self, keywords: list[str]) -> None:
        """Raise unless the function can be called with these, and with the seed if that varies."""
        if self._takes_seed or self.grid.seeds > 1 or self.grid.confirm:
            keywords = [*keywords, "seed"]
        if self._takes_report:
            keywords = [*keywords, "report"]
        try:
            inspect.signature(self._function).bind(**dict.fromkeys(keywords))
        except TypeError as error:
            raise MupkitError(f"train must take {', '.join(keywords)} ({error}).") from error

    def go_on_from(self, stored: Identity | None) -> None:
        """Settle the base width: the given one, or the stored one, or the narrowest."""
        if self.identity["base_width"] is None:
            stored_base = stored.get("base_width") if stored else None
            self.identity["base_width"] = stored_base or self.grid.widths[0]

    def design(self) -> Design:
        return self._design

    def train(self, trial: Trial, report: ReportLoss) -> Measurement:
        def report_or_stop(step: int, loss: Any) -> None:
            if not report(int(step), _as_loss(loss, "report takes a step and")):
                raise _Pruned

        keywords: dict[str, Any] = self._design.size_keywords(trial)
        for name, value in (self._design.defaults | trial.settings).items():
            keywords[name] = self._objects.get(name, {}).get(value, value)
        if self._takes_seed:
            keywords["seed"] = trial.seed
        described = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        if self._takes_report:
            keywords["report"] = report_or_stop
        try:
            loss = self._function(**keywords)
        except _Pruned:
            return Measurement(math.nan)
        except Exception as error:
            error.add_note(f"In the sweep's trial with {described}.")
            raise
        return Measurement(_as_loss(loss, "train must return"))

    def table(self, found: Findings) -> pd.DataFrame:
        return runs_table(found, self._columns)
