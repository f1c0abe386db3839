"""The page of a sweep or a fit, as a reader meets it."""

import math

import numpy as np
import pandas as pd
import pytest

import mupkit
from mupkit.cli.main import main
from tests.view import pages, reports
from tests.view.pages import drawn, fits_window, panels, readout

PHONE = 390
RATES = [2.0**power for power in range(-10, -3)]


def test_sweep_leads_with_its_settings_and_its_curves_are_identified(open_page, tmp_path):
    def train(width, lr, act):
        return math.nan if lr > 0.05 else 1 / width + math.log2(lr / 0.01) ** 2 + len(act)

    space = {"lr": [0.0025, 0.005, 0.01, 0.02, 0.08], "act": reports.ODD_NAMES[::2]}
    mupkit.sweep(train, [32, 64], space, out=tmp_path / "my run")
    page = open_page(tmp_path / "my run/sweep.html", PHONE)
    lead = page.locator("header").inner_text()
    assert lead.startswith("Sweep of train: the best settings hold across widths")
    assert "lr\t0.01\t0.00" in lead and f"act\t{reports.ODD_NAMES[0]}" in lead
    assert f"mupkit transfer --tuned '{tmp_path}/my run'" in lead
    assert drawn(page, "#curves")[1::2] == [["forecast", "measured"]] * 2
    page.get_by_label("Filter curves").fill("64")
    assert drawn(page, "#curves") == [["width 64"], [], ["width 64"], []]
    panels(page, "#curves")[0].press("ArrowDown")
    assert "best at 0.01" in readout(page)[1] and "0.08: not finite" in readout(page)[2]
    assert (page.locator("img").count(), fits_window(page)) == (0, True)


@pytest.mark.parametrize(
    ("gain", "seeds", "rates", "look", "verdict"),
    [
        (8, 3, RATES, "pass", "transfers"),
        (-8, 1, RATES, "inconclusive", "transfers, with doubts"),
        (8, 1, RATES[:3], "inconclusive", "inconclusive"),
    ],
)
def test_fit_says_its_verdict_and_what_its_intervals_rest_on(
    open_page, here, capsys, gain, seeds, rates, look, verdict
):
    runs = pd.DataFrame(
        {
            "width": width,
            "lr": lr,
            "seed": seed,
            "loss": 2 + gain / width + np.log2(lr / 0.01) ** 2 / 30,
        }
        for width in (32, 64, 128)
        for lr in rates
        for seed in range(seeds)
    )
    runs["loss"] += np.random.default_rng(0).normal(0, 0.002, len(runs))
    runs.to_csv("runs.csv", index=False)
    assert main(["fit", "runs.csv", "--sizes", "width", "--settings", "lr", "--out", "fit"]) == 0
    page = open_page(here / "fit/fit.html", PHONE)
    lead = page.locator(f"header.{look}").inner_text()
    assert page.title().startswith("Fit of runs.csv: ") and f"Verdict: {verdict}\n" in lead
    assert ("a larger model is worse" in page.title()) == (gain < 0)
    for said in (lead, " ".join(capsys.readouterr().out.split())):
        assert ("Each point has one run" in said) == (seeds == 1)
        assert ("mean of its runs" in said) == (seeds > 1)
    assert pages.marks(panels(page, "#curves")[0], "star") == 3
    assert fits_window(page)


@pytest.mark.filterwarnings("ignore::mupkit.MupkitWarning")
def test_sweep_in_which_every_trial_diverges_has_a_page(open_page, tmp_path):
    mupkit.sweep(lambda width, lr: math.nan, [32, 64], {"lr": RATES[:3]}, out=tmp_path)
    page = open_page(tmp_path / "sweep.html", PHONE)
    assert page.locator("header.inconclusive h1").inner_text().endswith("without diverging")
    assert drawn(page, "#curves") == [[]]
    panels(page, "#curves")[0].press("ArrowDown")
    assert readout(page) == []
