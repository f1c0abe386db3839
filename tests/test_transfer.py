import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

from mupkit import MupkitError, files
from mupkit.cli.main import main
from mupkit.neox.config import read_config
from mupkit.neox.settings import Training
from mupkit.transfer.train import learning_rate
from tests.helpers import ROOT, TOKENS, distance, neox

SMALL = ["--batch-size", "4", "--seq-length", "32"]


def run(*args):
    return main([*map(str, args), *SMALL])


def test_schedule_warms_up_and_decays():
    settings = Training(train_iters=100, warmup=0.1, lr_decay_style="cosine", min_lr=0.1)
    rates = [learning_rate(settings, 1.0, step) for step in (0, 9, 55, 100)]
    assert rates == pytest.approx([0.1, 1.0, 0.55, 0.1])


def test_killed_run_resumes_to_the_same_weights(tmp_path, capsys):
    (config := tmp_path / "dropout.yml").write_text("hidden_dropout: 0.1")
    args = shlex.split(f"train --width 64 --base-width 32 --steps 120 --config {config}")
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert run(*args, "--out", whole) == 0
    command = [sys.executable, "-m", "mupkit", *args, *SMALL, "--save-every", "7", "--out", killed]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as job:
        while not (killed / "step-21").exists() and job.poll() is None:
            time.sleep(0.001)
        job.kill()
    assert json.loads((killed / "checkpoint.json").read_text())["step"] < 120
    assert run(*args, "--out", killed) == 0
    assert "Resuming" in capsys.readouterr().out
    assert distance(*(torch.load(folder / "model.pt") for folder in (whole, killed))) == 0
    assert (whole / "metrics.jsonl").read_text() == (killed / "metrics.jsonl").read_text()
    metrics = pd.read_json(whole / "metrics.jsonl", lines=True)
    assert metrics["val_loss"].iloc[-1] < 0.7 * metrics["loss"].iloc[0]
    assert run(*args, "--out", killed, "--lr", "0.5") == 2

    plain = neox()(64).eval()
    plain.load_state_dict(torch.load(whole / "model.pt"))
    exported = transformers.GPTNeoXForCausalLM.from_pretrained(whole / "huggingface")
    torch.testing.assert_close(exported(TOKENS).logits, plain(TOKENS), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        ["--model", "hf:llama", "--layers", 1, "--grow", "heads"],
        ["--model", "tests.zoo.plain:NanoGPT"],
        ["--parametrization", "sp", "--optimizer", "muon"],
    ],
)
def test_other_models_train(model, tmp_path):
    assert (
        run("train", *model, "--width", 256, "--base-width", 128, "--steps", 3, "--out", tmp_path)
        == 0
    )
    losses = pd.read_json(tmp_path / "metrics.jsonl", lines=True)["loss"]
    assert losses.iloc[-1] < losses.iloc[0]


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
    assert (target.architecture.hidden_size, target.training.mup_base_width) == (64, 16)
    assert target.training.optimizer.params.lr == pytest.approx(best["lr"])
    assert main(["train", "--config", f"{tmp_path}/target.yml", "--out", f"{tmp_path}/wide"]) == 0


def test_failed_export_keeps_the_earlier_one(tmp_path):
    def export(text, fails=False):
        with files.replacing_folder(tmp_path / "model") as draft:
            files.write_files(draft, {"weights": text})
            if fails:
                Path("/dev/full").write_bytes(text)

    export(b"first")
    export(b"second")
    with pytest.raises(MupkitError, match="No space left"):
        export(b"third", fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert (tmp_path / "model/weights").read_bytes() == b"second"


def test_sweep_over_depths_warns_of_an_edge(tmp_path, capsys):
    grid = "sweep --widths 16 --depths 1 2 --lrs 1e-4,1e-3 --steps 4"
    assert run(*grid.split(), "--out", tmp_path) == 0
    assert "optimum of depth 2 is on the grid's edge" in capsys.readouterr().out
    assert read_config([tmp_path / "target.yml"]).training.mup_base_depth == 1


def test_the_best_rate_transfers_under_mup_and_not_under_sp(tmp_path):
    rates = [f"2^{octave}" for octave in (-10, -8.5, -7, -5.5)]
    assert run("sweep", "--widths", 32, 256, "--lrs", *rates, "--steps", 60, "--out", tmp_path) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["mup"]["drift"] < 1
    assert summary["sp"]["drift"] > 2
    assert summary["mup"]["carried"]["256"] < summary["sp"]["carried"]["256"]
