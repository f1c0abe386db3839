import math
from collections import defaultdict

import numpy as np
import pytest

from mupkit.tuning.curves import follow
from mupkit.tuning.trials import Size, TrialResult

FACTS = {"diverged": False, "seconds": 0, "rank": 0}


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
