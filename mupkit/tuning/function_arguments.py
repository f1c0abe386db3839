"""Check the arguments of `mupkit.sweep`, and put each value in a form that can be stored."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mupkit.errors import MupkitError
from mupkit.tuning.design import Design
from mupkit.tuning.fits import is_numeric
from mupkit.tuning.trials import Settings, Value, rounded
from mupkit.util import files, redaction


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise MupkitError(f"{name} takes integers from {least} up, not {value!r}.")
    return int(value)


def listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise MupkitError(f"{name} must be a list of values, not {values!r}.")
    return values.tolist() if hasattr(values, "tolist") else [*values]


def counts(name: str, values: Any) -> list[int]:
    return sorted({count(name, value) for value in listed(name, values)})


def _shareable(text: str) -> str:
    """Text without a URL's credentials. A digest tells apart values that differ only in those."""
    masked = redaction.without_credentials(text)
    return text if masked == text else f"{masked} ({files.checksum(text.encode())[:4]})"


def stored_form(name: str, value: Any) -> Value:
    """What JSON cannot hold, such as a class, is stored under its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and math.isnan(value):
        raise MupkitError(f"{name} has a value that is NaN.")
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is str:
        return _shareable(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple) and all(isinstance(v, int | float | str) for v in value):
        return tuple(stored_form(name, item) for item in value)  # type: ignore[misc]
    text = repr(value)
    if "<" not in getattr(value, "__qualname__", "<"):
        text = f"{value.__module__}.{value.__qualname__}"
    if " at 0x" in text:
        raise MupkitError(
            f"{name} has a value with no lasting name, {text}, so its trials could not be found "
            "again. List names, and look the objects up inside the function."
        )
    return _shareable(text)


def read_values(name: str, values: Any) -> dict[Value, Any]:
    """By stored form, what the function is given. Numbers are put in ascending order."""
    given = [v.item() if isinstance(v, np.generic) else v for v in listed(name, values)]
    if not given:
        raise MupkitError(f"{name} has no values.")
    objects = {stored_form(name, value): value for value in given}
    return dict(sorted(objects.items())) if is_numeric([*objects]) else objects


def read_range(name: str, ends: Any) -> tuple[float, float]:
    pair = listed(name, ends)
    is_pair = len(pair) == 2 and all(isinstance(end, numbers.Real) for end in pair)
    if not (is_pair and -math.inf < pair[0] < pair[1] < math.inf):
        raise MupkitError(f"{name} must be (low, high), not {ends!r}.")
    return float(pair[0]), float(pair[1])


def starting_point(ranges: Mapping[str, tuple[float, float]], start: Mapping[str, Any]) -> Settings:
    for name, value in start.items():
        if name not in ranges or not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise MupkitError(
                f"start takes a number for a setting in ranges, not {name}={value!r}."
            )
    middles: Settings = {
        name: rounded(math.sqrt(low * high) if low > 0 else (low + high) / 2)
        for name, (low, high) in ranges.items()
    }
    return middles | {name: float(value) for name, value in start.items()}


def require_consistent(design: Design) -> None:
    grid, lr = design.grid, design.lr_name
    rates: list[Any] = [*grid.space.get(lr or "", design.ranges.get(lr or "", ()))]
    varies = bool(grid.vary_batch or grid.vary_steps)
    problems = {
        "widths is empty.": not grid.widths,
        "depths takes one width.": grid.depths and len(grid.widths) > 1,
        "ranges are for a search; give it a number of trials.": design.ranges and not grid.search,
        "A setting is in both space and ranges.": grid.space.keys() & design.ranges.keys(),
        "vary_batch needs batch_size.": grid.vary_batch and not design.batch_size,
        "vary_batch and vary_steps need steps.": varies and not design.steps,
        "Exponents need a setting named lr or learning_rate.": varies and not lr,
        f"{lr} takes positive numbers.": rates and not (is_numeric(rates) and min(rates) > 0),
    }
    for message, is_wrong in problems.items():
        if is_wrong:
            raise MupkitError(message)
    grid.require_within_limit()
