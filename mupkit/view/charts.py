"""What a chart holds. `bokeh_chart` draws it on a page, and `picture` draws it with matplotlib."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Numbers = Sequence[float] | NDArray[np.float64]

RED, INK, GREY, GRID = "#c4161a", "#1c2126", "#59636e", "#eaedf0"
"""As in templates/page.css. Red is kept for faults."""
_MOST_OCTAVES = 900  # within a float's range


@dataclass(frozen=True, kw_only=True)
class Axis:
    label: str
    is_log: bool = False
    limits: tuple[float, float] | None = None
    """Without them, the axis holds all that its panel draws."""
    least_span: float = 0.0
    """In octaves, on a logarithmic axis. It makes a flat line look flat."""
    ticks: Mapping[float, str] = field(default_factory=dict)
    """Labels by their places, in place of round numbers."""

    def around(self, drawn: Sequence[Numbers]) -> tuple[float, float]:
        """Return the limits, given the values that are drawn along the axis."""
        if self.limits:
            return self.limits
        values = np.concatenate([[], *drawn])
        values = values[np.isfinite(values) & ((values > 0) | (not self.is_log))]
        if not values.size:
            values = np.ones(1)
        if self.is_log:
            values = np.log2(values)
        reach = max(0.56 * np.ptp(values), self.least_span / 2) or max(0.5, abs(values[0]) / 20)
        ends = (values.min() + values.max()) / 2 + np.array([-reach, reach])
        if self.is_log:
            ends = 2 ** ends.clip(-_MOST_OCTAVES, _MOST_OCTAVES)
        low, high = ends.tolist()
        return low, high

    def fixed_ticks(self, low: float, high: float) -> Mapping[float, str]:
        """Return labels by place, or none where evenly spaced ones will do."""
        decades = math.log10(high) - math.log10(low) if self.is_log else 0.0
        if self.ticks or decades < 0.6:
            return self.ticks
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil(decades / 6))
        places = [m * 10.0**p for p in powers for m in ((1, 2, 5) if decades < 2.2 else (1,))]
        return {place: self.text(place) for place in places if low <= place <= high}

    def text(self, value: float) -> str:
        return self.ticks.get(value) or f"{value:.5g}"


@dataclass(frozen=True)
class Series:
    """One thing that may be drawn in several panels. A reader filters and selects these."""

    name: str
    colour: str
    kind: str = ""
    at_fault: bool = False
    aliases: tuple[str, ...] = ()
    """Other names by which a filter finds it."""

    @property
    def legend(self) -> str:
        """Its entry in the legend, which the series of one kind share."""
        return self.kind or self.name


@dataclass(frozen=True, kw_only=True)
class Trace:
    series: Series
    style: Literal["line", "dashes", "dots", "star", "area"]
    """An area is the band alone."""
    x: Numbers
    y: Numbers
    band: tuple[Numbers, Numbers] | None = None
    """In y. Dots and stars show it as bars."""
    x_band: tuple[Numbers, Numbers] | None = None
    broken: Numbers = ()
    """The x at which a run gave no finite value, which a cross at the top shows."""
    shows_fault: bool = False
    """It is drawn in red."""
    note: str = ""
    tag: str = ""
    """Written beside its end in a picture, where a reader cannot point at it."""


@dataclass(frozen=True, kw_only=True)
class Panel:
    title: str
    x: Axis
    y: Axis
    traces: Sequence[Trace]
    """From bottom to top."""
    facets: Mapping[str, str] = field(default_factory=dict)
    """By the name of a page's filter, the choice that shows this panel."""

    @cached_property
    def x_limits(self) -> tuple[float, float]:
        return self.x.around([x for trace in self.traces for x in (trace.x, *(trace.x_band or ()))])

    @cached_property
    def y_limits(self) -> tuple[float, float]:
        return self.y.around([y for trace in self.traces for y in (trace.y, *(trace.band or ()))])


@dataclass(frozen=True)
class Chart:
    rows: Sequence[Sequence[Panel]]

    @property
    def panels(self) -> Iterator[Panel]:
        return (panel for row in self.rows for panel in row)

    @cached_property
    def series(self) -> list[Series]:
        return [*dict.fromkeys(trace.series for panel in self.panels for trace in panel.traces)]

    @property
    def legend(self) -> dict[str, str]:
        return legend(self.series)

    @property
    def facets(self) -> dict[str, list[str]]:
        """The choices of each filter that has more than one."""
        choices: dict[str, dict[str, None]] = {}
        for panel in self.panels:
            for name, choice in panel.facets.items():
                choices.setdefault(name, {})[choice] = None
        return {name: [*found] for name, found in choices.items() if len(found) > 1}


def rounded(values: Numbers, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]


def legend(series: Sequence[Series]) -> dict[str, str]:
    """Return each entry's colour."""
    return {each.legend: each.colour for each in series}
