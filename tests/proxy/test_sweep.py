import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mupkit.cli.main import main
from mupkit.proxy.config import read_config
from mupkit.proxy.sweep_files import read_tuned
from mupkit.proxy.train import Trainer
from tests.helpers import every
from tests.proxy.helpers import sweep, train, write

SMALL = ["--batch-size", "4", "--seq-length", "32"]


def run(*args):
    return main([*map(str, args), *SMALL])


def test_sweep_resumes_survives_divergence_and_writes_a_config_that_trains(tmp_path, capsys):
    grid = "sweep --widths 16 32 --lrs 0.003,0.01,1e30 --steps 8 --search 3 --confirm 1"
    grid += " --target-width 64 --layers 1"
    args = [*grid.split(), "--out", tmp_path]
    assert run(*args) == 0
    first = pd.read_csv(tmp_path / "trials.csv")
    assert len(first) == 12 + 3
    assert first.query("lr == 1e30")["diverged"].all()
    trials = sorted((tmp_path / "trials").iterdir())
    trials[0].unlink()
    stamps = [file.stat().st_mtime_ns for file in trials[1:]]
    assert run(*args) == 0
    assert [file.stat().st_mtime_ns for file in trials[1:]] == stamps
    pd.testing.assert_series_equal(pd.read_csv(tmp_path / "trials.csv")["loss"], first["loss"])
    assert run(*args, "--steps", 9) == 2
    assert "train_iters was 8 and is 9" in capsys.readouterr().err

    target = read_config([tmp_path / "target.yml"])
    tuned = read_tuned(tmp_path).settings
    assert (target.architecture.hidden_size, target.mup_base_width) == (64, 16)
    assert (target.lr, target.weight_decay) == (tuned["lr"], tuned["weight_decay"])
    assert 1 / target.mup_output_temp == tuned["output_mult"]
    fresh = pd.read_csv(tmp_path / "followups.csv")
    assert ({*fresh["width"]}, {*fresh["seed"]} & {*first["seed"]}) == ({16, 32}, set())
    # The model has std 0.02, and Cerebras-GPT had 0.08 at width 256, under a multiplier of 10.
    start = first.query("search == 0").iloc[0]
    assert 0.02 * start["mup_init_scale"] * 16**0.5 == pytest.approx(0.08 * 256**0.5)
    assert 0.02 * start["mup_init_scale"] * start["mup_embedding_mult"] == pytest.approx(0.8)
    assert first["weight_decay"].nunique() == 2
    assert main(["train", "--config", f"{tmp_path}/target.yml", "--out", f"{tmp_path}/wide"]) == 0


def test_sweep_over_depths_warns_of_an_edge(tmp_path, capsys):
    grid = "sweep --widths 16 --depths 1 2 --lrs 1e-4,1e-3 --steps 4"
    assert run(*grid.split(), "--out", tmp_path) == 0
    assert "optimum of depth 1 and 2 is on the grid's edge" in capsys.readouterr().out
    assert read_config([tmp_path / "target.yml"]).mup_base_depth == 1


@pytest.mark.slow
def test_the_best_rate_transfers_under_mup_and_not_under_sp(tmp_path):
    rates = [f"2^{octave}" for octave in (-10, -8.5, -7, -5.5)]
    assert run("sweep", "--widths", 32, 256, "--lrs", *rates, "--steps", 60, "--out", tmp_path) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["mup"]["drift"] < 1
    assert summary["sp"]["drift"] > 2
    assert summary["mup"]["carried"]["256"] < summary["sp"]["carried"]["256"]


@pytest.mark.parametrize(
    ("config", "flags", "is_shared"),
    every(
        5,
        [
            ("hidden_dropout: 0.1", "", True),
            ("optimizer: {type: sgd}", "", True),
            ("optimizer: {type: muon}", "", True),
            ("mup_fold: true", "", True),
            ("mup_output_temp: 2", "", False),
            ("mup_attn_temp: 2, mup_fold: true", "", False),
            ("mup_init_scale: 2", "", False),
            ("mup_zero_query: true", "", False),
            ("mup_base_width: 32", "", False),
            ("", "--depths 1 2", True),
        ],
    ),
)
def test_control_is_trained_only_where_it_differs(config, flags, is_shared, here, capsys):
    write("m.yml", f"{{num_layers: 1, hidden_size: 16, num_attention_heads: 2, {config}}}")
    flags += " --config m.yml --steps 4"
    assert sweep(capsys, flags)[0] == 0
    together = pd.read_csv("o/trials.csv")
    # Without its twin beside it, each control is trained.
    for path in Path("o/trials").iterdir():
        if json.loads(path.read_text())["parametrization"] == "sp":
            path.unlink()
    assert sweep(capsys, flags)[0] == 0
    assert list(pd.read_csv("o/trials.csv")["loss"]) == list(together["loss"])
    assert together["loss"].nunique() == len(together) - is_shared


def test_base_width_is_trained_once(here, capsys, monkeypatch):
    trained, start = [], Trainer.started
    monkeypatch.setattr(Trainer, "started", lambda t: trained.append((t.width, t.mup)) or start(t))
    assert sweep(capsys, "--layers 1 --widths 16 32")[0] == 0
    assert sorted(trained) == [(16, True), (32, False), (32, True)]
    assert len(pd.read_csv("o/trials.csv")) == 4


def test_target_has_the_fitted_lr_and_the_users_own_depth(here, capsys):
    write("big.yml", "{num_layers: 6, hidden_size: 64, num_attention_heads: 2}")
    status, said = sweep(capsys, "--config big.yml --layers 1 --lrs 0.001 0.03 1 --steps 8")
    assert (status, "target.yml has 6, under the depth rule" in said) == (0, True)
    target = read_config(["o/target.yml"])
    assert (target.num_layers, target.hidden_size, target.mup_base_depth) == (6, 64, 1)
    losses = pd.read_csv("o/trials.csv").query("parametrization == 'mup'")
    curvature, tilt, _ = np.polyfit(np.log(losses["lr"]), losses["loss"], 2)
    assert target.lr == pytest.approx(np.exp(-tilt / (2 * curvature)), rel=1e-3)
    assert abs(target.lr / 0.03 - 1) > 0.05

    written = read_tuned(Path("o"))
    Path("o/tuned.json").unlink()
    assert read_tuned(Path("o")).settings == written.settings
    assert read_tuned(Path("o")).base_depth == written.base_depth == 1

    assert "another batch size" not in train(capsys, "--config o/target.yml --steps 8", "same")[1]
    write("edited.yml", Path("o/target.yml").read_text().replace("\ntrain_iters: 8", ""))
    said = train(capsys, "--config edited.yml --batch-size 4", "other")[1]
    assert "train_batch_size 2 -> 4, train_iters 8 -> 4" in said


def test_other_batch_sizes_see_as_many_tokens_and_other_lengths_more(here, capsys):
    assert sweep(capsys, "--layers 1 --steps 4 --vary-batch 4 --vary-steps 8")[0] == 0
    tuning = pd.read_csv("o/trials.csv")["flops"][0]
    varied = pd.read_csv("o/followups.csv").fillna({"batch_size": 2, "steps": 4})
    work = (varied.groupby(["batch_size", "steps"])["flops"].max() / tuning).to_dict()
    assert work == {(2, 4): 1, (4, 2): 1, (2, 8): 2}


def test_precision_changes_the_trials_and_is_not_mixed(here, capsys):
    assert sweep(capsys)[0] == sweep(capsys, "--precision bf16", "half")[0] == 0
    full, half = (pd.read_csv(f"{out}/trials.csv")["loss"][0] for out in ("o", "half"))
    assert 0 < abs(full - half) < 0.05
    assert "trial_precision was 'fp32'" in sweep(capsys, "--precision bf16")[1]
