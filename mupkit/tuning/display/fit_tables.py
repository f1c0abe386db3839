"""The tables of a fit, for the terminal, the page and a notebook."""

import math
from typing import Any

from mupkit.tuning.fitting.analysis import Analysis, Estimate
from mupkit.tuning.fitting.forecast import LOSS, Forecast
from mupkit.tuning.fitting.runs import as_text, size_text
from mupkit.view.tables import Table


def loss_text(loss: float) -> str:
    return f"{loss:.5g}" if math.isfinite(loss) else "diverged"


def interval_text(low: Any, high: Any) -> str:
    return "-" if low is None or low == high else f"{as_text(low)} to {as_text(high)}"


def _optimum(estimate: Estimate) -> str:
    note = "on the edge" if estimate.on_edge else interval_text(estimate.low, estimate.high)
    return f"{as_text(estimate.value)} ({note})".removesuffix(" (-)")


def optima_table(analysis: Analysis, caption: str = "Optima") -> Table:
    names, rows = analysis.varied or [*analysis.runs.settings], []
    for size in analysis.runs.by_size:
        cells = [*["-"] * len(names), "diverged"]
        if size in analysis.valleys:
            estimates = analysis.estimates(size)
            cells = [
                *(_optimum(estimates[name]) for name in names),
                loss_text(analysis.valleys[size].loss),
            ]
        rows.append([*map(as_text, size), *cells])
    return Table(caption, [*analysis.runs.sizes, *(f"best {n}" for n in names), "best loss"], rows)


def _cells(name: str, value: Any, intervals: dict[str, tuple[float, float]]) -> list[str]:
    low, high = intervals.get(name, (None, None))
    if name == LOSS:
        return [name, loss_text(value), f"{low:.5g} to {high:.5g}"]
    is_unknown = low is not None and math.isinf(high or 0)
    return [name, as_text(value), "unknown" if is_unknown else interval_text(low, high)]


def forecast_tables(forecast: Forecast | None) -> list[Table]:
    """Return the forecast, and its backtest."""
    if forecast is None:
        return []
    values = forecast.best | {LOSS: forecast.loss}
    rows = [_cells(name, value, forecast.intervals) for name, value in values.items()]
    tables = [
        Table(f"Forecast for {size_text(forecast.size)}", ("", "value", "90% interval"), rows)
    ]
    if test := forecast.backtest:
        rows = []
        for name, value in test.forecast.items():
            found = loss_text(test.found[name]) if name == LOSS else as_text(test.found[name])
            missed = " (missed)" if name in test.missed else ""
            rows.append([*_cells(name, value, test.intervals), found + missed])
        header = "", "forecast", "90% interval", "found"
        tables.append(Table(f"Backtest on {size_text(test.size)}", header, rows))
    return tables


def forecast_notes(forecast: Forecast | None) -> list[str]:
    """Say how far the forecast extrapolates, and what the backtest's advice would have cost."""
    if forecast is None:
        return []
    outside = [
        f"{factor:.3g} times the {'largest' if factor > 1 else 'smallest'} {name} that was run"
        for name, factor in forecast.extrapolation.items()
        if factor != 1
    ]
    notes = ["The forecast lies among the sizes that were run."]
    if outside:
        notes = [f"The forecast extrapolates to {', and '.join(outside)}."]
    test = forecast.backtest
    if test is None:
        notes.append("There are too few sizes to leave the largest out for a backtest.")
    elif math.isinf(test.cost):
        notes.append("The backtest's settings, from the smaller sizes, diverge.")
    elif not math.isnan(test.cost):
        notes.append(
            f"The backtest's settings, from the smaller sizes, cost {test.cost:.4f} in loss."
        )
    return notes
