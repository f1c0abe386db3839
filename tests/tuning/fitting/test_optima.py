import math
import warnings

import numpy as np
import pandas as pd
import pytest

import mupkit
from benchmarks.fit import SHAPES, Simulation, coverage, octaves_wide
from tests.helpers import ALL_TESTS, every
from tests.tuning.fitting.helpers import DOUBTS, LRS, bowl, octaves_off, optimum, power_law, table

pytestmark = DOUBTS
GRIDS = [{}, {"seeds": 3, "noise": 0.02}, {"points": 5, "step": 2}]


@pytest.mark.parametrize(("shape", "grid"), every(4, [(s, g) for s in SHAPES for g in GRIDS]))
def test_intervals_cover_the_optimum_and_span_about_its_neighbours_at_most(shape, grid):
    simulation = Simulation(SHAPES[shape], widths=[128, 256], **grid)
    optima = simulation.optima(100 if ALL_TESTS else 25)
    assert coverage(optima) >= 0.85
    # On a coarse grid, such a wall hides how little noise there is on the gentle side.
    is_hidden = shape == "exponential wall" and simulation.step > 1
    assert octaves_wide(optima) < (3 if is_hidden else 2.01) * simulation.step
    assert coverage(optima.assign(truth=optima["truth"] * 8**simulation.step)) < 0.5


def test_intervals_grow_with_noise_and_shrink_with_seeds():
    def width(**options):
        return octaves_wide(Simulation(SHAPES["parabola"], widths=[128], **options).optima(10))

    assert 3 * width(noise=0.002) < width(noise=0.02) > 1.5 * width(noise=0.02, seeds=9)


def test_what_a_seed_adds_to_all_its_losses_is_no_noise():
    runs = power_law(0, seed=range(3))
    shifted = runs.assign(loss=runs["loss"] + 0.05 * runs["seed"])
    known, unknown = (
        mupkit.fit(t, "width", "lr").optima for t in (shifted, shifted.drop(columns="seed"))
    )
    assert octaves_wide(known) == pytest.approx(
        octaves_wide(mupkit.fit(runs, "width", "lr").optima), rel=0.1
    )
    assert octaves_wide(unknown) > 3 * octaves_wide(known)


@pytest.mark.parametrize("is_grid", [True, False])
def test_settings_on_an_askew_floor_are_found_together(is_grid):
    places = np.random.default_rng(0).uniform(-3, 3, (60, 2))
    if is_grid:
        places = np.mgrid[-3:4, -3:4].reshape(2, -1).T
    x, y = (places - [0.4, -0.7]).T
    runs = pd.DataFrame(2.0**places, columns=["lr", "wd"]).assign(width=8)
    runs["loss"] = 2 + 0.05 * (x + y) ** 2 + 0.005 * (x - y) ** 2
    found = mupkit.fit(runs, "width", ["lr", "wd"]).optima
    assert np.log2(found["value"]).tolist() == pytest.approx([0.4, -0.7], abs=0.02)
    assert np.abs(np.log2(found["tried"]) - [0.4, -0.7]).max() > 0.1


def test_settings_that_were_varied_one_at_a_time_are_fitted():
    base, best = {"lr": 0.01, "wd": 0.1, "eps": 1e-8}, {"lr": 0.013, "wd": 0.08, "eps": 1e-8}
    rows = [base | {name: base[name] * factor} for name in base for factor in (0.25, 0.5, 1, 2, 4)]
    runs = pd.DataFrame(rows).assign(width=8)
    runs["loss"] = 2 + sum(bowl(runs[name], value) for name, value in best.items())
    found = mupkit.fit(runs, "width", [*base]).optima
    assert found["value"].tolist() == pytest.approx([*best.values()], rel=0.03)


@pytest.mark.parametrize("blown", [7.0, 50.0, 1e300])
def test_a_finite_blow_up_is_taken_as_nan_is(blown):
    def fit(high):
        def loss(width, lr):
            return 2 + bowl(lr, 0.006) if lr < 0.01 else high

        return mupkit.fit(table(loss, width=[32, 64], lr=LRS), "width", "lr")

    pd.testing.assert_frame_equal(fit(blown).optima, fit(math.nan).optima, rtol=0.02)
    assert octaves_off(optimum(fit(blown), "lr")["value"], 0.006) < 0.15
    assert "next to one that diverged or blew up" in fit(blown).warnings[0]


def test_a_steep_setting_does_not_hide_a_blow_up_in_another():
    rows = [
        (1, 1, 3),
        (0.5, 1, 3.02),
        (2, 1, 3.01),
        (4, 1, 7),
        (1, 0.5, 3.6),
        (1, 2, 3.2),
        (1, 4, 4.2),
    ]
    runs = pd.DataFrame(rows, columns=["lr", "gain", "loss"]).assign(width=8)
    fit = mupkit.fit(runs, "width", ["lr", "gain"])
    assert optimum(fit, "lr")["value"] == pytest.approx(2 ** (1 / 6), rel=0.05)
    assert 2.9 < optimum(fit, "lr")["loss"] <= 3


def test_a_level_stretch_of_high_losses_is_a_blow_up_even_on_a_grid_of_decades():
    simulation = Simulation(SHAPES["cliff"], widths=[128], points=5, step=math.log2(10))
    assert coverage(simulation.optima(30)) >= 0.85


def test_a_loss_that_falls_up_to_a_cliff_gives_the_last_safe_value():
    runs = table(lambda width, lr: 3 - 30 * lr if lr < 0.02 else math.inf, width=[8], lr=LRS)
    best = optimum(mupkit.fit(runs, "width", "lr"), "lr")
    assert (best["value"], best["high"], best["on_edge"]) == (2**-6, 2**-5, False)


@pytest.mark.parametrize(("seeds", "wrong"), [(1, 0.3), (1, -2.0), (3, 0.3), (3, 5.0)])
def test_one_stray_loss_beside_the_optimum_moves_nothing(seeds, wrong):
    runs = power_law(0, seed=range(seeds))
    runs.loc[runs.query("width == 128 and lr == 2**-6").index[0], "loss"] += wrong
    fit = mupkit.fit(runs, "width", "lr")
    assert octaves_off(optimum(fit, "lr")["value"], 0.01) < 0.1
    assert fit.verdict == "transfers"


@pytest.mark.parametrize(
    ("name", "values", "distance", "truth"),
    [
        ("beta2", [0.9, 0.99, 0.999], lambda b: (1 - b) / 0.02, 0.98),
        ("config.adamB1", [0.0, 0.5, 0.8, 0.9, 0.95], lambda b: (1 - b) / 0.15, 0.85),
        ("beta", [0.01, 0.05, 0.1, 0.5], lambda b: b / 0.07, 0.07),
        ("weight_decay", [0, 0.01, 0.1, 1], lambda d: (d + 0.001) / 0.021, 0.02),
        ("log_gain", [-4, -2, 0.5, 2], lambda x: 2 ** (x + 1.5), -1.5),
    ],
)
def test_each_setting_is_fitted_on_its_own_scale(name, values, distance, truth):
    def loss(width, **setting):
        return 2 + bowl(distance(setting[name]), 1)

    best = optimum(mupkit.fit(table(loss, 0, width=[8], **{name: values}), "width", name), name)
    assert octaves_off(distance(best["value"]), 1) < 0.1
    assert best["low"] < truth < best["high"]


def test_zero_is_a_settings_end_and_no_edge():
    def fit(slope):
        runs = table(lambda width, wd: 2 + slope * wd**0.5, width=[8, 32], wd=[0, 0.01, 0.1, 1])
        return mupkit.fit(runs, "width", "wd")

    best = optimum(fit(1), "wd")
    assert (best["value"], best["on_edge"], fit(1).verdict) == (0, False, "transfers")
    assert best["low"] == 0 < best["high"] < 0.1
    assert (optimum(fit(-1), "wd")["on_edge"], fit(-1).verdict) == (True, "inconclusive")


def test_counts_stay_whole_and_multipliers_do_not():
    def loss(width, bs, output_mult):
        return 2 + bowl(bs, 5.6) + bowl(output_mult, 2.5)

    runs = table(loss, 0, width=[8, 32], bs=[2.0, 4.0, 8.0, 16.0], output_mult=[1, 2, 4, 8])
    best = mupkit.fit(runs, "width", ["bs", "output_mult"]).predict(width=64).best
    assert (best, type(best["bs"])) == ({"bs": 6, "output_mult": pytest.approx(2.5, 0.01)}, int)


def test_a_stated_scale_replaces_the_guess():
    runs = table(lambda width, x: 2 + (x - 2.2) ** 2 / 30, 0, width=[8], x=[0.5, 1.5, 2.5, 3.5])
    stated, guessed = (mupkit.fit(runs, "width", "x", scales=s) for s in ({"x": "linear"}, {}))
    assert optimum(stated, "x")["value"] == pytest.approx(2.2, abs=0.002)
    assert optimum(guessed, "x")["value"] != pytest.approx(2.2, abs=0.002)


def test_numbers_are_fitted_within_the_best_choice():
    def loss(width, lr, optimizer):
        return 2 + (bowl(lr, 0.003) if optimizer == "adam" else 0.05 + bowl(lr, 0.05))

    runs = table(loss, width=[8], lr=LRS, optimizer=["sgd", "adam"])
    lr, optimizer = mupkit.fit(runs, "width", ["lr", "optimizer"]).optima["value"]
    assert (octaves_off(lr, 0.003) < 0.1, optimizer) == (True, "adam")


@pytest.mark.parametrize("octaves", [3, 4, 5])
def test_two_valleys_are_named_and_noise_in_one_is_not(octaves):
    def is_named(runs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mupkit.fit(runs, "width", "lr")
        return any("two valleys in lr" in str(warning.message) for warning in caught)

    def loss(width, lr):
        return 2 + 8 / width + min(bowl(lr, 2**-10), 0.01 + bowl(lr, 2 ** (octaves - 10)))

    assert is_named(table(loss, width=[128, 256, 512], lr=LRS))
    assert not is_named(power_law(0, noise=0.01 * octaves))
