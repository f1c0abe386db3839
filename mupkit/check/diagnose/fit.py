"""Turn measurements into exponents: log-log slopes against the width or the depth."""

import math
from collections.abc import Iterable
from statistics import fmean

from mupkit.check.thresholds import THRESHOLDS
from mupkit.util.stored import Data


class Fit(Data):
    """log y = exponent * log size + c, by least squares."""

    exponent: float
    scatter: float
    """The standard deviation of the logarithms about the line."""
    leverage: float
    """The exponent's standard error for each unit of scatter."""

    @property
    def error(self) -> float:
        return self.scatter * self.leverage


def fit(points: Iterable[tuple[float, float]]) -> Fit | None:
    """None unless there are positive, finite values at two sizes or more."""
    usable = [(math.log(x), math.log(y)) for x, y in points if 0 < y < math.inf]
    if len({x for x, _ in usable}) < 2:
        return None
    # NumPy would take several times as long over so few points.
    xs, ys = zip(*usable, strict=True)
    mean_x, mean_y = fmean(xs), fmean(ys)
    centered = [(x - mean_x, y - mean_y) for x, y in usable]
    squares = sum(x * x for x, _ in centered)
    exponent, scatter = sum(x * y for x, y in centered) / squares, THRESHOLDS.two_point_scatter
    if len(usable) > 2:
        scatter = math.sqrt(sum((y - exponent * x) ** 2 for x, y in centered) / (len(usable) - 2))
    return Fit(exponent=exponent, scatter=scatter, leverage=1 / math.sqrt(squares))


def slope(points: Iterable[tuple[float, float]]) -> float | None:
    line = fit(points)
    return line.exponent if line else None
