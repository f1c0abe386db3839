"""Forecast Step Law's larger dense models from those under 500M parameters.

`python -m benchmarks.step_law TABLE` takes the path of `data/dense_lr_bs_loss.csv` in a clone of
github.com/step-law/steplaw. Its status is 1 if a target is missed.
"""

import argparse
import sys
import warnings

import numpy as np
import pandas as pd

import mupkit

SIZES, SETTINGS, LOSS = ["N", "D"], ["lr", "bs"], "smooth loss"
LARGEST_FITTED = 5e8
MOST_REGRET, MOST_ERROR, MOST_WIDTH, LEAST_HELD = 0.002, 0.015, 0.06, 4


def regret(runs: pd.DataFrame, settings: dict[str, float]) -> float:
    """Return the share by which the run nearest some settings is worse than the best run."""
    distances = sum(np.log(runs[name] / value) ** 2 for name, value in settings.items())
    return runs[LOSS][distances.idxmin()] / runs[LOSS].min() - 1


def forecasts(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each size that is left out of the fit."""
    is_small = table["N"] < LARGEST_FITTED
    fit = mupkit.fit(table[is_small], SIZES, SETTINGS, LOSS)
    carried = dict(fit.optima[["setting", "value"]].head(len(SETTINGS)).to_numpy())
    rows = []
    for (n, d), runs in table[~is_small].groupby(SIZES):
        forecast, best = fit.predict(N=n, D=d), runs[LOSS].min()
        low, high = forecast.intervals["loss"]
        scores = {
            "regret": regret(runs, forecast.best),
            "carried": regret(runs, carried),
            "error": forecast.loss / best - 1,
            "width": (high - low) / best,
            "holds": low <= best <= high,
        }
        rows.append({"N": n, "D": d} | forecast.best | scores)
    return pd.DataFrame(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    with warnings.catch_warnings(action="ignore", category=mupkit.MupkitWarning):
        rows = forecasts(pd.read_csv(parser.parse_args().table))
    shares = dict.fromkeys(("regret", "carried", "error", "width"), "{:.2%}".format)
    print(rows.to_string(index=False, formatters=shares))
    targets = {
        "the nearest run is within 0.2% of the best": (rows["regret"] <= MOST_REGRET).all(),
        "the forecast loss is within 1.5%": (rows["error"].abs() <= MOST_ERROR).all(),
        "four intervals hold the truth, and are under 6% wide": (
            (rows["holds"] & (rows["width"] < MOST_WIDTH)).sum() >= LEAST_HELD
        ),
    }
    for target, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
