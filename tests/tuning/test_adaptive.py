"""Ranges in place of lists. `benchmarks/sweep.py` measures what they save."""

import math
import random

import pytest

import mupkit

pytestmark = pytest.mark.filterwarnings("ignore::mupkit.MupkitWarning")

WIDTHS = [64, 128, 256, 512]
RATES = {"lr": (2**-12, 2**-4)}


def valley(best, exponent=0.0, noise=0.0, cliff=math.inf):
    def train(width, lr, seed):
        octaves = math.log2(lr / best) - exponent * math.log2(width / 64)
        rise = math.nan if octaves > cliff else 0.03 * octaves**2 * (2 if octaves > 0 else 1)
        return 2 + 8 / width + rise + random.Random(f"{width} {lr:.2g} {seed}").gauss(0, noise)

    return train


@pytest.mark.parametrize(("exponent", "verdict"), [(0, "transfers"), (-1, "drifts")])
@pytest.mark.parametrize("best", [0.0031, 0.005, 0.011])
def test_range_gives_the_full_grids_answer_from_half_its_trials(best, exponent, verdict):
    train = valley(best, exponent, noise=0.001)
    full = mupkit.sweep(train, WIDTHS, {"lr": [2.0**octave for octave in range(-12, -3)]})
    few = mupkit.sweep(train, WIDTHS, ranges=RATES)
    assert few.verdict == full.verdict == verdict
    assert abs(math.log2(few.best["lr"] / full.best["lr"])) < 0.25
    assert len(few.frame) <= len(full.frame) / 2


@pytest.mark.parametrize("best", [2**-15, 0.5])
def test_range_grows_to_an_optimum_beyond_it(best):
    result = mupkit.sweep(valley(best, cliff=2), WIDTHS, ranges=RATES)
    assert abs(math.log2(result.best["lr"] / best)) < 0.5


def test_seeds_are_added_only_while_the_verdict_is_inconclusive():
    assert mupkit.sweep(valley(0.004), WIDTHS, ranges=RATES).frame["seed"].max() == 0
    train = valley(0.004, noise=0.03)
    short = mupkit.sweep(train, WIDTHS[::3], ranges=RATES, budget=9)
    assert (short.verdict, len(short.frame) <= 9) == ("inconclusive", True)
    assert any("budget of 9 trials is spent" in text for text in short.warnings)
    long = mupkit.sweep(train, WIDTHS[::3], ranges=RATES, budget=400)
    assert (long.verdict, long.frame["seed"].max() > 0) == ("transfers", True)
    assert len(long.frame) < 400


def test_larger_budget_resumes_without_a_repeat(tmp_path):
    asked, noisy = [], valley(0.004, noise=0.03)

    def train(width, lr, seed):
        asked.append((width, lr, seed))
        return noisy(width, lr, seed)

    for budget in (12, 30):
        mupkit.sweep(train, WIDTHS[::3], ranges=RATES, budget=budget, out=tmp_path, resume=True)
    assert 12 < len(asked) == len({*asked}) <= 30


@pytest.mark.parametrize("loss", [math.nan, 3.0])
def test_losses_that_lead_nowhere_end_within_the_budget(loss):
    result = mupkit.sweep(lambda width, lr: loss, WIDTHS, ranges=RATES)
    assert (result.verdict, len(result.frame) <= 36) == ("inconclusive", True)


def test_several_ranges_and_a_list_go_together():
    def train(width, lr, beta2, decay, kind):
        shift = 2 if kind == "good" else 0
        octaves = math.log2(lr / 0.002) - shift, math.log2((1 - beta2) / 0.02), (decay - 0.1) * 20
        return 2 + 8 / width + 0.03 * sum(x**2 for x in octaves) - shift / 10

    ranges = RATES | {"beta2": (0.8, 0.999), "decay": (0, 0.4)}
    result = mupkit.sweep(train, [64, 1024], {"kind": ["bad", "good"]}, ranges=ranges)
    best = result.best
    assert (best["kind"], best["lr"]) == ("good", pytest.approx(0.008, rel=0.15))
    assert (best["beta2"], best["decay"]) == pytest.approx((0.98, 0.1), abs=0.01)
    assert len(result.frame) < 2 * 2 * 9**3 / 10
