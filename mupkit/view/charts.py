"""The data of a page's interactive charts, as templates/chart.js reads it."""

from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike

Numbers = list[float | None]


class Series(TypedDict):
    """One thing that may have a curve in each panel."""

    name: str
    colour: str
    kind: NotRequired[str]
    """Series of one kind share an entry in the legend."""
    fault: NotRequired[bool]


class Curve(TypedDict):
    series: int
    y: Numbers
    x: NotRequired[list[float]]
    """In place of the panel's."""
    style: NotRequired[Literal["dots", "line"]]
    """Only those. Dots show their band as bars."""
    band: NotRequired[tuple[Numbers, Numbers]]
    broken: NotRequired[list[int]]
    """The points at which a run gave NaN or infinity."""
    evidence: NotRequired[bool]
    slope: NotRequired[float]
    best: NotRequired[tuple[float, float]]
    note: NotRequired[str]


class Scale(TypedDict):
    label: str
    log: bool
    limits: NotRequired[tuple[float, float]]
    """Without them, the scale fits the chart's visible curves."""
    ticks: NotRequired[list[tuple[float, str]]]


class Panel(TypedDict):
    title: str
    facets: dict[str, str]
    """By filter, the choice that shows this panel."""
    x: list[float]
    x_scale: Scale
    y_scale: Scale
    curves: list[Curve]


class Chart(TypedDict):
    series: list[Series]
    rows: list[list[Panel]]
    dots: bool
    """Whether each point is marked."""


def numbers(values: ArrayLike, digits: int = 3) -> Any:
    """Return nested lists for JSON: rounded to keep the page small, and None where not finite."""
    array = np.asarray(values, dtype=float)
    finite = np.isfinite(array)
    rounded = np.full(array.shape, None)
    rounded[finite] = [float(f"{value:.{digits}g}") for value in array[finite].tolist()]
    return rounded.tolist()
