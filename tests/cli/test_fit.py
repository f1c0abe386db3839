import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.collections import PathCollection

import mupkit
from mupkit.tuning.tuned import Tuned
from tests.cli.helpers import contents, run
from tests.tuning.fitting.helpers import DOUBTS, LRS, bowl, power_law, table

pytestmark = [DOUBTS, pytest.mark.usefixtures("here")]
FIT = ["fit", "runs.csv", "--sizes", "width", "--settings", "lr", "--out", "o"]


@pytest.mark.parametrize(
    ("runs", "verdict", "headline"),
    [
        (power_law(0), "transfers", "hold across widths"),
        (
            power_law(0).eval("loss = loss + width / 999"),
            "transfers",
            "but a larger model is worse",
        ),
        (power_law(-0.5), "drifts", "change with the width"),
        (power_law(0, lr=LRS[:4]), "inconclusive", "cannot tell"),
    ],
)
def test_python_the_terminal_the_page_and_the_file_agree(capsys, runs, verdict, headline):
    runs.to_csv("runs.csv")
    status, said, _ = run(capsys, *FIT, "--at", "width=8k")
    fit, tuned = mupkit.fit(runs, "width", "lr"), Tuned.load("o/tuned.json")
    page = Path("o/fit.html").read_text()
    assert (status, fit.verdict, tuned.verdict, tuned.warnings) == (
        0,
        verdict,
        verdict,
        fit.warnings,
    )
    for text in (said, page, fit._repr_html_()):
        assert all(words in text for words in (f"Verdict: {verdict}", headline, *fit.findings))
    assert ('<header class="pass"' in page) == (not fit.warnings)
    forecast = fit.predict(width=8000)
    assert (tuned.forecast.best, tuned.forecast.loss) == (
        forecast.best,
        pytest.approx(forecast.loss),
    )
    assert all(
        words in text
        for words in ("7.81 times the largest width", "Backtest")
        for text in (said, page)
    )
    pd.testing.assert_frame_equal(pd.read_csv("o/optima.csv"), fit.optima)


def test_the_picture_has_the_valleys_the_trend_and_the_forecast():
    fit = mupkit.fit(power_law(-0.5), "width", "lr")
    valleys, trend, loss = fit.plot("mine.png", width=5000).axes
    forecast = fit.predict(width=5000)
    assert [text.get_text() for text in valleys.get_legend().get_texts()][-1] == "width 1024"
    for axes, value in ((trend, forecast.best["lr"]), (loss, forecast.loss)):
        (dots,) = axes.findobj(PathCollection)
        *measured, forecast_dot = dots.get_offsets().tolist()
        assert forecast_dot == pytest.approx([5000, value], rel=1e-3)
        assert len(measured) == 4
    assert Path("mine.png").exists()


def test_the_command_imports_no_torch():
    power_law(0).to_csv("runs.csv")
    code = f"import sys, mupkit.cli.main as m; print(m.main({FIT}), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split()[-2:] == ["0", "False"]


def test_names_and_values_stay_text_and_credentials_are_not_stored(capsys, here):
    name, values = "=<b>$\\bad$", ["=1+1", "https://me:HUNTER@data.invalid/<img src=x>"]

    def loss(width, lr, **choice):
        return 2 + bowl(lr, 0.01) + 0.1 * (choice[name] == values[width > 8])

    table(loss, width=[8, 32], lr=LRS, **{name: values}).to_csv("runs.csv")
    assert run(capsys, *FIT, "--settings", name)[0] == 0
    written = contents(here / "o")
    assert not any(b"HUNTER" in content for content in written.values())
    assert b"<img src=x" not in written["fit.html"] and b"=<b>" not in written["fit.html"]
    assert b",'=<b>$\\bad$,'=1+1," in written["optima.csv"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--at width", "'width' is not NAME=VALUE"),
        ("--at width=wide", "width must be a positive number"),
        ("--metric val", "no column 'val'"),
        ("--metric blank", "nothing to fit: each point of width 128"),
        ("--where width=128 --at width=512", "two sizes or more"),
    ],
)
def test_bad_input_is_named_and_replaces_nothing(capsys, here, flags, message):
    power_law(0).assign(blank=None).to_csv("runs.csv")
    assert run(capsys, *FIT)[0] == 0
    before = contents(here)
    status, _, error = run(capsys, *FIT, *flags.split())
    assert (status, message in error, contents(here)) == (2, True, before)


def test_a_sweeps_table_gives_the_sweeps_result_and_its_folder_is_kept(capsys, here):
    def train(width, lr, seed):
        return 2 + 8 / width + bowl(lr, 0.3 / width)

    result = mupkit.sweep(train, [32, 128], {"lr": LRS}, confirm=2, out="o")
    before = contents(here / "o")
    flags = ["fit", "o/trials.csv", "--sizes", "width", "--settings", "lr", "--out"]
    assert (run(capsys, *flags, "o")[0], contents(here / "o")) == (2, before)
    assert run(capsys, *flags, "fitted")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("fitted/optima.csv"), result.optima)
    stored = (json.loads(Path(out, "tuned.json").read_text())["verdict"] for out in ("o", "fitted"))
    assert [*stored] == [result.verdict] * 2 == ["drifts"] * 2
