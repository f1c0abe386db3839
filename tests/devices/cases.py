"""Tests on the second device. `test_second.py` runs them in a process of their own."""

import json
import sys
from functools import partial

import pandas as pd
import pytest
import torch
from torch import nn

import mupkit
from mupkit.cli.main import main
from mupkit.engines import Engine
from mupkit.trace.device import running_on
from tests.devices.second import DEVICE
from tests.helpers import TOKENS, causes, distance, every
from tests.kernels import UNSCALED, Decoder, check, sdpa

SMALL = ["--batch-size", "4", "--seq-length", "16"]


@pytest.fixture(autouse=True)
def _choose_freely(monkeypatch):
    monkeypatch.delenv("MUPKIT_DEVICE", raising=False)


def _attend(q, k, v):
    assert q.device == DEVICE, "a kernel for the device only"
    return sdpa(q, k, v)


device_only = partial(Decoder, attend=_attend)


def not_on_cpu(width):
    """Like `device_only`, but it lets the gradient test through, in float64."""
    return Decoder(width, lambda q, k, v: (sdpa if q.dtype == torch.float64 else _attend)(q, k, v))


class DeviceAdam(torch.optim.Adam):
    def step(self, closure=None):
        assert all(p.device == DEVICE for group in self.param_groups for p in group["params"])
        return super().step(closure)


def test_the_device_is_as_strict_as_a_real_one():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    with pytest.raises(TypeError, match="no float64"):
        torch.ones(2, device=DEVICE).double()


@pytest.mark.parametrize("fold", [False, True])
def test_patch_and_export(fold):
    expected = mupkit.plan_of(mupkit.parametrize(Decoder, 128, 32, fold=fold))
    model = mupkit.parametrize(lambda width: device_only(width).to(DEVICE), 128, 32, fold=fold)
    assert mupkit.plan_of(model).multipliers == expected.multipliers
    plain, tokens = Decoder(128), TOKENS.to(DEVICE)
    plain.load_state_dict(mupkit.export_state_dict(model))
    torch.testing.assert_close(plain(TOKENS), model(tokens).cpu())


@pytest.mark.parametrize("home", ["cpu", "meta"])
def test_model_is_planned_on_the_engines_device_and_stays_where_it_was_built(home):
    expected = mupkit.plan_of(mupkit.parametrize(Decoder, 128, 32))
    with Engine(device=DEVICE).planning(), torch.device(home):
        model = mupkit.parametrize(device_only, 128, 32)
    assert mupkit.plan_of(model) == expected
    assert {parameter.device.type for parameter in model.parameters()} == {home}


@pytest.mark.parametrize("sharded", [True, False])
def test_model_that_is_to_be_sharded_is_not_moved_whole_to_plan_it(sharded):
    ran = set()

    def build(width):
        model = device_only(width)
        model.register_forward_pre_hook(lambda *_: ran.add(width))
        return model

    expected = mupkit.plan_of(mupkit.parametrize(Decoder, 128, 32))
    with running_on(DEVICE, None, sharded=sharded):
        assert mupkit.plan_of(mupkit.parametrize(build, 128, 32)) == expected
    assert ran == ({32, 64} if sharded else {32, 64, 128})


def test_every_probe_runs_on_the_engines_device():
    def optimizer(model):
        return DeviceAdam(mupkit.param_groups(model, "adam", 2e-3))

    def run(**options):
        return mupkit.coord_check(
            lambda width: mupkit.parametrize(not_on_cpu, width, 32, **options),
            [32, 128],
            data=[(TOKENS, TOKENS.roll(1))] * 4,
            optimizer=optimizer,
            seeds=1,
            steps=2,
            engine=Engine(device=DEVICE),
        )

    report = run()
    assert report.verdict == "pass"
    for subject in ("the attention scale", "the backward pass", "the kind of optimizer"):
        assert subject in report.notes[-2].removeprefix("Examined")
    assert causes(run(**UNSCALED)) == ["attention-scale"]


@pytest.mark.slow
def test_the_devices_random_stream_is_seeded_and_put_back():
    def curves():
        def build(width):
            return nn.Sequential(nn.Embedding(256, width), nn.Dropout(), nn.Linear(width, 256))

        return (
            check(build, engine=Engine(device=DEVICE), widths=[32, 64], seeds=1, steps=2)
            .frame["l1"]
            .tolist()
        )

    first = curves()
    torch.manual_seed(1)
    state = torch.second.get_rng_state()
    assert curves() == first
    assert torch.equal(torch.second.get_rng_state(), state)


@pytest.mark.slow
def test_check_command(here):
    sizes = ["--widths", "32", "128", "--seeds", "1", "--steps", "2", "--layers", "1"]
    assert main(["check", *sizes, *SMALL, "--out", "out"]) == 0
    report = json.loads((here / "out" / "report.json").read_text())
    assert report["control"]["verdict"] == "fail"
    assert "second" in report["settings"]["engine"]


@pytest.mark.parametrize("command", every(2, ["plan", "doctor"]))
def test_plan_and_doctor_commands(command, capsys):
    model = ["--model", f"{__name__}:not_on_cpu", "--width", "128", "--base-width", "32"]
    assert main([command, *model]) == 0
    assert ("attention" if command == "plan" else "Verdict: pass") in capsys.readouterr().out


@pytest.mark.slow
def test_train_resumes_and_matches_the_cpu(here, monkeypatch, capsys):
    model = ["--model", "tests.kernels:Decoder", "--width", "64", "--base-width", "32"]
    command = ["train", *model, *SMALL, "--lr-decay-style", "constant"]
    for steps in ("2", "4"):
        assert main([*command, "--steps", steps, "--out", "device"]) == 0
    assert "one process, second" in capsys.readouterr().out
    monkeypatch.setenv("MUPKIT_DEVICE", "cpu")
    for steps in ("2", "4"):
        assert main([*command, "--steps", steps, "--out", "cpu"]) == 0
    assert "one process, cpu" in capsys.readouterr().out
    assert distance(*(torch.load(here / name / "model.pt") for name in ("device", "cpu"))) < 1e-4


@pytest.mark.slow
def test_sweep(here):
    grid = ["--widths", "32", "64", "--lrs", "2^-8", "2^-6", "--steps", "2", *SMALL]
    assert main(["sweep", "--model", f"{__name__}:device_only", *grid, "--out", "out"]) == 0
    trials = pd.read_csv(here / "out" / "trials.csv")
    assert (len(trials), trials["diverged"].any()) == (8, False)


@pytest.mark.slow
def test_script_check(here):
    script = [sys.executable, "-m", "tests.devices.script", "second", "unscaled", "{width}", "0"]
    assert main(["check", "--widths", "32", "128", "--seeds", "1", "--", *script]) == 1
    report = mupkit.Report.load(next(here.rglob("report.json")).parent)
    assert causes(report) == ["attention-scale"]
