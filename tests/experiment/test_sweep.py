import json

import pandas as pd
import pytest

from mupkit.cli.main import main
from mupkit.experiment.config import read_config

SMALL = ["--batch-size", "4", "--seq-length", "32"]


def run(*args):
    return main([*map(str, args), *SMALL])


def test_sweep_resumes_survives_divergence_and_writes_a_config_that_trains(tmp_path, capsys):
    grid = "sweep --widths 16 32 --lrs 0.003,0.01,1e30 --steps 8 --search 3 --target-width 64"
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
    best = first.query("parametrization == 'mup' and width == 16").nsmallest(1, "loss").iloc[0]
    assert (target.architecture.hidden_size, target.mup_base_width) == (64, 16)
    assert target.optimizer.params.lr == pytest.approx(best["lr"])
    assert main(["train", "--config", f"{tmp_path}/target.yml", "--out", f"{tmp_path}/wide"]) == 0


def test_sweep_over_depths_warns_of_an_edge(tmp_path, capsys):
    grid = "sweep --widths 16 --depths 1 2 --lrs 1e-4,1e-3 --steps 4"
    assert run(*grid.split(), "--out", tmp_path) == 0
    assert "optimum of depth 2 is on the grid's edge" in capsys.readouterr().out
    assert read_config([tmp_path / "target.yml"]).mup_base_depth == 1


def test_the_best_rate_transfers_under_mup_and_not_under_sp(tmp_path):
    rates = [f"2^{octave}" for octave in (-10, -8.5, -7, -5.5)]
    assert run("sweep", "--widths", 32, 256, "--lrs", *rates, "--steps", 60, "--out", tmp_path) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["mup"]["drift"] < 1
    assert summary["sp"]["drift"] > 2
    assert summary["mup"]["carried"]["256"] < summary["sp"]["carried"]["256"]
