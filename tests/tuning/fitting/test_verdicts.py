import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mupkit
from benchmarks.fit import SHAPES, Simulation
from tests.helpers import ALL_TESTS
from tests.tuning.fitting.helpers import DOUBTS, LRS, WIDTHS, bowl, moving, power_law, table

pytestmark = DOUBTS
TABLES = 100 if ALL_TESTS else 10
WIDTH_STUDY = Path(__file__).parents[3] / "plots/width_study/trials.csv"


def fitted(runs, settings="lr"):
    return mupkit.fit(runs, "width", settings)


@pytest.mark.parametrize(
    ("exponent", "widths", "verdict"),
    [
        (0, WIDTHS, "transfers"),
        (-0.05, WIDTHS, "transfers"),
        (-0.2, WIDTHS, "drifts"),
        (0.3, WIDTHS, "drifts"),
        (-0.95, [256, 512], "drifts"),
        (-0.95, [256, 384], "drifts"),
    ],
)
def test_the_verdict_goes_by_the_exponent_and_not_by_the_distance(exponent, widths, verdict):
    fit = fitted(power_law(exponent, widths=widths))
    (trend,) = fit.trends.itertuples()
    assert (fit.verdict, fit.verdicts, trend.verdict) == (verdict, {"lr": verdict}, verdict)
    assert trend.low < exponent < trend.high
    assert bool(fit.warnings) == (verdict == "drifts")


@pytest.mark.parametrize(
    "options",
    [
        {"noise": 0.05},
        {"points": 3, "step": 2, "widths": [256, 512]},
        {"points": 5, "step": 3.3, "widths": [256, 384]},
        {"shape": SHAPES["cliff"], "points": 5, "step": 2, "widths": [256, 512]},
        {"points": 3, "step": 0.5, "widths": [16, 256, 4096]},
    ],
)
def test_sp_never_transfers(options):
    assert Simulation(exponent=-1, **options).verdicts(TABLES)["transfers"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"noise": 0.02},
        {"noise": 0.05, "curvature": 0.002, "seeds": 3, "widths": [256, 512]},
        {"noise": 0.05, "curvature": 0},
    ],
)
def test_noise_never_drifts(options):
    assert Simulation(**options).verdicts(TABLES)["drifts"] == 0


@pytest.mark.parametrize("seeds", [[0, 1, 2], [0], [1], [2]])
def test_in_the_width_study_mup_transfers_and_sp_does_not(seeds):
    runs = pd.read_csv(WIDTH_STUDY).query("seed in @seeds")
    mup, sp = (fitted(runs[runs["parametrization"] == name]) for name in ("mup", "sp"))
    assert (mup.verdict, mup.causes, sp.verdict) == ("transfers", [], "drifts")
    assert "SP" in sp.causes[0]


def test_optima_that_zigzag_neither_transfer_nor_drift():
    runs = moving({128: 0.005, 256: 0.02, 512: 0.005}.get, widths=WIDTHS[:3])
    assert fitted(runs).verdict == "inconclusive"


@pytest.mark.parametrize("last", [1e-5, math.nan])
def test_nothing_transfers_to_a_size_that_left_the_grid_or_diverged(last):
    fit = fitted(moving(lambda width: 0.01 if width < 1024 else last))
    assert fit.verdict == "inconclusive"
    assert "width 1024" in fit.warnings[0] and "width 1024" in fit.next_runs[0]


def test_a_size_with_one_run_takes_nothing_from_the_verdict():
    runs = power_law(0)
    assert fitted(runs[(runs["width"] < 1024) | (runs["lr"] == 2**-7)]).verdict == "transfers"


def test_each_setting_has_its_verdict_and_the_worst_is_the_whole():
    def loss(width, lr, beta2, norm):
        wrong_norm = norm != ("rms" if width < 512 else "layer")
        return 2 + 8 / width + bowl(lr, 0.01) + bowl(1 - beta2, 2 / width) + 0.05 * wrong_norm

    betas = [0.9, 0.97, 0.99, 0.997, 0.999, 0.9997]
    runs = table(loss, width=WIDTHS, lr=LRS[2:7], beta2=betas, norm=["rms", "layer"])
    fit = fitted(runs, ["lr", "beta2", "norm"])
    assert fit.verdicts == {"lr": "transfers", "beta2": "drifts", "norm": "drifts"}
    assert fit.verdict == "drifts"
    assert "the best 1 - beta2 goes as width^-1.0" in fit.findings[1]
    assert (
        fitted(runs.query("width < 512"), ["lr", "beta2", "norm"]).verdicts["norm"] == "transfers"
    )


def test_each_size_has_its_own_exponent_and_verdict():
    def loss(width, depth, lr):
        return 2 + 8 / width + 1 / depth + bowl(lr, 0.02 / depth**0.5)

    runs = table(loss, width=WIDTHS[:3], depth=[2, 4, 8], lr=LRS)
    trends = mupkit.fit(runs, ["width", "depth"], "lr").trends
    assert trends["verdict"].tolist() == ["transfers", "drifts"]
    assert trends["exponent"].tolist() == pytest.approx([0, -0.5], abs=0.03)


def test_the_cost_of_carrying_is_what_the_largest_size_loses():
    (finding,) = fitted(power_law(-0.5)).findings
    cost = float(re.search(r"from width 128 to width 1024 costs (\S+) in loss", finding)[1])
    assert cost == pytest.approx(0.03 * 1.5**2, rel=0.1)
    runs = power_law(-1)
    runs.loc[runs["lr"] * runs["width"] > 12, "loss"] = math.inf
    assert fitted(runs).findings[0].endswith("to width 1024 diverges, or does not train.")


def test_the_runs_that_are_asked_for_do_settle_it():
    def runs(widths, lrs=LRS, seeds=1):
        return power_law(0, widths=widths, lr=lrs, seed=range(seeds), noise=0.02)

    (advice,) = fitted(runs([128, 256])).next_runs
    width, seeds = map(
        int, re.search(r"run width (\d+) with .* (\d+) times as many seeds", advice).groups()
    )
    assert fitted(runs([128, 256])).verdict == "inconclusive"
    assert fitted(runs([128, 256, width])).verdict == "transfers"
    assert fitted(runs([128, 256], seeds=seeds)).verdict == "transfers"
    assert (
        fitted(power_law(0, lr=LRS[:4])).next_runs[-1]
        == "At width 128, 256, 512 and 1024, add lr 0.007812, 0.01562."
    )
    assert fitted(power_law(0, widths=[128])).next_runs == [
        "Run the same points at width 512 or above."
    ]


@pytest.mark.parametrize(
    ("best", "extra", "said"),
    [
        (lambda width: 2 / width, {}, ["near -1 is SP's"]),
        (lambda width: 0.005 * 2 ** (256 / width), {}, ["too narrow. Tune at width 1024"]),
        (lambda width: 0.05 * width**-0.35, {"wd": [0.1]}, ["Weight decay was 0.1"]),
        (lambda width: 0.05 * width**-0.35, {"wd": [0.0]}, []),
        (lambda width: 0.05 * width**-0.35, {"seed": [0]}, ["a single seed"]),
        (lambda width: 0.01, {"wd": [0.1], "seed": [0]}, []),
    ],
)
def test_a_drift_gets_the_causes_that_the_runs_show_and_no_others(best, extra, said):
    runs = moving(best, widths=[128, 256, 512, 1024, 2048, 4096], **{"seed": [0, 1]} | extra)
    causes = fitted(runs).causes
    assert len(causes) == len(said)
    assert all(words in cause for words, cause in zip(said, causes, strict=True))


def test_a_drift_with_tokens_is_not_blamed_on_sp():
    runs = power_law(-1, seed=[0, 1]).rename(columns={"width": "tokens"})
    (cause,) = mupkit.fit(runs, "tokens", "lr").causes
    assert "no sign of a fault" in cause


def test_a_wider_model_that_is_worse_is_a_doubt():
    runs = power_law(0)
    worse = fitted(runs.assign(loss=runs["loss"] + 0.2 * np.log2(runs["width"])))
    assert (worse.verdict, fitted(runs).warnings) == ("transfers", [])
    assert "worse at width 1024" in worse.warnings[0]
