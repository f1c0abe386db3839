"""`mupkit.sweep` on functions whose optimum is known."""

import csv
import math
import random
import re
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch

import mupkit
from mupkit import MupkitError, MupkitWarning
from mupkit.proxy.sweep_files import read_tuned
from mupkit.util import files
from tests.cli.helpers import contents

pytestmark = pytest.mark.usefixtures("here")
LRS = [2.0**octave for octave in range(-10, -3)]
DECAYS = [0.01, 0.04, 0.16, 0.64]
NO_DOUBTS = pytest.mark.filterwarnings("error::mupkit.MupkitWarning")
DOUBTS = pytest.mark.filterwarnings("ignore::mupkit.MupkitWarning")


def noise(size, *key):
    return random.Random(repr(key)).gauss(0, size)


def valley(width, lr, weight_decay=0.1, seed=0):
    """Its floor runs askew, as that of lr and decay does."""
    x, y = math.log2(lr) + 7.3, math.log2(weight_decay / 0.1)
    return 2 + 8 / width + 0.05 * x**2 + 0.02 * y**2 + 0.03 * x * y


def recorded(function, fail_at=None):
    calls = []

    def train(**keywords):
        if len(calls) == fail_at:
            raise RuntimeError("out of memory")
        calls.append(keywords)
        return function(**keywords)

    return train, calls


@NO_DOUBTS
def test_settings_that_interact_are_fitted_between_the_grids_points():
    result = mupkit.sweep(
        valley, [64, 32], {"lr": np.array(LRS[::-1]), "weight_decay": DECAYS}, out="o"
    )
    assert result.best == pytest.approx({"lr": 2**-7.3, "weight_decay": 0.1}, rel=1e-3)
    assert result.optima.query("width == 32")["tried"].tolist() == [2**-8, 0.16]
    assert all(low < result.best[name] < high for name, (low, high) in result.intervals.items())
    assert result.verdicts == {"lr": "transfers", "weight_decay": "transfers"}
    assert len(result.frame) == 2 * 7 * 4
    pd.testing.assert_frame_equal(pd.read_csv("o/trials.csv"), result.frame)
    assert [axes.get_xlabel() for axes in result.plot("mine.png").axes] == [
        *("learning rate", "width", "weight_decay", "width", "width")
    ]
    assert Path("mine.png").exists() and Path("o/sweep.png").exists()
    tuned = read_tuned(Path("o"))
    assert (tuned.settings, tuned.base_width) == (result.best, 32)


def test_a_sweep_without_a_folder_leaves_no_file_and_draws_no_random_number(here):
    before = random.getstate(), np.random.get_state()[2], torch.get_rng_state()
    mupkit.sweep(valley, [32], {"lr": LRS}, seeds=2)
    assert list(here.iterdir()) == []
    assert before[:2] == (random.getstate(), np.random.get_state()[2])
    assert torch.equal(before[2], torch.get_rng_state())


@NO_DOUBTS
def test_an_error_loses_no_trial_and_a_larger_grid_repeats_none():
    train, first = recorded(valley, fail_at=3)
    with pytest.raises(RuntimeError, match="out of memory") as raised:
        mupkit.sweep(train, [32], {"lr": LRS[:5]}, out="o")
    assert "lr=0.0078125" in raised.value.__notes__[0]
    with pytest.raises(MupkitError, match="has not finished"):
        read_tuned(Path("o"))
    train, second = recorded(valley)
    mupkit.sweep(train, [32], {"lr": LRS[:5]}, out="o", resume=True)
    with pytest.warns(MupkitWarning, match="every seed gave the same loss"):
        result = mupkit.sweep(train, [16, 32], {"lr": LRS}, out="o", seeds=2, resume=True)
    assert (
        len({repr(call) for call in first + second})
        == len(first + second)
        == len(result.frame)
        == 28
    )
    assert read_tuned(Path("o")).base_width == 32
    with pytest.raises(MupkitError, match="weight_decay was None"):
        mupkit.sweep(train, [16, 32], {"lr": LRS, "weight_decay": DECAYS}, out="o", seeds=2)


@NO_DOUBTS
def test_stored_trials_are_refused_until_the_user_vouches_for_them(here):
    config = {"best": 2.0}

    def sweep(**options):
        train = lambda width, lr: 1 + math.log2(lr / config["best"]) ** 2  # noqa: E731
        return mupkit.sweep(train, [8], {"lr": [1.0, 2.0, 4.0]}, **{"out": "o"} | options).best

    assert sweep() == pytest.approx({"lr": 2})
    config["best"], before = 1.5, contents(here)
    with pytest.raises(MupkitError, match=r"already holds trials.*resume=True"):
        sweep()
    assert contents(here) == before
    assert sweep(resume=True) == pytest.approx({"lr": 2})
    assert sweep(out="new", resume=True) == pytest.approx({"lr": 1.5})
    with pytest.raises(MupkitError, match="needs `out`"):
        sweep(out=None, resume=True)


@NO_DOUBTS
def test_a_sweep_that_finished_no_trial_starts_again_unasked():
    with pytest.raises(RuntimeError, match="out of memory"):
        mupkit.sweep(recorded(valley, fail_at=0)[0], [32], {"lr": LRS}, out="o")
    assert len(mupkit.sweep(valley, [32], {"lr": LRS}, out="o").frame) == len(LRS)


@NO_DOUBTS
def test_text_values_keep_to_their_rows_and_their_credentials_are_not_stored(here):
    urls = [f"https://me:{key}@data.invalid/a?sig={key}" for key in ("HUNTER1", "HUNTER2")]
    values = ["cr\rin it", "lf\nin it", *urls]
    result = mupkit.sweep(lambda width, data: -values.index(data), [8], {"data": values}, out="o")
    assert result.best == {"data": urls[1]}
    with open("o/trials.csv", newline="") as file:
        stored = [row["data"] for row in csv.DictReader(file)]
    assert (len({*stored}), {*values[:2]} < {*stored}) == (4, True)
    assert not any(b"HUNTER" in content for content in contents(here).values())


@NO_DOUBTS
def test_values_that_are_no_floats_are_chosen_and_reach_the_function_as_given():
    def train(width, lr, rank, betas, optimizer, clip):
        wrong = (optimizer is not torch.optim.AdamW) + (betas != [0.9, 0.95]) + (clip != math.inf)
        return torch.tensor(valley(width, lr) + abs(rank - 5) + wrong, requires_grad=True)

    space = {
        "lr": LRS[2:5],
        "rank": [2, 4, 16],
        "betas": [[0.9, 0.999], [0.9, 0.95]],
        "optimizer": [torch.optim.SGD, torch.optim.AdamW],
        "clip": [1.0, math.inf],
    }
    for _ in range(2):
        best = mupkit.sweep(train, [32], space, out="o", resume=True).best
        assert best.pop("lr") == pytest.approx(2**-7.3, rel=1e-3)
        assert best == {
            "rank": 4,
            "betas": [0.9, 0.95],
            "optimizer": torch.optim.AdamW,
            "clip": math.inf,
        }


def test_names_and_values_stay_text_in_the_table_and_the_picture():
    def train(width, **settings):
        return len(settings["=$\\bad$"])

    assert mupkit.sweep(train, [8], {"=$\\bad$": ["=1+1", "$\\no{$x"]}, out="o").best == {
        "=$\\bad$": "=1+1"
    }
    assert "'=$\\bad$" in Path("o/trials.csv").read_text()
    assert ",'=1+1," in Path("o/trials.csv").read_text()


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda width, lr: valley(width, lr / 64), "on the grid's edge; widen space"),
        (
            lambda width, lr: valley(width, lr * width / 32),
            r"lr drifts: the best lr goes as width\^-1.00",
        ),
        (lambda width, lr: valley(width, 0.01), "lr makes no difference"),
        (
            lambda width, lr: valley(width, lr) if lr < 0.01 else math.nan,
            "next to one that diverged",
        ),
    ],
)
def test_doubts_are_warnings(train, message):
    with pytest.warns(MupkitWarning, match=message):
        result = mupkit.sweep(train, [32, 128], {"lr": LRS})
    assert re.search(message, " ".join(result.warnings))


def test_a_sweep_in_which_all_diverges_has_trials_and_no_best():
    with pytest.warns(MupkitWarning, match="each point of width 8 diverged"):
        result = mupkit.sweep(lambda width, lr: math.inf, [8], {"lr": LRS}, out="o")
    assert result.frame["diverged"].all()
    with pytest.raises(MupkitError, match="no best settings"):
        assert result.best


@DOUBTS
def test_a_seed_that_always_diverges_leaves_a_result_and_a_lost_base_names_its_reason():
    def train(width, lr, seed):
        return math.nan if seed == 2 else valley(width, lr) + noise(1e-3, width, lr, seed)

    result = mupkit.sweep(train, [32, 64], {"lr": LRS}, seeds=3)
    assert result.best["lr"] == pytest.approx(2**-7.3, rel=0.02)
    assert "some runs diverged at the best point" in result.warnings[0]
    result = mupkit.sweep(lambda width, lr: math.nan if width == 32 else lr, [32, 64], {"lr": LRS})
    with pytest.raises(MupkitError, match="each point of width 32 diverged"):
        assert result.best


@DOUBTS
def test_a_seed_that_training_ignores_narrows_no_interval():
    def train(width, lr, seed):
        return valley(width, lr) + noise(0.02, width, lr)

    one, three = (mupkit.sweep(train, [32, 64], {"lr": LRS}, seeds=n) for n in (1, 3))
    assert three.intervals == one.intervals
    assert one.intervals["lr"][0] < 2**-7.3 < one.intervals["lr"][1]


@DOUBTS
def test_a_search_needs_no_grid():
    result = mupkit.sweep(valley, [32, 64], {}, search=20, ranges={"lr": (1e-4, 1)}, out="o")
    assert (result.best["lr"], result.verdict) == (pytest.approx(2**-7.3, rel=0.01), "inconclusive")


@DOUBTS
def test_a_decay_that_drifts_is_warned_of_and_stored():
    def train(width, lr, weight_decay):
        return valley(width, lr, weight_decay * 64 / width)

    result = mupkit.sweep(train, [32, 128], {"lr": LRS, "weight_decay": DECAYS}, out="o")
    tuned = read_tuned(Path("o"))
    assert tuned.verdicts == result.verdicts == {"lr": "transfers", "weight_decay": "drifts"}
    assert tuned.warnings == result.warnings and "weight_decay drifts" in tuned.warnings[0]
    assert result.predict(width=256).best["weight_decay"] == pytest.approx(0.4, rel=0.05)


@DOUBTS
def test_a_winner_that_drifts_on_fresh_seeds_decides_the_verdict():
    def train(width, lr, seed):
        return valley(width, lr * width / 32 if seed else lr)

    assert mupkit.sweep(train, [32, 128], {"lr": LRS}).verdict == "transfers"
    result = mupkit.sweep(train, [32, 128], {"lr": LRS}, confirm=1, out="o")
    assert result.verdict == read_tuned(Path("o")).verdict == "drifts"
    assert "Verdict: drifts" in Path("o/sweep.html").read_text()
    assert read_tuned(Path("o")).trends["lr"].trend.exponents == pytest.approx([-1], abs=0.02)


@DOUBTS
def test_a_search_reads_and_tells_each_trial_once_and_resumes_to_the_same_proposals(monkeypatch):
    def search(count, out):
        options = {"ranges": {"weight_decay": (0.01, 1)}, "confirm": 0, "resume": True}
        result = mupkit.sweep(valley, [32], {"lr": LRS[::3]}, search=count, out=out, **options)
        return result.frame.drop(columns="seconds")

    told, add = [], optuna.Study.add_trial
    monkeypatch.setattr(optuna.Study, "add_trial", lambda *args: told.append(1) or add(*args))
    read, read_json = [], files.read_json
    monkeypatch.setattr(files, "read_json", lambda path: read.append(path) or read_json(path))
    whole = search(30, "whole")
    assert len(told) < 30 and len(read) < 3 * 30
    search(12, "parts")
    pd.testing.assert_frame_equal(search(30, "parts"), whole)
    monkeypatch.setattr("mupkit.tuning.search._CYCLE", 10)
    monkeypatch.setattr("mupkit.tuning.search._BEST_KEPT", 4)
    search(25, "thinned parts")
    pd.testing.assert_frame_equal(search(40, "thinned parts"), search(40, "thinned"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"widths": []}, "widths is empty"),
        ({"widths": [0.5]}, "widths takes integers"),
        ({"widths": [True]}, "widths takes integers from 1 up, not True"),
        ({"widths": "32"}, "widths must be a list of values, not '32'"),
        ({"search": -1}, "search takes integers from 0 up, not -1"),
        ({"base_width": 0}, "base_width takes integers from 1 up"),
        ({"space": {}}, "space must map"),
        ({"space": LRS}, "space must map"),
        ({"ranges": [0, 1]}, "ranges must be a dict"),
        ({"ranges": {"gain": (0, math.inf)}}, r"ranges\['gain'\] must be .*, not \(0, inf\)"),
        ({"ranges": {"gain": (0, 1)}, "start": {"gain": math.nan}}, "not gain=nan"),
        ({"space": {"lr": 0.1}}, "must be a list"),
        ({"space": {"lr": []}}, "has no values"),
        ({"space": {"lr": [0, 0.1]}}, "takes positive numbers"),
        ({"space": {"lr": LRS, "momentum": [0.9]}}, "train must take width, lr, momentum"),
        ({"space": {"width": [8]}}, "cannot be a setting's name"),
        ({"space": {"lr": LRS, "weight_decay": [object()]}}, "no lasting name"),
        ({"ranges": {"weight_decay": (1, 0)}, "search": 3}, r"must be \(low, high\)"),
        ({"ranges": {"weight_decay": (1, 2)}, "start": {"weight_decay": 1}}, "start is for"),
        ({"budget": 5}, "A budget is for a range"),
        ({"start": {"lr": 1}}, "start takes a number"),
        ({"vary_batch": [4]}, "needs batch_size"),
        ({"seeds": 10**6}, "over the limit"),
        ({"train": lambda width, lr: 1.0, "seeds": 2}, "must take width, lr, seed"),
        ({"train": lambda width, lr: None}, "must return one number"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(MupkitError, match=message):
        mupkit.sweep(**{"train": valley, "widths": [32], "space": {"lr": LRS}} | changes)


@DOUBTS
def test_arguments_may_be_any_iterable_of_any_kind_of_number():
    space = {"lr": torch.tensor([0.25, 0.5]), "weight_decay": (x for x in np.float32([0.5]))}
    result = mupkit.sweep(valley, range(8, 17, 8), space, seeds=np.int64(1), depths=pd.Series([]))
    assert result.frame[["width", "lr"]].values.tolist() == [
        [8, 0.25],
        [8, 0.5],
        [16, 0.25],
        [16, 0.5],
    ]


@DOUBTS
def test_a_search_tunes_all_settings_and_prunes_only_what_cannot_win():
    def train(width, lr, weight_decay, seed, report):
        final = valley(width, lr, weight_decay)
        for step in (1, 2, 4, 8):
            try:
                report(step, final + 0.4 / step)
            except Exception:  # as a loop that retries does
                continue
        return final

    verbosity = optuna.logging.get_verbosity()
    options = {"ranges": {"weight_decay": (1e-4, 1.0)}, "search": 40, "out": "o", "resume": True}
    result = mupkit.sweep(train, [32, 64], {"lr": LRS[::2]}, **options)
    on_grid = result.frame.query("stage == 'grid' and width == 32")["loss"].min(skipna=False)
    assert valley(32, **result.best) < 2.26 < 2.35 < on_grid
    pruned = result.frame.query("pruned")
    assert len(pruned) > 3 and not pruned["diverged"].any()
    assert all(valley(32, row.lr, row.weight_decay) > 2.3 for row in pruned.itertuples())
    assert mupkit.sweep(train, [32, 64], {"lr": LRS[::2]}, **options).frame.equals(result.frame)
    assert optuna.logging.get_verbosity() == verbosity


@DOUBTS
@pytest.mark.parametrize("luck", ["seed", "width"])
def test_a_winner_by_luck_is_not_carried(luck):
    def train(width, lr, weight_decay, seed):
        is_lucky = seed == 0 if luck == "seed" else width == 32
        return valley(width, lr) + (weight_decay > 0.1) * (-1 if is_lucky else 2)

    options = {
        "ranges": {"weight_decay": (0.01, 1.0)},
        "start": {"weight_decay": 0.05},
        "search": 8,
    }
    confirmed = mupkit.sweep(train, [32, 64], {"lr": LRS}, **options)
    assert confirmed.best == pytest.approx({"lr": 2**-7.3, "weight_decay": 0.05}, rel=1e-3)
    unconfirmed = mupkit.sweep(train, [32, 64], {"lr": LRS}, confirm=0, **options)
    assert unconfirmed.best["weight_decay"] > 0.1
    assert "not confirmed on fresh seeds" in " ".join(unconfirmed.warnings)


@NO_DOUBTS
def test_exponents_of_batch_and_length_are_recovered():
    def train(width, lr, weight_decay, seed, batch_size, steps):
        batch, tokens = batch_size / 8, batch_size * steps / 800
        lr, weight_decay = lr / batch**0.5 / tokens**-0.3, weight_decay / batch / tokens**-0.5
        loss = valley(width, lr) + 0.05 * math.log2(weight_decay / 0.1) ** 2
        return loss + noise(1e-3, lr, weight_decay, seed)

    sizes = {"batch_size": 8, "steps": 100, "vary_batch": [2, 32], "vary_steps": [400, 1600]}
    mupkit.sweep(train, [32], {"lr": LRS, "weight_decay": DECAYS}, seeds=3, out="o", **sizes)
    tuned = read_tuned(Path("o"))
    fitted = [fit for name in ("lr", "weight_decay") for fit in tuned.exponents[name].values()]
    assert [fit.value for fit in fitted] == pytest.approx([0.5, -0.3, 1, -0.5], abs=0.02)
    assert all(0 < 3 * fit.error < abs(fit.value) for fit in fitted)
    assert [fit.measured for fit in fitted[:2]] == [(0.25, 4), (1, 16)]
    assert (tuned.batch_size, tuned.steps) == (8, 100)


@DOUBTS
def test_a_setting_that_makes_no_difference_gets_no_exponent():
    def train(width, lr, weight_decay, seed, steps):
        return valley(width, lr) + noise(0.01, lr, seed, steps)

    space = {"lr": LRS, "weight_decay": DECAYS}
    result = mupkit.sweep(train, [32], space, seeds=3, steps=100, vary_steps=[400])
    assert [*result.exponents] == ["lr"]
    assert "weight_decay has no clear optimum" in " ".join(result.warnings)


@DOUBTS
def test_lengths_that_are_nearly_the_same_give_no_exponent():
    def train(width, lr, seed, steps):
        return valley(width, lr)

    result = mupkit.sweep(train, [32], {"lr": LRS}, steps=1000, vary_steps=[1001])
    assert (result.exponents, "the sizes are too close" in result.warnings[0]) == ({}, True)


@DOUBTS
def test_a_search_that_learned_nothing_of_a_setting_gives_its_whole_range():
    def only_once(width, lr, gain, seed):
        if gain != 1 and not finished:
            finished.append((lr, gain))
        return 1.0 if (lr, gain) in finished else math.inf

    finished = []
    options = {"search": 3, "ranges": {"gain": (0.5, 8)}, "start": {"gain": 1}}
    result = mupkit.sweep(only_once, [8, 16], {"lr": [0.01, 0.1]}, **options)
    assert result.intervals["gain"] == (0.5, 8)
