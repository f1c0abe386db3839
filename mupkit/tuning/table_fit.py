"""`mupkit.fit`: a verdict on transfer and a forecast, from any table of runs."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import pandas as pd

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.tuning.fitting.analysis import Analysis, Estimate, analyse
from mupkit.tuning.fitting.conclusion import conclude
from mupkit.tuning.fitting.forecast import LOSS
from mupkit.tuning.fitting.run_table import read_runs
from mupkit.tuning.fitting.scales import Kind
from mupkit.tuning.fitting.table_file import read_table
from mupkit.tuning.result import Fit
from mupkit.util import files


def _names(argument: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else [*given]
    if not (names and all(isinstance(name, str) for name in names)):
        raise MupkitError(f"{argument} takes the names of columns, not {given!r:.80}.")
    return names


def analyse_table(
    runs: pd.DataFrame | files.PathLike,
    sizes: str | Iterable[str],
    settings: str | Iterable[str],
    loss: str,
    where: Mapping[str, Any],
    scales: Mapping[str, Kind],
    encoding: str | None,
) -> Analysis:
    """Check the arguments of `mupkit.fit`, read the table, and fit it."""
    sizes, settings = _names("sizes", sizes), _names("settings", settings)
    names = [*sizes, *settings, *_names("loss", [loss])]
    for name in names:
        if names.count(name) > 1:
            raise MupkitError(f"{name} is named twice. A column is a size, a setting or the loss.")
        if (name == LOSS and name != loss) or (
            name in sizes and name in ("setting", *Estimate.model_fields)
        ):
            raise MupkitError(f"The results have a {name} of their own. Rename that column.")
    for name, kind in scales.items():
        if name not in settings or kind not in get_args(Kind):
            raise MupkitError(
                f"A scale is one of {', '.join(get_args(Kind))}, for one of the settings; not "
                f"{name}={kind}."
            )
    if isinstance(runs, str | os.PathLike):
        runs = read_table(runs, names, encoding)
    if not isinstance(runs, pd.DataFrame):
        raise MupkitError(
            f"runs must be a DataFrame or a table's path, not a {type(runs).__name__}."
        )
    return analyse(read_runs(runs, sizes, settings, loss, where, scales))


def fit(
    runs: pd.DataFrame | files.PathLike,
    sizes: str | Iterable[str],
    settings: str | Iterable[str],
    loss: str = "loss",
    *,
    where: Mapping[str, Any] | None = None,
    scales: Mapping[str, Kind] | None = None,
    encoding: str | None = None,
) -> Fit:
    """Find each size's best settings, and judge whether they transfer. It imports no torch.

    Args:
        runs: A DataFrame with a row for each run, or the path of a CSV, TSV, Parquet or JSON lines
            file. Runs may be missing, repeated, diverged or unfinished.
        sizes: The columns that say how large a run is: width, depth, parameters or tokens.
        settings: The columns that were tuned.
        loss: The column to minimize. A run without a finite one counts as diverged.
        where: By column, the value that a run must have to count.
        scales: For a setting whose scale mupkit guesses wrong: "log", "1-x", "linear" or "choice".
        encoding: Of a file that is not Unicode.

    Returns:
        A `Fit`. Its notes, and each reason to doubt its optima, are also issued as a
        `MupkitWarning`.

    Raises:
        MupkitError: If a column is missing, a cell makes no sense, no run is left, or the table
            mixes experiments.

    Example:
        >>> import math, pandas as pd, mupkit
        >>> runs = pd.DataFrame(
        ...     {"width": w, "lr": 2.0**k, "loss": 2 + 8 / w + (k + math.log2(w)) ** 2 / 50}
        ...     for w in (32, 64, 128)
        ...     for k in range(-10, -2)
        ... )
        >>> mupkit.fit(runs, sizes=["width"], settings=["lr"]).verdict
        'drifts'
    """
    analysis = analyse_table(runs, sizes, settings, loss, where or {}, scales or {}, encoding)
    conclusion = conclude(analysis)
    for text in (*analysis.runs.notes, *(f"In this fit, {doubt}" for doubt in conclusion.doubts)):
        warnings.warn(text, MupkitWarning, stacklevel=2)
    return Fit(analysis, conclusion)
