"""Whether each setting's optimum stays in place as the size grows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from mupkit.tuning.fitting.optimum import CLEARLY
from mupkit.tuning.fitting.scales import Scale
from mupkit.tuning.fitting.size_axes import SizeAxes
from mupkit.tuning.fitting.trends import Trend, fit_trend
from mupkit.tuning.fitting.valleys import Valley

Verdict = Literal["transfers", "drifts", "inconclusive"]
FLAT = 0.25
"""A setting transfers if its exponent's interval is within this of 0. SP's exponent is near -1."""
MOVING = 0.1
"""But it drifts if that interval is wholly beyond this, and the exponent is clearly not 0."""


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """One setting's verdict, and what that rests on."""

    name: str
    verdict: Verdict
    valleys: Sequence[Valley]
    """Those in which the setting was varied."""
    is_choice: bool = False
    """Whether the best value was compared as one of a list, and has no trend."""
    trend: Trend | None = None
    by_size: Sequence[Verdict] = ()
    """The verdict on each of the trend's exponents."""
    is_bound: bool = False
    """Whether the trend takes in optima that are off the grid, and so understates a drift."""
    onward: Trend | None = None
    """What larger sizes would follow. If a drift levels off, that is the trend after it has."""
    levels_off_at: Valley | None = None

    @property
    def forecasting(self) -> Trend | None:
        """The trend by which to forecast. One that is only a bound will not do."""
        return None if self.is_bound else self.onward


def _judge_exponent(trend: Trend, axis: int) -> Verdict:
    low, high = trend.interval(axis)
    is_clear = abs(trend.exponents[axis]) > CLEARLY * trend.errors[axis]
    if is_clear and (low > MOVING or high < -MOVING):
        return "drifts"
    return "transfers" if low > -FLAT and high < FLAT else "inconclusive"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict on a whole, from those on its parts. Nothing transfers untested."""
    found = {*verdicts}
    if "drifts" in found:
        return "drifts"
    return "transfers" if found == {"transfers"} else "inconclusive"


def lead_over(valley: Valley, name: str, place: float) -> float:
    """Return a valley's best point's lead over the best with this value. NaN if none has it."""
    points = valley.points
    has_value = valley.places_of(name) == place
    return points.losses[has_value].min() - points.losses.min() if has_value.any() else math.nan


def _judge_choice(name: str, valleys: Sequence[Valley]) -> Verdict:
    """The smallest size's choice transfers if it stays the best, and drifts if it clearly loses."""
    verdicts: list[Verdict] = []
    for valley in valleys[1:]:
        lead = lead_over(valley, name, valleys[0].optima[name].tried)
        if lead > CLEARLY * valley.noise_between_points:
            verdicts.append("drifts")
        else:
            verdicts.append("transfers" if lead == 0 else "inconclusive")
    return worst(verdicts)


def _trend(name: str, valleys: Sequence[Valley], axes: SizeAxes) -> Trend | None:
    coordinates = axes.coordinates([valley.size for valley in valleys])
    return fit_trend(coordinates, [valley.optima[name] for valley in valleys])


def _levelling_off(
    name: str, valleys: Sequence[Valley], axes: SizeAxes
) -> tuple[Valley, Trend] | tuple[None, None]:
    """Return the size from which a drift has clearly slowed, and the trend from there on."""
    found: tuple[Valley, Trend] | tuple[None, None] = None, None
    for split in range(1, len(valleys) - 1):
        early, late = (_trend(name, part, axes) for part in (valleys[: split + 1], valleys[split:]))
        if not (early and late):
            continue
        before, after = abs(early.exponents[0]), abs(late.exponents[0])
        is_clear = before - after > CLEARLY * math.hypot(*early.errors, *late.errors)
        if is_clear and after < min(2 * FLAT, before * 2 / 3):
            found = valleys[split], late
            if after < MOVING:
                break
    return found


def judge(name: str, scale: Scale, valleys: Sequence[Valley], axes: SizeAxes) -> Judgement:
    varied = [valley for valley in valleys if valley.optima[name].is_varied]
    optima = [valley.optima[name] for valley in varied]
    if scale.kind == "choice" or (optima and all(o.place == scale.zero for o in optima)):
        verdict = _judge_choice(name, varied)
        return Judgement(name=name, verdict=verdict, valleys=varied, is_choice=True)
    on_grid = [valley for valley in varied if not valley.optima[name].on_edge]
    trend = _trend(name, on_grid, axes)
    is_bound = trend is None
    if is_bound and len({optimum.place for optimum in optima}) > 1:
        trend = _trend(name, varied, axes)
    if trend is None:
        return Judgement(name=name, verdict="inconclusive", valleys=varied)
    # A size whose optimum is off the grid may be the very one at which transfer fails.
    is_seen = len(on_grid) == len(varied) and optima[-1].is_bracketed
    # Noise alone has a lowest point at each size too.
    stands_out = sum(any(valley.clear_sides(name)) for valley in varied) > 1
    is_allowed = {"transfers": is_seen, "drifts": stands_out, "inconclusive": True}
    by_exponent = [_judge_exponent(trend, axis) for axis in range(len(axes.free))]
    by_size: list[Verdict] = [v if is_allowed[v] else "inconclusive" for v in by_exponent]
    verdict = worst(by_size)
    level, onward = None, None
    if verdict == "drifts" and len(axes.free) == 1 and is_seen:
        level, onward = _levelling_off(name, on_grid, axes)
    return Judgement(
        name=name,
        verdict=verdict,
        valleys=varied,
        trend=trend,
        by_size=by_size,
        is_bound=is_bound,
        onward=onward or trend,
        levels_off_at=level,
    )
