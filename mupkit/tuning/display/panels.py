"""What a panel holds. The picture and the page draw the same ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike


@dataclass(frozen=True, kw_only=True)
class Axis:
    label: str
    is_log: bool = False
    limits: tuple[float, float] | None = None
    names: Sequence[str] = ()
    """For values that are no numbers. They are placed at 0, 1, 2 and so on."""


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
