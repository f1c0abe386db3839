import math

import numpy as np
import pytest
from scipy.stats import linregress

from mupkit.util.power_law import fit_power_law, slope

SIZES = [32, 32, 64, 128, 512]
VALUES = [3.0, 2.4, 1.9, 1.1, 0.8]


def test_fit_is_scipys():
    theirs = linregress(np.log(SIZES), np.log(VALUES))
    points = list(zip(SIZES, VALUES, strict=True))
    ours = fit_power_law(points, 0.1)
    assert (ours.exponent, ours.error) == pytest.approx((theirs.slope, theirs.stderr))
    assert slope(points) == ours.exponent


def test_two_points_have_the_scatter_that_is_given():
    line = fit_power_law([(1, 1.0), (4, 2.0)], 0.1)
    assert (line.exponent, line.error) == pytest.approx((0.5, 0.1 * 2**0.5 / math.log(4)))


@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan])
def test_values_without_a_logarithm_are_left_out(value):
    assert slope([(1, 1.0), (2, value), (4, 4.0)]) == pytest.approx(1)
    one_size = [(1, 1.0), (1, 2.0), (2, value)]
    assert (slope(one_size), fit_power_law(one_size, 0.1)) == (None, None)
