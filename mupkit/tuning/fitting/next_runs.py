"""The runs that would settle an inconclusive verdict."""

import math
from collections.abc import Iterable

import numpy as np

from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.doubts import is_unused
from mupkit.tuning.fitting.optimum import DEVIATE
from mupkit.tuning.fitting.runs import Sizes, as_text
from mupkit.tuning.fitting.trends import fit_trend
from mupkit.tuning.fitting.verdicts import MOVING, Judgement

_MOST_LINES = 6
NOISY = 0.25
"""The share of noise in the optima's errors from which seeds help more than a finer grid."""
_MOST_OCTAVES = 5


def _values(analysis: Analysis, name: str, places: Iterable[float]) -> str:
    scale = analysis.runs.scales[name].model_copy(update={"listed": ()})
    return ", ".join(map(as_text, sorted({scale.value(place) for place in places})))


def _beyond_edges(analysis: Analysis, judged: Judgement) -> list[str]:
    """Extend each grid that does not hold its optimum."""
    by_values: dict[str, list[Sizes]] = {}
    for valley in judged.valleys:
        ends = [end for end in valley.optima[judged.name].ends if end.is_open]
        places = [end.last + steps * (end.place - end.last) for end in ends for steps in (1, 2)]
        if places:
            by_values.setdefault(_values(analysis, judged.name, places), []).append(valley.size)
    return [
        f"At {analysis.runs.describe_all(sizes)}, add {judged.name} {values}."
        for values, sizes in [*by_values.items()][-_MOST_LINES:]
    ]


def _narrowing(analysis: Analysis, judged: Judgement, axis: int) -> str:
    """Say what would make one exponent's interval narrow enough for a verdict."""
    assert judged.trend and judged.onward
    name, axes = judged.name, analysis.axes
    valleys = [valley for valley in judged.valleys if not valley.optima[name].on_edge]
    optima = [valley.optima[name] for valley in valleys]
    coordinates = axes.coordinates([valley.size for valley in valleys])
    reach = DEVIATE * judged.trend.errors[axis]
    wanted = min(MOVING, reach * 2 / 3)
    step, ways = min(optima[-1].step, 1.0), []
    for octaves in range(1, _MOST_OCTAVES + 1):
        further = coordinates[-1].copy()
        further[axis] = coordinates[:, axis].max() + octaves
        trend = fit_trend(np.vstack([coordinates, further]), [*optima, optima[-1]])
        if trend and DEVIATE * trend.errors[axis] <= wanted:
            values = _values(analysis, name, judged.onward.at(further)[0] + step * np.arange(-2, 3))
            ways.append(f"run {analysis.runs.describe(axes.size_at(further))} with {name} {values}")
            break
    ends = analysis.runs.describe_all([valleys[0].size, valleys[-1].size])
    if np.mean([o.noise_share for o in optima]) > NOISY and not any(o.is_walled for o in optima):
        ways.append(f"run {math.ceil((reach / wanted) ** 2)} times as many seeds at {ends}")
    else:
        gaps = [o.tried + side * o.step / 2 for o in (optima[0], optima[-1]) for side in (-1, 1)]
        ways.append(f"add {name} {_values(analysis, name, gaps)} at {ends}")
    return f"To narrow the exponent of {name} in {axes.free[axis]}, {', or '.join(ways)}."


def _for_setting(analysis: Analysis, judged: Judgement) -> list[str]:
    runs, name = analysis.runs, judged.name
    if any(is_unused(valley, name) for valley in judged.valleys):
        return [f"Make training use {name}, and run the same points again."]
    if judged.is_choice and len(judged.valleys) > 1:
        where = runs.describe_all([valley.size for valley in judged.valleys])
        return [f"Run each value of {name} on more seeds at {where}."]
    if not judged.is_choice and (extensions := _beyond_edges(analysis, judged)):
        return extensions
    if judged.trend is None or judged.is_bound:
        lacking = [size for size, v in analysis.valleys.items() if not v.optima[name].is_varied]
        where = runs.describe_all(lacking or [*analysis.valleys])
        return [f"Run at least three values of {name} at {where}."]
    return [
        _narrowing(analysis, judged, axis)
        for axis, verdict in enumerate(judged.by_size)
        if verdict == "inconclusive"
    ]


def find_next_runs(analysis: Analysis) -> list[str]:
    runs, advice = analysis.runs, []
    if analysis.verdict != "inconclusive" and "inconclusive" not in analysis.verdicts.values():
        return []
    if analysis.lost_sizes:
        advice.append(f"Find settings that train at {runs.describe_all(analysis.lost_sizes)}.")
    elif len(analysis.valleys) == 1:
        ((first, *others),) = analysis.valleys
        advice.append(f"Run the same points at {runs.describe((4 * first, *others))} or above.")
    if not analysis.varied:
        advice.append("Run at least three values of a setting at each size.")
    if len(analysis.valleys) > 1:
        for judged in analysis.judgements.values():
            if judged.verdict == "inconclusive":
                advice += _for_setting(analysis, judged)
    return advice
