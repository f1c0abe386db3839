"""Which trials a sweep has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

from mupkit.errors import MupkitError
from mupkit.tuning.ladder import Ladder
from mupkit.tuning.trials import Settings, Size, Trial, Value, search_key
from mupkit.util import limits
from mupkit.util.stored import Data

_CONFIRMING_SEEDS = 2
_LR_NAMES = ("lr", "learning_rate")


def confirming_seeds(stated: int | None, search: int) -> int:
    """Return the number of fresh seeds. Unless the user says, only a search's winner gets any."""
    if stated is not None:
        return stated
    return _CONFIRMING_SEEDS if search else 0


class Grid(Data):
    """The part of a sweep that may grow when it is run again."""

    widths: list[int]
    depths: list[int] = []
    space: dict[str, list[Value]]
    """Numbers are in ascending order."""
    spans: dict[str, tuple[float, float]] = {}
    """For each setting whose values the sweep chooses, the range to start from."""
    budget: int | None = None
    """The most trials of a grid with spans."""
    seeds: int = 1
    control: bool = True
    """Whether each point is also trained without muP."""
    search: int = 0
    confirm: int = 0
    """The number of fresh seeds on which the candidates are trained again."""
    vary_batch: list[int] = []
    vary_steps: list[int] = []

    @property
    def axis(self) -> Literal["width", "depth"]:
        return "depth" if self.depths else "width"

    @property
    def axis_values(self) -> list[int]:
        return self.depths or self.widths

    @property
    def sizes(self) -> list[Size]:
        """Each width at each depth. Settings are tuned at the first."""
        depths: Sequence[int | None] = self.depths or (None,)
        return [Size(width=width, depth=depth) for width, depth in product(self.widths, depths)]

    @property
    def parametrizations(self) -> tuple[str, ...]:
        return ("mup", "sp") if self.control else ("mup",)

    @property
    def points(self) -> list[Settings]:
        """Each choice of the listed values."""
        return [
            dict(zip(self.space, point, strict=True)) for point in product(*self.space.values())
        ]

    @property
    def ladders(self) -> dict[str, Ladder]:
        return {name: Ladder.across(name, *ends) for name, ends in self.spans.items()}

    @property
    def _trials_per_point(self) -> int:
        """At one size, for one value of each span."""
        choices = math.prod(len(values) for values in self.space.values())
        return len(self.parametrizations) * choices * self.seeds

    @property
    def trials_to_start(self) -> int:
        """Those of the coarse grid at one size."""
        return self._trials_per_point * math.prod(len(x.coarse) for x in self.ladders.values())

    @property
    def trial_budget(self) -> int:
        """`budget`, or else the number in the full grid. Widths yet to be chosen count as one."""
        sizes = max(1, len(self.widths)) * max(1, len(self.depths))
        values = math.prod(ladder.steps + 1 for ladder in self.ladders.values())
        return self.budget or sizes * self._trials_per_point * values

    @property
    def fresh_seeds(self) -> range:
        """The seeds of the later stages. No grid reaches these, however it grows."""
        return range(limits.SEEDS, limits.SEEDS + (self.confirm or self.seeds))

    def label(self, parametrization: str) -> str:
        if parametrization == "mup":
            return "muP"
        return "no depth rule" if self.depths else "SP"

    def require_within_limit(self) -> None:
        """Raise if the grid has too many trials, or a budget that does not suit it."""
        if self.budget and not self.spans:
            raise MupkitError("A budget is for a range, whose values the sweep chooses.")
        limits.at_most(limits.GRID_TRIALS, self.trial_budget, "The number of trials")
        if self.budget and self.budget < (least := self.trials_to_start * len(self.sizes)):
            raise MupkitError(
                f"A budget of {self.budget} is too small: the first look takes {least}."
            )

    def trials(self) -> list[Trial]:
        """Return the trials that depend on no result before them."""
        coarse = {name: [*map(x.value, x.coarse)] for name, x in self.ladders.items()}
        points = self.model_copy(update={"space": self.space | coarse}).points
        sizes = self.sizes[:1] if self.spans else self.sizes
        axes = sizes, range(self.seeds), self.parametrizations, points
        return [
            Trial(**dict(size), seed=seed, parametrization=name, settings=settings)
            for size, seed, name, settings in product(*axes)
        ]

    def all_keys(self) -> list[str]:
        """Return the keys of the grid's trials and the search's."""
        return [trial.key for trial in self.trials()] + [*map(search_key, range(self.search))]

    def departures(self, stored: "Grid") -> list[str]:
        """Describe each way in which this grid does more than add to a stored one."""
        kept = {
            # A search is run at the narrowest width, and the depth rule starts from the least.
            "widths": {*stored.widths} <= {*self.widths}
            and not (stored.search and self.widths[0] < stored.widths[0]),
            "depths": {*stored.depths} <= {*self.depths} and stored.depths[:1] == self.depths[:1],
            "spans": stored.spans.keys() == self.spans.keys(),
            "seeds": stored.seeds <= self.seeds,
            "search": stored.search <= self.search,
        }
        changes = {k: (getattr(stored, k), getattr(self, k)) for k in kept if not kept[k]}
        for name in stored.space | self.space:
            before, now = stored.space.get(name), self.space.get(name)
            if before is None or now is None or not {*before} <= {*now}:
                changes["lrs" if name == "lr" else name] = before, now
        if "spans" in changes:
            changes["the ranges"] = changes.pop("spans")
        return [f"{key} was {before} and is {now}" for key, (before, now) in changes.items()]


@dataclass(frozen=True, kw_only=True)
class Design:
    """A grid, and what its caller knows of the settings."""

    grid: Grid
    defaults: Settings = field(default_factory=dict)
    """On the grid, the values of the settings that are not in its space."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The bounds of each setting in the search, which covers the grid's space too."""
    starts: Sequence[Settings] = ()
    """The search's first trials, as changes to the grid's optimum."""
    batch_size: int | None = None
    steps: int | None = None
    takes_seed: bool = True
    argument: Callable[[str], str] = str
    """What the user changes to give a setting other values."""

    @property
    def lr_name(self) -> str | None:
        return next((name for name in _LR_NAMES if name in self.setting_names), None)

    @property
    def setting_names(self) -> list[str]:
        return [*dict.fromkeys([*self.grid.space, *self.grid.spans, *self.ranges])]

    def size_keywords(self, size: Size) -> dict[str, int | None]:
        """Return the width, and the other sizes that this sweep varies."""
        keywords: dict[str, int | None] = {"width": size.width}
        if self.grid.depths:
            keywords["depth"] = size.depth
        if self.grid.vary_batch:
            keywords["batch_size"] = size.batch_size or self.batch_size
        if self.grid.vary_batch or self.grid.vary_steps:
            keywords["steps"] = size.steps or self.steps
        return keywords
