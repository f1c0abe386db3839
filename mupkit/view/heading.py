"""The first line of every page and picture."""

from dataclasses import dataclass
from typing import Literal

from mupkit.view.charts import RED

Look = Literal["pass", "fail", "inconclusive"]
_COLOURS = {"pass": "#17702f", "fail": RED, "inconclusive": "#8a5a00"}  # as in page.css


@dataclass(frozen=True)
class Heading:
    """As in "Coordinate check of train.py: fail"."""

    kind: str
    subject: str | None
    outcome: str
    look: Look

    @property
    def opening(self) -> str:
        return f"{self.kind} of {self.subject}" if self.subject else self.kind

    @property
    def colour(self) -> str:
        return _COLOURS[self.look]

    def __str__(self) -> str:
        return f"{self.opening}: {self.outcome}"
