"""Tables as people save them."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mupkit
from mupkit import MupkitError, MupkitWarning
from tests.helpers import named
from tests.tuning.fitting.helpers import DOUBTS, LRS, bowl, power_law, table

pytestmark = [DOUBTS, pytest.mark.usefixtures("here")]
RUNS = table(
    lambda width, lr, bs: 2 + 8 / width**0.5 + bowl(lr, 0.01) + bowl(bs, 900),
    width=[512, 2048],
    lr=LRS[2:7],
    bs=[256, 1024, 4096],
)
RUNS.loc[14, "loss"] = math.nan
CSV = RUNS.to_csv(index=False)


def fitted(runs, **options):
    return mupkit.fit(runs, "width", ["lr", "bs"], **options)


def saved(content):
    Path("runs").write_bytes(content.encode() if isinstance(content, str) else content)
    return "runs"


def nested(runs):
    """As the export script of Weights & Biases makes it."""
    config, summary = (
        runs[names].to_dict("records") for names in (["width", "lr", "bs"], ["loss"])
    )
    return pd.DataFrame({"summary": summary, "config": config, "name": "run"})


def as_text(**formats):
    return RUNS.assign(**{name: RUNS[name].map(show) for name, show in formats.items()})


FORMS = {
    "pandas, with its index": RUNS.to_csv(),
    "tabs": RUNS.to_csv(sep="\t", index=False),
    "parquet": RUNS.to_parquet(),
    "parquet, with an index and float32": RUNS.astype("float32").set_index("width").to_parquet(),
    "json lines": RUNS.to_json(orient="records", lines=True, double_precision=15),
    "json lines with NaN": "\n".join(map(json.dumps, nested(RUNS).to_dict("records"))),
    "json array": RUNS.to_json(orient="records", double_precision=15),
    "dicts in cells": nested(RUNS).to_csv(),
    "quoted, with a state": RUNS.assign(State="finished").to_csv(quoting=csv.QUOTE_ALL, na_rep="-"),
    "decimal commas": "sep=;\r\n" + RUNS.to_csv(sep=";", decimal=",", lineterminator="\r\n"),
    "utf-16": RUNS.to_csv(sep="\t", index=False).encode("utf-16"),
    "windows-1252": RUNS.assign(note="größer").to_csv().encode("cp1252"),
    "title, blanks and a total": f"\ufeffMy runs, 2026,,\n\n{CSV},,,\nTotal,1,2,70\n",
    "runs named by number, and a comment": RUNS.rename("#{}".format).to_csv() + "# end\n",
    "joined files": CSV + CSV,
    "loose header": CSV.replace("width,lr,bs,loss", " Width, LR ,Bs,Loss"),
    "formatted numbers": as_text(
        width="{:,}".format, bs=lambda n: f"{n / 1000}k", lr=lambda lr: f"2^{math.log2(lr):.0f}"
    ).to_csv(na_rep="#NUM!"),
    "a word for divergence": RUNS.to_csv(na_rep="diverged"),
}


@pytest.mark.parametrize("content", named(FORMS))
def test_a_saved_table_gives_the_frames_result(content):
    pd.testing.assert_frame_equal(fitted(saved(content)).optima, fitted(RUNS).optima, rtol=1e-3)


def test_a_frame_is_left_as_it_was_and_its_order_and_types_do_not_matter():
    odd = RUNS.sample(frac=1, random_state=0).convert_dtypes().astype({"bs": "category"})
    odd.index = [0] * len(odd)
    before = odd.copy()
    for runs in (odd, nested(RUNS)):
        pd.testing.assert_frame_equal(fitted(runs).optima, fitted(RUNS).optima, rtol=1e-3)
    pd.testing.assert_frame_equal(odd, before)


def test_one_rate_written_with_fewer_digits_is_the_same_rate():
    short = RUNS.assign(lr=RUNS["lr"].where(RUNS["bs"] != 256, RUNS["lr"].map("{:.3g}".format)))
    pd.testing.assert_frame_equal(fitted(short).optima, fitted(RUNS).optima, rtol=1e-3)


@pytest.mark.parametrize(
    ("column", "finished", "unfinished"),
    [("State", "finished", "crashed"), ("status", "ok", "RUNNING"), ("pruned", False, True)],
)
def test_unfinished_runs_are_left_out_with_a_warning(column, finished, unfinished):
    early = RUNS.query("lr == 2**-7").assign(loss=lambda runs: runs["loss"] + 0.02)
    runs = pd.concat([RUNS.assign(**{column: finished}), early.assign(**{column: unfinished})])
    with pytest.warns(MupkitWarning, match="Left out 6 rows whose training did not finish"):
        fit = fitted(saved(runs.to_csv()))
    pd.testing.assert_frame_equal(fit.optima, fitted(RUNS).optima)
    assert not fitted(runs.drop(columns=column)).optima.equals(fit.optima)


def test_experiments_in_one_table_are_not_averaged():
    runs = pd.concat([power_law(0).assign(recipe="mup"), power_law(-1).assign(recipe="sp")])
    with pytest.raises(MupkitError, match="differ in 'recipe'"):
        mupkit.fit(runs, "width", "lr")
    verdicts = [mupkit.fit(runs, "width", "lr", where={"recipe": r}).verdict for r in ("mup", "sp")]
    assert verdicts == ["transfers", "drifts"]
    assert mupkit.fit(power_law(0, host=["a", "b"]), "width", "lr").verdict == "transfers"


def test_a_log_with_a_row_for_each_step_is_not_averaged():
    log = power_law(0, step=range(10, 1001, 10)).eval("loss = loss + 10 / step**0.5")
    with pytest.raises(MupkitError, match="differ in 'step'"):
        mupkit.fit(log, "width", "lr")
    assert mupkit.fit(log, "width", "lr", where={"step": 1000}).verdict == "transfers"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no runs"),
        ("width,lr,bs,loss\n", "has no runs"),
        ("width,lr,bs,loss\n8,,1,2\n", "no runs to fit. Left out 1 row with no lr"),
        (CSV.replace("loss", "losses"), "no column 'loss'. Did you mean 'losses'"),
        (RUNS.assign(x=1).to_csv().replace(",x", ",lr"), "several columns for 'lr'"),
        (CSV + "512,about 0.1,256,2\n", "lr is 'about 0.1' in line 32, among numbers"),
        (CSV + "0,0.1,256,2\n", "width is 0.0 in line 32, but a size is a positive number"),
        (CSV + "512,0.1,256,2 (best)\n", r"loss is '2 \(best\)' in line 32, which is no number"),
        (CSV + "512,0,1,256,2\n", "line 32 has 5 cells, and the header 4"),
        ("width;lr;bs;loss\n1,024;1;1;2\n", "may have a decimal comma or a thousands separator"),
        ('{"width": 8}\n{"wid', "line 2 is cut off"),
        ("[1]", "item 1 is not an object"),
        (b"PK\x03\x04", "Save the table as CSV"),
        (RUNS.to_parquet()[:-20], "is damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_table_that_makes_no_sense_is_refused_with_the_cause(content, message):
    with pytest.raises(MupkitError, match=message):
        fitted(saved(content))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"runs": "absent.csv"}, "Cannot read absent.csv"),
        ({"runs": np.zeros(3)}, "must be a DataFrame or a table's path"),
        ({"sizes": []}, "sizes takes the names of columns"),
        ({"settings": ["lr", "width"]}, "width is named twice"),
        ({"scales": {"lr": "sqrt"}}, "A scale is one of"),
        ({"scales": {"bs": "1-x"}}, "which a 1-x scale cannot hold"),
        ({"where": {"bs": 3}}, "No run has bs=3"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(MupkitError, match=message):
        mupkit.fit(**{"runs": RUNS, "sizes": "width", "settings": ["lr", "bs"]} | changes)
