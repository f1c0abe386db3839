"""Check the arguments of a sweep of the user's code, and give each value a form to be stored."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from mupkit.errors import MupkitError, require
from mupkit.tuning.design import Design, Grid, confirming_seeds
from mupkit.tuning.fitting.scales import is_numeric
from mupkit.tuning.trials import Settings, Value, rounded
from mupkit.util import files, limits, redaction

Objects = Mapping[str, Mapping[Value, Any]]
"""By setting and by a value's stored form, what the user's code is given."""


def _as_python(value: Any) -> Any:
    """Turn NumPy's, pandas' and torch's numbers and arrays into Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _ascending(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("low must be below high")
    return ends


_Plain = BeforeValidator(_as_python)
_Whole = Annotated[int, Field(strict=True, ge=0), _Plain]
_Count = Annotated[int, Field(strict=True, ge=1), _Plain]
_Counts = Annotated[list[_Count], _Plain, AfterValidator(lambda counts: sorted({*counts}))]
_Number = Annotated[float, Field(strict=True, allow_inf_nan=False), _Plain]
_Values = Annotated[list[Any], Field(min_length=1), _Plain]
_Range = Annotated[tuple[_Number, _Number], _Plain, AfterValidator(_ascending)]


class Arguments(BaseModel):
    """Those of `mupkit.sweep`, which documents them."""

    space: dict[Any, _Values]
    ranges: dict[Any, _Range]
    start: dict[Any, _Number]
    widths: _Counts
    depths: _Counts
    seeds: _Count
    budget: _Count | None
    retries: _Whole
    search: _Whole
    confirm: _Whole | None
    vary_batch: _Counts
    vary_steps: _Counts
    batch_size: _Count | None
    steps: _Count | None
    base_width: _Count | None


_NO_SPACE = 'space must map each setting to its values, as {"lr": [0.01, 0.02]}.'


def _bad_start(name: Any, value: Any) -> str:
    return f"start takes a number for a setting in ranges, not {name}={value!r}."


def _explain(error: Mapping[str, Any], given: dict[str, Any]) -> str:
    """Word one of pydantic's errors for the caller of `mupkit.sweep`."""
    (argument, *place), value = error["loc"], error["input"]
    if error["type"] == "dict_type":
        return _NO_SPACE if argument == "space" else f"{argument} must be a dict, not {value!r}."
    if argument == "start":
        return _bad_start(place[0], value)
    name = f"{argument}[{place[0]!r}]" if argument in ("space", "ranges") else argument
    if argument == "ranges":
        return f"{name} must be (low, high), not {given['ranges'].get(place[0], value)!r}."
    if error["type"] == "list_type":
        return f"{name} must be a list of values, not {value!r}."
    if error["type"] == "too_short":
        return f"{name} has no values."
    least = 0 if argument in ("search", "confirm", "retries") else 1
    return f"{name} takes integers from {least} up, not {value!r}."


def read_arguments(**given: Any) -> Arguments:
    """Return the arguments as Python's own types. Raise if one has the wrong type or range."""
    try:
        arguments = Arguments.model_validate(given)
    except ValidationError as error:
        raise MupkitError(_explain(error.errors()[0], given)) from None
    if not (arguments.space or arguments.ranges):
        raise MupkitError(_NO_SPACE)
    return arguments


def _shareable(text: str) -> str:
    """Mask a URL's credentials. A digest tells apart values that differ only in those."""
    masked = redaction.without_credentials(text)
    return text if masked == text else f"{masked} ({files.checksum(text.encode())[:4]})"


def _stored_form(name: str, value: Any) -> Value:
    """Return a value as JSON can hold it. Anything else, such as a class, goes by its name."""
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
        return tuple(_stored_form(name, item) for item in value)  # type: ignore[misc]
    text = repr(value)
    if "<" not in getattr(value, "__qualname__", "<"):
        text = f"{value.__module__}.{value.__qualname__}"
    if " at 0x" in text:
        raise MupkitError(
            f"{name} has a value with no lasting name, {text}, so its trials could not be found "
            "again. List names, and look the objects up inside the function."
        )
    return _shareable(text)


def read_objects(space: Mapping[str, list[Any]]) -> Objects:
    """Key each setting's values by their stored forms. Numbers are put in ascending order."""
    objects = {}
    for name, values in space.items():
        given = [value.item() if isinstance(value, np.generic) else value for value in values]
        by_form = {_stored_form(f"space[{name!r}]", value): value for value in given}
        objects[name] = dict(sorted(by_form.items())) if is_numeric([*by_form]) else by_form
    return objects


def _starting_point(arguments: Arguments) -> Settings:
    """Return each range's value on the grid: its start, or else its middle."""
    for name, value in arguments.start.items():
        if name not in arguments.ranges:
            raise MupkitError(_bad_start(name, value))
    if not arguments.search:
        if arguments.start:
            raise MupkitError("start is for the ranges of a search; give it a number of trials.")
        return {}
    middles: Settings = {
        name: rounded(math.sqrt(low * high) if low > 0 else (low + high) / 2)
        for name, (low, high) in arguments.ranges.items()
    }
    return middles | arguments.start


def _require_consistent(design: Design) -> None:
    """Raise if the arguments, each of which is valid, do not go together."""
    grid, lr = design.grid, design.lr_name
    rates: list[Any] = [*(grid.space | grid.spans | design.ranges).get(lr or "", ())]
    varies = bool(grid.vary_batch or grid.vary_steps)
    if not grid.widths:
        raise MupkitError("widths is empty.")
    if grid.depths and len(grid.widths) > 1:
        raise MupkitError("depths takes one width.")
    if grid.space.keys() & (design.ranges | grid.spans).keys():
        raise MupkitError("A setting is in both space and ranges.")
    if grid.vary_batch and not design.batch_size:
        raise MupkitError("vary_batch needs batch_size.")
    if varies and not design.steps:
        raise MupkitError("vary_batch and vary_steps need steps.")
    if varies and not lr:
        raise MupkitError("Exponents need a setting named lr or learning_rate.")
    if rates and not (is_numeric(rates) and min(rates) > 0):
        raise MupkitError(f"{lr} takes positive numbers.")
    grid.require_within_limit()


def as_design(arguments: Arguments, objects: Objects, argument: Callable[[str], str]) -> Design:
    """Return the sweep that the arguments ask for. Raise if there is no such sweep.

    Ranges are the search's if there is one, and otherwise the grid's.
    """
    if arguments.search:
        require("optuna", "search")
    grid = Grid(
        widths=arguments.widths,
        depths=arguments.depths,
        space={name: [*values] for name, values in objects.items()},
        spans={} if arguments.search else arguments.ranges,
        budget=arguments.budget,
        seeds=limits.at_most(limits.SEEDS, arguments.seeds, "seeds"),
        control=False,
        search=limits.at_most(limits.SEARCH_TRIALS, arguments.search, "search"),
        confirm=limits.at_most(
            limits.SEEDS, confirming_seeds(arguments.confirm, arguments.search), "confirm"
        ),
        vary_batch=arguments.vary_batch,
        vary_steps=arguments.vary_steps,
    )
    design = Design(
        grid=grid,
        defaults=_starting_point(arguments),
        ranges=arguments.ranges if arguments.search else {},
        batch_size=arguments.batch_size,
        steps=arguments.steps,
        argument=argument,
    )
    _require_consistent(design)
    return design
