"""One trial of a sweep, and its result."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mupkit.jobs.pools import Failure
from mupkit.util.plain_data import Measured
from mupkit.util.stored import Data

Scalar = bool | int | float | str | None
Value = Scalar | tuple[Scalar, ...]
Settings = dict[str, Value]


class Size(Data):
    width: int
    depth: int | None = None
    batch_size: int | None = None
    """None for the sweep's own, as is `steps`."""
    steps: int | None = None


class Trial(Size):
    settings: Settings
    """Those that it leaves out have the sweep's defaults."""
    seed: int
    parametrization: str = "mup"
    search: int | None = None
    """The trial's number in a search."""

    @property
    def key(self) -> str:
        if self.search is not None:
            return search_key(self.search)
        values = " ".join(repr(self.settings[name]) for name in sorted(self.settings))
        facts = f"{self.parametrization} {self.width} {self.depth} {values} {self.seed}"
        if self.batch_size or self.steps:
            facts += f" {self.batch_size} {self.steps}"
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    @property
    def size(self) -> Size:
        return Size(**self.model_dump(include={*Size.model_fields}))

    def describe(self) -> str:
        facts = {name: value for name, value in self.size if value} | self.settings
        texts = [f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in facts.items()]
        control = [] if self.parametrization == "mup" else ["the control"]
        return ", ".join([*control, *texts, f"seed {self.seed}"])


class TrialResult(Trial):
    loss: Measured
    diverged: bool
    pruned: bool = False
    reports: dict[int, Measured] = {}
    """By step, the losses that a search's trial reported on its way."""
    flops: float = 0.0
    losses_given: int = 0
    """How many a command printed or wrote, of which `loss` is the last."""
    seconds: float
    rank: int

    @property
    def score(self) -> float:
        """The loss, which is infinite for a trial that diverged or was pruned."""
        return self.loss if math.isfinite(self.loss) else math.inf


@dataclass(frozen=True)
class FailedTrial:
    """A trial that crashed, timed out or was cancelled at every attempt. It has no loss."""

    trial: Trial
    failure: Failure
    log: Path | None

    def describe(self) -> str:
        log = f" Its log is {self.log}." if self.log else ""
        return f"The trial with {self.trial.describe()} gave no result. {self.failure.problem}{log}"


def search_key(number: int) -> str:
    return f"search-{number}"


def mean_score(results: Iterable[TrialResult]) -> float:
    """Return NaN if there are no results."""
    scores = [result.score for result in results]
    return sum(scores) / len(scores) if scores else math.nan


def rounded(value: float) -> float:
    """Round to four digits, so that a trial's key outlasts the last bits of a fit."""
    return float(f"{value:.4g}")
