"""Refuse a table that holds several experiments, whose runs would pass for repeats."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mupkit.errors import MupkitError
from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.fitting.runs import Runs
from mupkit.tuning.fitting.valleys import find_valleys

_MOST_LEVELS = 20
_NOISIER = 3.0
"""Runs are no repeats if they are this many times as noisy together as they are apart."""


def _noise(runs: Runs) -> float:
    noises = [valley.noise for valley in find_valleys(runs).values()]
    return float(np.mean(noises)) if noises else 0.0


def refuse_mixtures(runs: Runs, others: pd.DataFrame) -> None:
    """Raise if one of the table's other columns tells runs apart that the fit would average."""
    sizes = np.zeros(len(runs.losses))
    for index, rows in enumerate(runs.by_size.values()):
        sizes[rows] = index
    points = np.unique(np.column_stack([sizes, runs.places]), axis=0, return_inverse=True)[1]
    together = None
    for name, cells in others.items():
        levels = pd.Series(pd.factorize(cells.map(str).to_numpy())[0])
        if vocabulary.is_bookkeeping(str(name)) or levels.max() >= min(
            _MOST_LEVELS, len(levels) / 3
        ):
            continue
        is_mixed = levels.groupby(points.ravel()).transform("nunique") > 1
        if is_mixed.mean() < 0.5:
            continue
        together = together or _noise(runs)
        apart = replace(runs, sizes={**runs.sizes, "": (2.0**levels).tolist()})
        if together > _NOISIER * _noise(apart):
            raise MupkitError(
                f"Runs with the same sizes and settings differ in {name!r}, and their losses go "
                "with it, so they are no repeats. Make it a size or a setting, or choose one "
                "value with `where` (--where). If it only numbers the repeats, name it seed."
            )
