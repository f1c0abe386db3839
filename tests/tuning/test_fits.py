import math
from collections import defaultdict

import numpy as np
import pytest

from mupkit.tuning.curves import follow
from mupkit.tuning.fits import COVERAGE, fit_grid
from mupkit.tuning.trials import Size, TrialResult

FACTS = {"diverged": False, "seconds": 0, "rank": 0}
LRS = [2.0**octave for octave in range(-4, 5)]


def fitted(losses, values=LRS):
    """`losses` has a row for each value, and a column for each seed."""
    results = [
        TrialResult(settings={"x": value}, seed=seed, loss=loss, width=8, **FACTS)
        for value, row in zip(values, losses, strict=True)
        for seed, loss in enumerate(row)
    ]
    return fit_grid(results, {"x": values}).estimates["x"]


@pytest.mark.slow
def test_the_interval_covers_the_optimum_as_often_as_it_says_and_grows_with_the_noise():
    random, spans = np.random.default_rng(0), []
    for noise in (0.003, 0.03):
        covered, widths = [], []
        for optimum in random.uniform(-1, 1, 40):
            losses = 0.05 * (np.log2(LRS)[:, None] - optimum) ** 2 + random.normal(0, 1, 3)
            best = fitted(losses + random.normal(0, noise, losses.shape))
            covered.append(best.low <= 2**optimum <= best.high)
            widths.append(math.log2(best.high / best.low))
        assert np.mean(covered) > COVERAGE - 3 * math.sqrt(COVERAGE * (1 - COVERAGE) / 40)
        spans.append(np.median(widths))
    assert 3 * spans[0] < spans[1] < 2


def test_zero_is_no_edge_and_next_to_it_the_scale_is_linear():
    values = [0, 0.1, 0.2]
    assert fitted([[(x - 0.08) ** 2] for x in values], values).value == pytest.approx(0.08)
    assert not fitted([[x] for x in values], values).on_edge
    assert fitted([[-x] for x in values], values).on_edge


@pytest.mark.parametrize(("curvature", "least", "most"), [(0, 0, 3), (0.1, 12, 12)])
def test_noise_seldom_passes_for_an_optimum(curvature, least, most):
    random, clear = np.random.default_rng(0), 0
    for _ in range(12):
        noise = defaultdict(lambda: random.normal(0, 0.01))

        def measure(trials, noise=noise):
            losses = [
                curvature * math.log2(t.settings["x"] / 2.5) ** 2 + noise[t.key] for t in trials
            ]
            return [
                TrialResult(**dict(t), loss=loss, **FACTS)
                for t, loss in zip(trials, losses, strict=True)
            ]

        (curve,) = follow("x", 2, {Size(width=8): {"x": 1.0}}, range(3), measure)
        clear += curve.is_bracketed
    assert least <= clear <= most
