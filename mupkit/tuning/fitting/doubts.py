"""Reasons not to trust a fit's optima. Each opens in lower case, to go into a sentence."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.landscapes import usual_noise
from mupkit.tuning.fitting.optimum import CLEARLY, DEVIATE
from mupkit.tuning.fitting.valleys import Valley


def _where(analysis: Analysis, test: Callable[[Valley], object]) -> str:
    """Name the sizes whose valleys pass a test. Empty if there are none."""
    return analysis.runs.describe_all([v.size for v in analysis.valleys.values() if test(v)])


def _in_line_with_best(valley: Valley, name: str) -> NDArray[np.bool_]:
    """Return which points differ from the best in this setting alone."""
    points, axis = valley.points, [*valley.optima].index(name)
    return np.asarray(np.delete(points.places == points.best, axis, 1).all(1))


def is_unused(valley: Valley, name: str) -> bool:
    """Return whether a setting's values all give exactly the best point's loss."""
    losses = valley.points.losses[_in_line_with_best(valley, name)]
    return len(losses) > 1 and len({*losses}) == 1


def _ridges(valley: Valley, name: str) -> list[float]:
    """Return a setting's places that are worse than both neighbours, between two low points."""
    points, axis = valley.points, [*valley.optima].index(name)
    line = points[_in_line_with_best(valley, name) & points.finished]
    line = line[line.places[:, axis].argsort()]
    losses, ridges = line.losses, []
    for row in range(1, len(losses) - 1):
        floor = max(losses[:row].min(), losses[row + 1 :].min())
        is_peak = losses[row] >= max(losses[row - 1], losses[row + 1])
        is_clear = losses[row] - floor > CLEARLY * usual_noise([points])
        # Runs high on a wall scatter, and hide no optimum.
        if is_peak and is_clear and floor <= np.median(losses):
            ridges.append(line.places[row, axis])
    return ridges


def _has_two_valleys(analysis: Analysis, name: str) -> bool:
    """Return whether most sizes have a ridge in one place. At one size, noise has them too."""
    valleys = analysis.valleys.values()
    counts = Counter(place for valley in valleys for place in _ridges(valley, name))
    return max(counts.values(), default=0) > max(1, len(valleys) / 2)


def _of_setting(analysis: Analysis, name: str) -> list[str]:
    argument = analysis.runs.argument(name)
    if where := _where(analysis, lambda valley: is_unused(valley, name)):
        return [f"{name} makes no difference at {where}; see that training uses it."]
    if analysis.runs.scales[name].kind == "choice":
        return []
    doubts = []
    if where := _where(analysis, lambda valley: valley.optima[name].on_edge):
        doubts.append(f"the optimum of {where} is on the grid's edge; widen {argument}.")
    if where := _where(analysis, lambda valley: valley.optima[name].is_beside_wall):
        doubts.append(
            f"the best {name} of {where} is next to one that diverged or blew up; add values "
            f"between them to {argument}."
        )
    if _has_two_valleys(analysis, name):
        doubts.append(
            f"the loss has two valleys in {name}, and the fitted optimum may lie between them; "
            f"narrow {argument} to one."
        )
    return doubts


def _is_unstable(valley: Valley) -> bool:
    return bool(valley.points.failures[valley.points.losses.argmin()])


def _of_seeds(analysis: Analysis) -> list[str]:
    runs, doubts = analysis.runs, []
    if where := _where(analysis, _is_unstable):
        doubts.append(
            f"some runs diverged at the best point of {where}, which is fitted to those that "
            "finished. The big run may diverge too."
        )
    if runs.seeds is not None and analysis.valleys and analysis.is_unrepeated:
        finished = np.flatnonzero(np.isfinite(runs.losses)).tolist()
        seeds: dict[float, set[object]] = {}
        for row in finished:
            seeds.setdefault(runs.losses[row], set()).add(str(runs.seeds[row]))
        if all(len(found) > 1 for found in seeds.values()):
            doubts.append(
                "every seed gave the same loss, so they count as one; see that training uses its "
                "seed."
            )
    return doubts


def larger_but_worse(analysis: Analysis) -> tuple[Valley, Valley] | None:
    """Return a size, and the largest, if the largest has the higher loss beyond noise."""
    tuned = [v for v in analysis.valleys.values() if v.points.finished.sum() > 1]
    *others, largest = tuned or analysis.valleys.values()
    smaller = [valley for valley in others if np.less_equal(valley.size, largest.size).all()]
    best = min(smaller, key=lambda valley: valley.loss, default=None)
    if best and largest.loss - best.loss > DEVIATE * largest.noise_between_points:
        return best, largest
    return None


def find_doubts(analysis: Analysis) -> list[str]:
    runs, doubts = analysis.runs, []
    if analysis.lost_sizes:
        rates = [name for name in runs.settings if vocabulary.is_learning_rate(name)]
        advice = f"; lower {runs.argument(rates[0])}" if rates else ""
        doubts.append(f"each point of {runs.describe_all(analysis.lost_sizes)} diverged{advice}.")
    if not analysis.valleys:
        return doubts
    for name in analysis.varied:
        doubts += _of_setting(analysis, name)
    doubts += _of_seeds(analysis)
    if where := _where(analysis, lambda valley: valley.landscape.outliers):
        doubts.append(
            f"some losses of {where} lie far off the valley of the rest, and are left out."
        )
    if pair := larger_but_worse(analysis):
        small, large = (f"{runs.describe(v.size)} ({v.loss:.5g})" for v in pair)
        doubts.append(
            f"the best loss is worse at {large} than at {small}. The runs may be too short for "
            "size to pay."
        )
    return doubts
