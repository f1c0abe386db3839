"""Call the user's training function for one trial."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from mupkit.errors import MupkitError
from mupkit.tuning.design import Design
from mupkit.tuning.result import RESULT_COLUMNS
from mupkit.tuning.runner import Measurement, Report
from mupkit.tuning.trials import Trial, Value


class _Pruned(BaseException):
    """No `Exception`, so that it passes a training loop's own handlers."""


def _as_loss(value: Any, what: str) -> float:
    if isinstance(value, torch.Tensor):
        value = value.detach()
    if not isinstance(value, str | bytes | bool):
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            pass
    raise MupkitError(f"{what} one number, the loss, not {value!r:.80}.")


class UserFunction:
    """Refuses a function that cannot take a sweep's keywords, before any trial is spent."""

    def __init__(
        self, train: Callable[..., Any], design: Design, objects: Mapping[str, Mapping[Value, Any]]
    ) -> None:
        if not callable(train):
            raise MupkitError(f"train must be a function, not {train!r:.80}.")
        self.train, self.design, self.objects = train, design, objects
        grid, signature = design.grid, inspect.signature(train)
        settings, sizes = [*grid.space, *design.ranges], design.size_keywords(grid.sizes[0])
        for name in settings:
            if not isinstance(name, str) or name in (*RESULT_COLUMNS, *sizes, "report"):
                raise MupkitError(f"{name!r} cannot be a setting's name. Choose another.")
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        self.takes_report = "report" in signature.parameters
        self.takes_seed = "seed" in signature.parameters or inspect.Parameter.VAR_KEYWORD in kinds
        keywords = [*sizes, *settings]
        if self.takes_seed or grid.seeds > 1 or grid.confirm:
            keywords.append("seed")
        if self.takes_report:
            keywords.append("report")
        try:
            signature.bind(**dict.fromkeys(keywords))
        except TypeError as error:
            raise MupkitError(f"train must take {', '.join(keywords)} ({error}).") from error

    def __call__(self, trial: Trial, report: Report) -> Measurement:
        def report_or_stop(step: int, loss: Any) -> None:
            if not report(int(step), _as_loss(loss, "report takes a step and")):
                raise _Pruned

        keywords: dict[str, Any] = self.design.size_keywords(trial)
        for name, value in (self.design.defaults | trial.settings).items():
            keywords[name] = self.objects.get(name, {}).get(value, value)
        if self.takes_seed:
            keywords["seed"] = trial.seed
        described = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        if self.takes_report:
            keywords["report"] = report_or_stop
        try:
            loss = self.train(**keywords)
        except _Pruned:
            return Measurement(math.nan)
        except Exception as error:
            error.add_note(f"In the sweep's trial with {described}.")
            raise
        return Measurement(_as_loss(loss, "train must return"))
