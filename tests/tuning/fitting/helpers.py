import itertools

import numpy as np
import pandas as pd
import pytest

DOUBTS = pytest.mark.filterwarnings("ignore::mupkit.MupkitWarning")
LRS = [2.0**octave for octave in range(-11, -2)]
WIDTHS = [128, 256, 512, 1024]


def table(loss, noise=0.002, **columns):
    """A run for each combination of the columns' values. `loss` takes them by name."""
    runs = pd.DataFrame(itertools.product(*columns.values()), columns=[*columns])
    losses = [loss(**row) for row in runs.to_dict("records")]
    return runs.assign(loss=losses + np.random.default_rng(0).normal(0, noise, len(runs)))


def bowl(value, best):
    return 0.03 * np.log2(value / best) ** 2


def moving(best, widths=WIDTHS, **options):
    """Runs whose best lr is a function of the width."""

    def loss(width, lr, **others):
        return 2 + 8 / width**0.5 + bowl(lr, best(width))

    return table(loss, **{"width": widths, "lr": LRS} | options)


def power_law(exponent, **options):
    return moving(lambda width: 0.01 * (width / 256) ** exponent, **options)


def optimum(fit, setting):
    """The smallest size's."""
    return fit.optima[fit.optima["setting"] == setting].iloc[0]


def octaves_off(value, truth):
    return abs(np.log2(value / truth))
