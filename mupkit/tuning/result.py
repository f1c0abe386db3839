"""What `mupkit.fit` returns."""

import warnings

import pandas as pd
from matplotlib.figure import Figure

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.tuning.display.page import Display, display_fit
from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.conclusion import Conclusion
from mupkit.tuning.fitting.forecast import Forecast, default_forecast, forecast_at
from mupkit.util import files


class Fit:
    """What a table of runs shows. It prints as its reasons, and a notebook shows it as tables.

    Args:
        analysis, conclusion: From `mupkit.fit`, which alone makes these.

    Attributes:
        verdict: "transfers", "drifts" or "inconclusive", for all settings together.
        verdicts: The same for each setting that was varied, by name.
        findings: A sentence or two on each: its exponents, and what carrying it costs in loss.
        causes: What a drift points to.
        next_runs: The runs that would settle what is inconclusive.
        warnings: The reasons not to trust or not to carry the optima.
        notes: Which runs were left out, and why.

    Raises:
        MupkitError: From `predict`, for a size that the runs can say nothing of.

    Example:
        >>> import pandas as pd, mupkit
        >>> runs = pd.DataFrame(
        ...     {"width": w, "lr": 2.0**k, "loss": 2 + 8 / w + (k + 6.5) ** 2 / 50}
        ...     for w in (32, 64, 128)
        ...     for k in range(-10, -2)
        ... )
        >>> fit = mupkit.fit(runs, sizes="width", settings="lr")
        >>> fit.verdicts, fit.optima["value"].round(3).tolist()
        ({'lr': 'transfers'}, [0.011, 0.011, 0.011])
    """

    def __init__(self, analysis: Analysis, conclusion: Conclusion) -> None:
        self._analysis, self._conclusion = analysis, conclusion
        self.verdict, self.verdicts = conclusion.verdict, conclusion.verdicts
        self.findings, self.causes = conclusion.findings, conclusion.causes
        self.next_runs, self.warnings = conclusion.next_runs, conclusion.warnings
        self.notes = analysis.runs.notes

    @property
    def optima(self) -> pd.DataFrame:
        """For each size and setting: the best `value`, its interval, and the `loss` there."""
        return self._analysis.optima()

    @property
    def trends(self) -> pd.DataFrame:
        """For each setting and size column: the optimum's `exponent`, its interval and verdict."""
        return self._analysis.trends()

    def predict(self, /, **sizes: float) -> Forecast:
        """Forecast the best settings and the loss at a size, given by its columns' names."""
        forecast = self._forecast(sizes)
        for text in forecast.warnings:
            warnings.warn(f"In this forecast, {text}", MupkitWarning, stacklevel=2)
        return forecast

    def _forecast(self, sizes: dict[str, float]) -> Forecast:
        if not self._analysis.valleys:
            raise MupkitError(f"There is no forecast: {self.warnings[0]}")
        return forecast_at(self._analysis, self._analysis.axes.target(sizes))

    def _display(self, forecast: Forecast | None) -> Display:
        return display_fit(self._analysis, self._conclusion, forecast)

    def plot(self, path: files.PathLike | None = None, **sizes: float) -> Figure:
        """Return a figure of the valleys, the trends and a forecast, and save it to any path.

        The forecast is for the sizes that are given, or else for 4 times the largest.
        """
        forecast = self._forecast(sizes) if sizes else default_forecast(self._analysis)
        figure = self._display(forecast).as_figure()
        if path is not None:
            with files.writing(path):
                figure.savefig(path)
        return figure

    def _repr_html_(self) -> str:
        return self._display(None).as_cell()

    def __str__(self) -> str:
        doubts = [f"warning: {text}" for text in self._conclusion.doubts]
        lines = [*self.notes, *self.findings, *self.causes, *self.next_runs, *doubts]
        return "\n".join([*lines, f"Verdict: {self.verdict}"])

    def __repr__(self) -> str:
        return f"Fit(verdict={self.verdict!r}, warnings={len(self.warnings)})"
