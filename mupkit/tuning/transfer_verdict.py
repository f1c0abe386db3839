"""Whether a sweep's best settings hold from size to size, in words."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from mupkit.tuning import doubts
from mupkit.tuning.fits import Fit, is_continuous
from mupkit.tuning.panels import varied_settings
from mupkit.tuning.stages import Findings
from mupkit.tuning.trials import mean_score


@dataclass(frozen=True)
class TransferVerdict:
    verdict: Literal["pass", "fail", "inconclusive"]
    headline: str
    reasons: list[str]


def _compare(found: Findings, fits: Mapping[int, Fit], name: str) -> tuple[bool, str]:
    """Return whether one setting's optimum stays in place, and the words for what it does."""
    grid = found.design.grid
    sizes = f"from {grid.axis} {min(fits)} to {max(fits)}"
    octaves = math.nan
    if name not in grid.space or is_continuous(grid.space[name]):
        octaves = doubts.drift(fits, name)
    if not math.isnan(octaves):
        return octaves <= doubts.MOST_DRIFT, f"best {name} drifts {octaves:.2f} octaves {sizes}."
    is_same = len({fit.estimates[name].value for fit in fits.values()}) == 1
    return is_same, f"best {name} {'stays the same' if is_same else 'changes'} {sizes}."


def _trained(fits: Mapping[int, Fit]) -> dict[int, Fit]:
    return {size: fit for size, fit in fits.items() if math.isfinite(fit.loss)}


def _comparisons(found: Findings, parametrization: str) -> list[tuple[bool, str]]:
    fits, space = _trained(found.fits[parametrization]), found.design.grid.space
    varied = [name for name in varied_settings(found) if len(space[name]) > 1]
    return [_compare(found, fits, name) for name in varied] if len(fits) > 1 else []


def carried_losses(found: Findings, parametrization: str) -> dict[int, float]:
    """Return, by size, the loss at the grid point that was best at the smallest size."""
    fits = found.fits[parametrization]
    point = {name: best.tried for name, best in next(iter(fits.values())).estimates.items()}
    return {
        size: mean_score(r for r in found.on_grid(parametrization, size) if r.settings == point)
        for size in fits
    }


def is_falling(losses: Iterable[float]) -> bool:
    return all(after < before for before, after in pairwise(losses))


def judge_transfer(found: Findings) -> TransferVerdict:
    grid, axis = found.design.grid, found.design.grid.axis
    if not found.best:
        return TransferVerdict("fail", "no best settings were found", [])
    compared = [(holds, f"The {text}") for holds, text in _comparisons(found, "mup")]
    winner = _trained({getattr(curve.size, axis): curve.fit for curve in found.winner_curves})
    if len(winner) > 1:
        holds, text = _compare(found, winner, found.winner_curves[0].name)
        compared.append((holds, f"On fresh seeds, the winner's {text}"))
    reasons = [text for _, text in compared]
    if not is_falling(carried_losses(found, "mup").values()):
        reasons.append(
            f"At the carried grid point, the loss does not always fall as the {axis} grows."
        )
    if grid.control:
        reasons += [f"With {grid.label('sp')}, the {text}" for _, text in _comparisons(found, "sp")]
    if not compared:
        reason = f"That takes two {axis}s that train, and two values of a setting."
        return TransferVerdict(
            "inconclusive", f"the settings were not compared across {axis}s", [reason]
        )
    if not all(holds for holds, _ in compared):
        return TransferVerdict("fail", f"the best settings change with the {axis}", reasons)
    if found.warnings:
        return TransferVerdict(
            "inconclusive", f"the best settings may not hold across {axis}s", reasons
        )
    return TransferVerdict("pass", f"the best settings hold across {axis}s", reasons)
