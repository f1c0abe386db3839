"""Reduce a panel to plain shapes, so that the page and the picture draw the same ones."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from mupkit.view.charts import RED, Axis, Numbers, Panel, Trace

Shape = Literal["area", "line", "dashes", "dot", "star", "cross"]

_CROSS_HEIGHT = 0.97
_FEW_LINES = 40


class Mark(NamedTuple):
    trace: Trace
    x: list[float]
    y: list[float]
    """NaN leaves a gap in a line. A dot, a star or a cross has one point."""

    @property
    def colour(self) -> str:
        return RED if self.trace.shows_fault else self.trace.series.colour


class Layer(NamedTuple):
    """Marks of one shape, which either library draws in one call."""

    shape: Shape
    marks: Sequence[Mark]
    size: float = 0.0
    """A line's width or a point's, in pixels."""
    opacity: float = 1.0


def _placed(values: Numbers, axis: Axis) -> list[float]:
    """Return the values, with NaN for each that the axis has no place for."""
    least = 0.0 if axis.is_log else -math.inf
    return [float(value) if least < value < math.inf else math.nan for value in values]


def _clipped(values: Numbers, limits: tuple[float, float]) -> list[float]:
    """Return the ends of intervals, which may be unbounded, within a panel."""
    return [min(max(float(value), limits[0]), limits[1]) for value in values]


def outline(trace: Trace, panel: Panel) -> Mark:
    return Mark(trace, _placed(trace.x, panel.x), _placed(trace.y, panel.y))


def _points(mark: Mark) -> Iterator[Mark]:
    for x, y in zip(mark.x, mark.y, strict=True):
        if not math.isnan(x + y):
            yield Mark(mark.trace, [x], [y])


def _lone_points(line: Mark) -> Iterator[Mark]:
    """Yield the points that have no neighbour, and so make no line."""
    gaps = [True, *map(math.isnan, line.y), True]
    for index, (x, y) in enumerate(zip(line.x, line.y, strict=True)):
        if gaps[index] and gaps[index + 2] and not gaps[index + 1]:
            yield Mark(line.trace, [x], [y])


def _areas(line: Mark, panel: Panel) -> Iterator[Mark]:
    if line.trace.band:
        low, high = (_clipped(end, panel.y_limits) for end in line.trace.band)
        points = [
            point for point in zip(line.x, low, high, strict=True) if math.isfinite(sum(point))
        ]
        if points:
            x, low, high = map(list, zip(*points, strict=True))
            yield Mark(line.trace, x + x[::-1], low + high[::-1])


def _bars(dots: Mark, panel: Panel) -> Iterator[Mark]:
    trace = dots.trace
    for index, (x, y) in enumerate(zip(dots.x, dots.y, strict=True)):
        if trace.band and not math.isnan(y):
            yield Mark(trace, [x, x], _clipped([end[index] for end in trace.band], panel.y_limits))
        if trace.x_band:
            ends = _clipped([end[index] for end in trace.x_band], panel.x_limits)
            yield Mark(trace, ends, [y, y])


def _crosses(panel: Panel) -> list[Mark]:
    low, high = panel.y_limits
    top = low + _CROSS_HEIGHT * (high - low)
    if panel.y.is_log:
        top = low ** (1 - _CROSS_HEIGHT) * high**_CROSS_HEIGHT
    return [Mark(trace, [float(x)], [top]) for trace in panel.traces for x in trace.broken]


def _thinning(count: int) -> float:
    """Return the factor on a line's width that keeps so many lines apart."""
    return min(1.0, (_FEW_LINES / max(count, 1)) ** 0.4)


def layers(panel: Panel) -> list[Layer]:
    """Return all that a panel draws, from bottom to top."""
    outlines = [outline(trace, panel) for trace in panel.traces]

    def styled(*styles: str) -> list[Mark]:
        return [mark for mark in outlines if mark.trace.style in styles]

    lines = styled("line")
    sound = [line for line in lines if not line.trace.shows_fault]
    faulty = [line for line in lines if line.trace.shows_fault]
    areas = [area for line in styled("area", "line") for area in _areas(line, panel)]
    bars = [bar for dots in styled("dots", "star") for bar in _bars(dots, panel)]
    dots = [dot for mark in styled("dots") for dot in _points(mark)]
    dots += [dot for line in lines for dot in _lone_points(line)]
    every = [
        Layer("area", areas, opacity=0.18 * _thinning(len(lines)) ** 2),
        Layer("dashes", styled("dashes"), 1.5),
        Layer("line", sound, 1.8 * _thinning(len(sound))),
        Layer("line", faulty, 2.6 * _thinning(len(faulty))),
        Layer("line", bars, 1.0),
        Layer("dot", dots, 6.0),
        Layer("star", [star for mark in styled("star") for star in _points(mark)], 15.0),
        Layer("cross", _crosses(panel), 9.0),
    ]
    return [layer for layer in every if layer.marks]
