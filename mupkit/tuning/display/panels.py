"""What a panel holds. The picture and the page draw the same ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, kw_only=True)
class Axis:
    label: str
    is_log: bool = False
    limits: tuple[float, float] | None = None
    """Without them, the axis holds all that is drawn."""
    least_span: float = 0.0
    """In octaves, on a logarithmic axis. It makes a flat line look flat."""
    names: Sequence[str] = ()
    """For values that are no numbers. They are placed at 0, 1, 2 and so on."""

    def around(self, drawn: Sequence[ArrayLike]) -> tuple[float, float]:
        """Return the limits, given the values that are drawn along the axis."""
        if self.limits:
            return self.limits
        values = np.concatenate([[], *map(np.ravel, drawn)])
        values = values[np.isfinite(values)] if np.isfinite(values).any() else np.ones(1)
        if self.is_log:
            values = np.log2(values)
        reach = max(0.56 * np.ptp(values), self.least_span / 2) or max(0.5, abs(values[0]) / 20)
        ends = (values.min() + values.max()) / 2 + np.array([-reach, reach])
        low, high = (2**ends if self.is_log else ends).tolist()
        return low, high


@dataclass(frozen=True, kw_only=True)
class Trace:
    label: str
    """Traces with one label have one colour."""
    style: Literal["dots", "line"]
    x: ArrayLike
    y: ArrayLike
    """Not finite where training diverged, which a cross at the top shows."""
    band: tuple[ArrayLike, ArrayLike] | None = None
    """In y. Dots show it as bars."""
    best: tuple[float, float] | None = None
    best_interval: tuple[float, float] | None = None
    """In x."""
    shade: float | None = None
    """From 0 to 1, its place among ordered traces, such as those of the sizes."""
    kind: str | None = None
    """Traces of one kind share an entry in the legend."""
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Panel:
    title: str
    group: str
    """By this, and by the subject, a page filters its panels."""
    subject: str
    x: Axis
    y: Axis
    traces: Sequence[Trace]

    @property
    def x_limits(self) -> tuple[float, float]:
        return self.x.around([trace.x for trace in self.traces])

    @property
    def y_limits(self) -> tuple[float, float]:
        return self.y.around([y for trace in self.traces for y in (trace.y, *(trace.band or ()))])
