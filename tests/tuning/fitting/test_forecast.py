import math

import numpy as np
import pytest

import mupkit
from benchmarks import step_law
from benchmarks.fit import Simulation
from mupkit import MupkitError, MupkitWarning
from tests.tuning.fitting.helpers import DOUBTS, LRS, bowl, moving, octaves_off, power_law, table

pytestmark = DOUBTS


def truth(N, D):
    best = {"lr": 0.01 * (N / 1e8) ** -0.6 * (D / 1e10) ** 0.3, "bs": 200 * (D / 1e10) ** 0.5}
    return best, 1.7 + 400 / N**0.34 + 410 / D**0.28


def chinchilla(Ns=(5e7, 1e8, 2e8, 4e8), Ds=(2e9, 8e9, 3e10)):
    def loss(N, D, lr, bs):
        best, floor = truth(N, D)
        return floor + bowl(lr, best["lr"]) + bowl(bs, best["bs"])

    return table(loss, N=Ns, D=Ds, lr=LRS[1:-1], bs=[32, 64, 128, 256, 512, 1024])


@pytest.fixture(scope="module")
def fit():
    return mupkit.fit(chinchilla(), ["N", "D"], ["lr", "bs"])


def test_settings_and_loss_are_forecast_in_two_sizes(fit):
    forecast, (best, loss) = fit.predict(N=1.6e9, D=6e10), truth(1.6e9, 6e10)
    assert forecast.best == pytest.approx(best, rel=0.05)
    assert forecast.loss == pytest.approx(loss, rel=0.005)
    for name, value in (best | {"loss": loss}).items():
        low, high = forecast.intervals[name]
        assert low < value < high < (1.08 if name == "loss" else 1.6) * low
    assert (forecast.extrapolation, forecast.warnings) == ({"N": 4, "D": 2}, [])


def test_intervals_widen_with_the_distance_and_a_long_reach_is_warned_of(fit):
    inside = fit.predict(N=1.5e8, D=1e10)
    with pytest.warns(MupkitWarning, match="a factor of 100 beyond the runs in N"):
        far = fit.predict(N=4e10, D=1e10)
    assert inside.extrapolation == {"N": 1, "D": 1}
    for name in ("lr", "loss"):
        narrow, wide = (np.ptp(np.log(f.intervals[name])) for f in (inside, far))
        assert wide > 3 * narrow


def test_forecasts_cover_the_truth_at_eight_times_the_width():
    random, held = np.random.default_rng(0), []
    for exponent in np.linspace(-1, 0, 20):
        runs = Simulation(exponent=exponent, noise=0.01).runs(random)
        intervals = mupkit.fit(runs, "width", "lr").predict(width=8192).intervals
        truths = {"lr": runs["truth"].iloc[-1] * 8**exponent, "loss": 2 + 8 / 8192**0.5}
        held.append([low <= truths[name] <= high for name, (low, high) in intervals.items()])
    assert np.mean(held, axis=0).min() >= 0.85


def test_the_backtest_sees_nothing_of_the_largest_size():
    sound = mupkit.fit(power_law(-0.5), "width", "lr").predict(width=2048)
    runs = moving(lambda width: 0.01 * (width / 256) ** -0.5 if width < 1024 else 0.02)
    runs.loc[runs["width"] == 1024, "loss"] += 0.3
    with pytest.warns(MupkitWarning, match="backtest missed the largest size's lr and loss"):
        broken = mupkit.fit(runs, "width", "lr").predict(width=2048)
    assert (sound.backtest.size, sound.backtest.missed) == ({"width": 1024}, [])
    assert broken.backtest.forecast == pytest.approx(sound.backtest.forecast, rel=0.01)
    assert sound.backtest.cost < 0.002 < 0.1 < broken.backtest.cost
    assert np.ptp(broken.intervals["loss"]) > 0.5


def test_two_sizes_give_a_forecast_and_no_backtest():
    forecast = mupkit.fit(power_law(-1, widths=[128, 256]), "width", "lr").predict(width=512)
    assert (octaves_off(forecast.best["lr"], 0.005) < 0.15, forecast.backtest) == (True, None)


def test_a_drift_that_levels_off_is_not_extended():
    runs = moving(lambda width: 0.005 * 2 ** (256 / width), widths=2 ** np.arange(7, 13))
    best = mupkit.fit(runs, "width", "lr").predict(width=2**15).best["lr"]
    assert octaves_off(best, 0.005) < 0.35


def test_a_setting_that_is_off_the_grid_is_not_forecast():
    with pytest.warns(MupkitWarning, match="lr is not forecast"):
        forecast = mupkit.fit(power_law(0, lr=LRS[:3]), "width", "lr").predict(width=2048)
    assert (forecast.best["lr"], forecast.intervals["lr"]) == (LRS[2], (0, math.inf))


def test_sizes_that_grew_together_are_forecast_together_only():
    runs = chinchilla(Ds=(1e9, 2e9, 4e9, 8e9)).query("D == 20 * N").copy()
    runs["D"] -= runs["D"] % (runs["bs"] * 2048)  # whole batches
    fit = mupkit.fit(runs, ["N", "D"], ["lr", "bs"])
    assert (len(fit.optima), fit.trends["size"].tolist()) == (8, ["N", "N"])
    assert fit.predict(N=1.6e9).best == fit.predict(N=1.6e9, D=3.2e10).best
    assert fit.predict(N=1.6e9).best == pytest.approx(truth(1.6e9, 3.2e10)[0], rel=0.1)
    with pytest.raises(MupkitError, match="vary D only together with N"):
        fit.predict(N=1.6e9, D=1e12)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"N": 1e9}, "needs a value for D"),
        ({"N": 1e9, "D": 1e9, "width": 8}, "width is not one of the sizes: N, D"),
        ({"N": 0, "D": 1e9}, "N must be a positive number"),
        ({"N": "large", "D": math.nan}, "N must be a positive number"),
    ],
)
def test_a_size_that_makes_no_sense_is_named(fit, sizes, message):
    with pytest.raises(MupkitError, match=message):
        fit.predict(**sizes)


def test_the_step_law_benchmark_scores_held_out_sizes():
    runs = chinchilla(Ns=(1e8, 2e8, 4e8, 1e9)).rename(columns={"loss": step_law.LOSS})
    rows = step_law.forecasts(runs)
    assert rows["holds"].tolist() == [True] * 3
    assert rows["regret"].max() < step_law.MOST_REGRET < rows["carried"].min()
