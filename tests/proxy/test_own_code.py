"""`train` and `sweep` with the user's loss and optimizer, and the schedules that they follow."""

import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch

from mupkit.proxy.config import RunConfig
from mupkit.proxy.schedule import learning_rate
from tests.cli.helpers import run
from tests.helpers import distance, every, one_each
from tests.proxy.helpers import sweep, train, write

MINE = """
import mupkit, schedulefree, torch
from mupkit.engines.batches import default_loss
from zoo.builtin import neox
from zoo.optimizers import Muon

def doubled(model, batch):
    return 2 * default_loss(model, batch)

def like_built_in(model):
    vectors = [name for name, p in model.named_parameters() if p.ndim == 1]
    return mupkit.make_optimizer(model, "adamw", 0.004, weight_decay=0.1, no_decay=vectors)

def from_groups(model):
    vectors = [name for name, p in model.named_parameters() if p.ndim == 1]
    groups = mupkit.param_groups(model, lr=0.004, weight_decay=0.1, no_decay=vectors)
    return torch.optim.AdamW(groups)

def two(model):
    matrices = [p for p in model.layers.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p not in set(matrices)]
    return [Muon(matrices, 0.02), torch.optim.AdamW(rest, 0.002)]

def free(model):
    return mupkit.make_optimizer(model, schedulefree.AdamWScheduleFree, 0.01)

def patched_line(width):
    line = lambda w: torch.nn.Sequential(torch.nn.Embedding(256, w), torch.nn.Linear(w, 256))
    return mupkit.parametrize(line, width, 8)

def patched(width):
    return mupkit.parametrize(neox(), width, 8)
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("mine.py", MINE)
    yield
    sys.modules.pop("mine", None)


def weights(out):
    return torch.load(Path(out, "model.pt"))


def metrics(out):
    return pd.read_json(Path(out, "metrics.jsonl"), lines=True)


@pytest.mark.parametrize(
    ("function", "rate"),
    one_each(product(["like_built_in", "from_groups"], [("", 0.004), ("--lr 0.01", 0.01)])),
)
def test_own_optimizer_takes_the_steps_of_the_built_in_one(function, rate, capsys):
    flag, lr = rate
    assert train(capsys, f"--base-width 8 --optimizer mine:{function} {flag}", "own")[0] == 0
    assert train(capsys, f"--base-width 8 --lr {lr}", "built-in")[0] == 0
    assert distance(weights("own"), weights("built-in")) < 1e-6
    assert train(capsys, f"--base-width 8 --lr {2 * lr}", "other")[0] == 0
    assert distance(weights("own"), weights("other")) > 1e-3


def test_own_loss_trains_and_validates_and_is_part_of_the_run(capsys):
    assert train(capsys, "--loss mine:doubled", "own")[0] == train(capsys, "", "usual")[0] == 0
    for column in ("loss", "val_loss"):
        ratio = metrics("own")[column].iloc[-1] / metrics("usual")[column].iloc[-1]
        assert ratio == pytest.approx(2, rel=0.01)
    status, printed = train(capsys, "", "own")
    assert (status, "mupkit_loss was" in printed) == (2, True)
    write("mine.py", MINE.replace("2 *", "3 *"))
    assert "loss or the optimizer has changed" in " ".join(
        train(capsys, "--loss mine:doubled", "own")[1].split()
    )


@pytest.mark.filterwarnings("default::mupkit.MupkitWarning")
@pytest.mark.parametrize("function", every(2, ["two", "free"]))
def test_own_optimizer_resumes_a_longer_wsd_run(function, capsys):
    write("wsd.yml", "{lr_decay_style: wsd, warmup: 0.5, wsd_decay: 0}")
    write("whole.yml", "{lr_decay_style: wsd, warmup: 0.25, wsd_decay: 0}")
    own = f"--layers 1 --base-width 8 --optimizer mine:{function} --no-fold"
    for steps in (4, 6, 8):
        status, printed = train(capsys, f"{own} --config wsd.yml --steps {steps}", "parts")
        assert status == 0, printed
    assert train(capsys, f"{own} --config whole.yml --steps 8", "whole")[0] == 0
    assert list(metrics("parts")["lr"]) == list(metrics("whole")["lr"])
    assert distance(weights("parts"), weights("whole")) < 1e-5


def test_own_optimizer_that_lacks_the_folded_factors_is_stopped(capsys):
    status, printed = train(capsys, "--base-width 8 --optimizer mine:two", "run")
    assert (status, "The step of embed_out.weight departs" in printed) == (2, True)


@pytest.mark.parametrize("model", every(2, ["patched_line", "patched"]))
def test_model_that_is_in_mup_already_is_trained_as_it_is(model, capsys):
    status, printed = train(capsys, f"--model mine:{model} --optimizer mine:like_built_in")
    assert (status, "its own muP" in " ".join(printed.split())) == (0, True), printed


def test_sweep_carries_own_code_to_the_target(capsys):
    own = "--optimizer mine:like_built_in --loss mine:doubled --layers 1 --widths 8,16"
    assert sweep(capsys, f"{own} --lrs 0.001,0.01", "own")[0] == 0
    assert (
        sweep(capsys, "--loss mine:doubled --layers 1 --widths 8,16 --lrs 0.001,0.01", "usual")[0]
        == 0
    )
    losses = [list(pd.read_csv(Path(out, "trials.csv"))["loss"]) for out in ("own", "usual")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert len(set(losses[0])) > 4
    assert run(capsys, "train", "--config", "own/target.yml", "--out", "wide")[0] == 0
    assert metrics("wide")["loss"][0] > 10


def test_wsd_warms_up_holds_and_decays():
    config = RunConfig(train_iters=100, warmup=0.1, lr_decay_style="wsd", min_lr=0.2).with_lr(1.0)
    rates = [learning_rate(config, step) for step in (4, 10, 80, 90, 100)]
    assert rates == pytest.approx([0.5, 1, 1, 0.6, 0.2])


def test_wsd_run_that_has_decayed_is_not_made_longer(capsys):
    assert train(capsys, "--lr-decay-style wsd --steps 10")[0] == 0
    assert train(capsys, "--lr-decay-style wsd --steps 20")[0] == 2


@pytest.mark.parametrize("parametrization", every(2, ["sp", "mup"]))
def test_config_gives_muon_and_adam_their_own_rates(parametrization, capsys):
    def first_step(params):
        write("my.yml", f"{{optimizer: {{type: muon, params: {params}}}, weight_decay: 0}}")
        flags = f"--config my.yml --steps 1 --base-width 8 --parametrization {parametrization}"
        out = f"o{len(params)}"
        assert train(capsys, flags, out)[0] == 0
        return weights(out)

    apart, same = first_step("{lr: 0.02, adam_lr: 0.001}"), first_step("{lr: 0.02}")
    hidden, bias = "layers.0.mlp.dense_4h_to_h.weight", "layers.0.mlp.dense_4h_to_h.bias"
    assert torch.equal(apart[hidden], same[hidden])
    moved = [run[bias].abs().max().item() for run in (apart, same)]
    assert moved == pytest.approx([0.001, 0.02], rel=1e-2)
