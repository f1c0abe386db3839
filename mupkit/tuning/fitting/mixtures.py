"""Refuse a table that holds several experiments, whose runs would pass for repeats."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from mupkit.errors import MupkitError
from mupkit.tuning.fitting import vocabulary
from mupkit.tuning.fitting.runs import Runs
from mupkit.tuning.fitting.valleys import find_valleys

_TESTED_LEVELS = 8
_NOISIER = 3.0
"""Runs are no repeats if they are this many times as noisy together as they are apart."""


def _noise(runs: Runs, rows: list[int], apart: Sequence[float] = ()) -> float:
    """Return the noise of some runs. Those that differ in `apart` are fitted as other sizes."""
    sizes = {**runs.sizes, "": apart} if apart else runs.sizes
    chosen = replace(
        runs,
        sizes={name: [values[row] for row in rows] for name, values in sizes.items()},
        settings={name: [values[row] for row in rows] for name, values in runs.settings.items()},
        losses=runs.losses[rows],
        seeds=runs.seeds and [runs.seeds[row] for row in rows],
    )
    noises = [valley.noise for valley in find_valleys(chosen).values()]
    return float(np.mean(noises)) if noises else 0.0


def refuse_mixtures(runs: Runs, others: pd.DataFrame) -> None:
    """Raise if one of the table's other columns tells runs apart that the fit would average."""
    sizes = np.zeros(len(runs.losses))
    for index, members in enumerate(runs.by_size.values()):
        sizes[members] = index
    points = np.unique(np.column_stack([sizes, runs.places]), axis=0, return_inverse=True)[1]
    for name, cells in others.items():
        levels = pd.Series(pd.factorize(cells.map(str).to_numpy())[0])
        if vocabulary.is_bookkeeping(str(name)) or levels.max() >= len(levels) / 3:
            continue
        is_mixed = levels.groupby(points.ravel()).transform("nunique") > 1
        if is_mixed.mean() < 0.5:
            continue
        tested = np.linspace(0, levels.max(), _TESTED_LEVELS).round()
        rows = np.flatnonzero(levels.isin(tested)).tolist()
        apart = 2.0 ** np.searchsorted(tested, levels)
        if _noise(runs, rows) > _NOISIER * _noise(runs, rows, apart.tolist()):
            raise MupkitError(
                f"Runs with the same sizes and settings differ in {name!r}, and their losses go "
                "with it, so they are no repeats. Make it a size or a setting, or choose one "
                "value with `where` (--where). If it only numbers the repeats, name it seed."
            )
