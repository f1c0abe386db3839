"""The user's training function, as a source of trials."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mupkit.errors import MupkitError
from mupkit.tuning.arguments import Objects
from mupkit.tuning.design import Design
from mupkit.tuning.own_code import OwnCode
from mupkit.tuning.source import Measurement, ReportLoss, Train
from mupkit.tuning.table import own_code_columns
from mupkit.tuning.trials import Trial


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


def _call(
    function: Callable[..., Any], takes_report: bool, keywords: dict[str, Any], report: ReportLoss
) -> Measurement:
    def report_or_stop(step: int, loss: Any) -> None:
        if not report(int(step), _as_loss(loss, "report takes a step and")):
            raise _Pruned

    try:
        loss = function(**keywords, report=report_or_stop) if takes_report else function(**keywords)
    except _Pruned:
        return Measurement(math.nan)
    except Exception as error:
        described = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        error.add_note(f"In the sweep's trial with {described}.")
        raise
    return Measurement(_as_loss(loss, "train must return"))


class UserFunction(OwnCode):
    """Making one refuses a function that cannot take the sweep's keywords."""

    together = True

    def __init__(
        self, function: Callable[..., Any], design: Design, objects: Objects, base_width: int | None
    ) -> None:
        if not callable(function):
            raise MupkitError(f"train must be a function, not {function!r:.80}.")
        parameters = inspect.signature(function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        design = replace(design, takes_seed="seed" in parameters or takes_any)
        super().__init__(design, objects, base_width, own_code_columns(design), ["report"])
        self.identity["function"] = getattr(function, "__name__", "the function")
        self._function, self._takes_report = function, "report" in parameters
        self._require_keywords([*design.size_keywords(self.grid.sizes[0]), *design.setting_names])

    def _require_keywords(self, keywords: list[str]) -> None:
        """Raise unless the function can be called with these, and with the seed if that varies."""
        if self._design.takes_seed or self.varies_seed:
            keywords = [*keywords, "seed"]
        if self._takes_report:
            keywords = [*keywords, "report"]
        try:
            inspect.signature(self._function).bind(**dict.fromkeys(keywords))
        except TypeError as error:
            raise MupkitError(f"train must take {', '.join(keywords)} ({error}).") from error

    @property
    def subject(self) -> str:
        return str(self.identity["function"])

    @property
    def train(self) -> Train:
        return partial(_call, self._function, self._takes_report)

    def inputs(self, trial: Trial) -> dict[str, Any]:
        return self.keywords(trial)
