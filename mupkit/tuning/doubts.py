"""Reasons not to trust a sweep's optimum."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mupkit.tuning.design import Design
from mupkit.tuning.fits import Fit, best_point, is_continuous, loss_table
from mupkit.tuning.search import search_ranges
from mupkit.tuning.trials import Settings, TrialResult

MOST_DRIFT = 1.0  # octaves
_RANGE_MARGIN = 0.03


def of_grid(design: Design, size: int, results: Sequence[TrialResult], fit: Fit) -> list[str]:
    """Return the warnings on one size's trials."""
    space, where = design.grid.space, f"{design.grid.axis} {size}"
    if not math.isfinite(fit.loss):
        return [
            f"every trial of {where} diverged; lower {design.argument(design.lr_name or 'lr')}."
        ]
    means, warnings = loss_table(results, space).mean(-1), []
    at = best_point(means)
    for axis, (name, values) in enumerate(space.items()):
        line = means[(*at[:axis], slice(None), *at[axis + 1 :])]
        if len(values) > 1 and (line == line[0]).all():
            warnings.append(f"{name} makes no difference at {where}; see that training uses it.")
        elif fit.estimates[name].on_edge:
            warnings.append(
                f"the optimum of {where} is on the grid's edge; widen {design.argument(name)}."
            )
        elif is_continuous(values) and np.isinf(line[max(0, at[axis] - 1) : at[axis] + 2]).any():
            warnings.append(
                f"the best {name} of {where} is next to one that diverged, and is not fitted; add "
                f"values between them to {design.argument(name)}."
            )
    return warnings


def drift(fits: Mapping[int, Fit], name: str) -> float:
    """Return the octaves between a setting's extreme optima; NaN if every trial diverged."""
    optima: list[Any] = [f.estimates[name].value for f in fits.values() if math.isfinite(f.loss)]
    return math.log2(max(optima) / min(optima)) if optima and min(optima) > 0 else math.nan


def of_transfer(design: Design, fits: Mapping[int, Fit]) -> list[str]:
    """Return a warning if the best learning rate moves with the size, as under muP it must not."""
    name, axis = design.lr_name, design.grid.axis
    if len(fits) < 2 or name not in next(iter(fits.values())).estimates:
        return []
    if (octaves := drift(fits, name)) > MOST_DRIFT:
        return [
            f"the best {name} drifts {octaves:.1f} octaves from {axis} {min(fits)} to {max(fits)}, "
            "so it may not transfer. Run the coordinate check, or add seeds."
        ]
    return []


def of_search(design: Design, winner: Settings) -> list[str]:
    """Return a warning for each of the winner's settings that is at an end of its range."""
    warnings = []
    for name, (low, high) in search_ranges(design).items():
        value: Any = winner[name]
        scale: Any = math.log if min(low, value) > 0 else float
        place = (scale(value) - scale(low)) / (scale(high) - scale(low))
        if value != 0 and not _RANGE_MARGIN < place < 1 - _RANGE_MARGIN:
            warnings.append(
                f"the best {name}, {value:.3g}, is at an end of the searched {low:.3g} to "
                f"{high:.3g}; change {design.argument(name)}."
            )
    return warnings
