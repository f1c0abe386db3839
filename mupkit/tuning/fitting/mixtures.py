"""Refuse a table that holds several experiments, whose runs would pass for repeats."""

import numpy as np
import pandas as pd
from scipy import special

from mupkit.errors import MupkitError
from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.fitting.runs import Runs

_MOST_LEVELS = 20
_CHANCE = 1e-4
"""Of refusing a column that makes no difference."""


def _matters(table: pd.DataFrame) -> bool:
    """Return whether most points have several levels, and the level decides their runs' order."""
    by_point = table.groupby("point")
    is_mixed = by_point["level"].transform("nunique") > 1
    if is_mixed.mean() < 0.5:
        return False
    # Ranks, as in Friedman's test, so that a blow-up counts no more than any other loss.
    table = table[is_mixed]
    ranks = table.groupby("point")["loss"].rank(pct=True)
    ranks -= ranks.groupby(table["point"]).transform("mean")
    if not ranks.any():
        return False
    variance = (ranks**2).sum() / (len(ranks) - table["point"].nunique())
    # A level may win at one size and lose at another, or on one side of the valley.
    by_level = ranks.groupby([table["size"], table["is_high"], table["level"]])
    statistic = (by_level.sum() ** 2 / by_level.size()).sum() / variance
    freedom = by_level.ngroups - table.groupby(["size", "is_high"]).ngroups
    return bool(special.chdtrc(freedom, statistic) < _CHANCE)


def refuse_mixtures(runs: Runs, others: pd.DataFrame) -> None:
    """Raise if one of the table's other columns tells runs apart that the fit would average."""
    sizes = np.zeros(len(runs.losses))
    for index, rows in enumerate(runs.by_size.values()):
        sizes[rows] = index
    points = np.unique(np.column_stack([sizes, runs.places]), axis=0, return_inverse=True)[
        1
    ].ravel()
    if np.mean(np.bincount(points)[points] > 1) < 0.5:
        return
    is_high = runs.places[:, 0] > np.median(runs.places[:, 0])
    table = pd.DataFrame({"size": sizes, "point": points, "is_high": is_high, "loss": runs.losses})
    for name, cells in others.items():
        table["level"], levels = pd.factorize(cells.map(str).to_numpy())
        is_factor = 1 < len(levels) <= min(_MOST_LEVELS, len(table) / 4)
        is_suspect = is_factor and not vocabulary.is_bookkeeping(str(name))
        if is_suspect and _matters(table[np.isfinite(runs.losses)]):
            raise MupkitError(
                f"Runs with the same sizes and settings differ in {name!r}, and their losses go "
                f"with it, so they are no repeats. Make it a size or a setting, or choose one "
                f"value with `where` (--where). If it only numbers the repeats, name it seed."
            )
