import json
import shlex
import time

import pandas as pd
import pytest
import torch
import transformers

from mupkit.cli.main import main
from mupkit.proxy.config import RunConfig
from mupkit.proxy.train import learning_rate
from tests.helpers import TOKENS, distance
from tests.proxy.helpers import until_killed
from zoo.builtin import neox

SMALL = ["--batch-size", "4", "--seq-length", "32"]


def run(*args):
    return main([*map(str, args), *SMALL])


def test_schedule_warms_up_and_decays():
    settings = RunConfig(train_iters=100, warmup=0.1, lr_decay_style="cosine", min_lr=0.1)
    rates = [learning_rate(settings.with_lr(1.0), step) for step in (0, 9, 55, 100)]
    assert rates == pytest.approx([0.1, 1.0, 0.55, 0.1])


def test_killed_run_resumes_to_the_same_weights(tmp_path, capsys):
    (config := tmp_path / "dropout.yml").write_text("hidden_dropout: 0.1")
    args = shlex.split(f"train --width 64 --base-width 32 --steps 120 --config {config}")
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert run(*args, "--out", whole) == 0
    with until_killed(run, *args, "--save-every", 7, "--out", killed) as job:
        while not (killed / "step-21").exists() and job.is_alive():
            time.sleep(0.001)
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
        pytest.param(
            ["--model", "hf:llama", "--layers", 1, "--grow", "heads"], marks=pytest.mark.slow
        ),
        ["--model", "zoo.plain:NanoGPT"],
        pytest.param(["--parametrization", "sp", "--optimizer", "muon"], marks=pytest.mark.slow),
    ],
)
def test_other_models_train(model, tmp_path):
    assert (
        run("train", *model, "--width", 256, "--base-width", 128, "--steps", 3, "--out", tmp_path)
        == 0
    )
    losses = pd.read_json(tmp_path / "metrics.jsonl", lines=True)["loss"]
    assert losses.iloc[-1] < losses.iloc[0]
