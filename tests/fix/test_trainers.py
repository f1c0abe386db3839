"""Real trainers and launchers, unedited."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mupkit
from tests.check.script.test_frameworks import launch_environment  # noqa: F401
from tests.cli.helpers import run
from tests.engines.launch import launcher_command
from tests.fix import trainers
from tests.fix.helpers import fixed, under
from tests.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("launch_environment")]
WIDTH = 136  # whose shards are uneven


def logits_in_one_process():
    model = trainers.decoder.build(WIDTH, trainers.SETUP)
    trainers.adamw(model)
    models = {"start": model, "fp32": trainers.plain(WIDTH), "bf16": trainers.in_bf16(WIDTH)}
    models["zero0-bf16"] = trainers.in_bf16(WIDTH, starts_idle=True)
    return {name: trainers.logits(model) for name, model in models.items()}


def test_every_sharding_trains_as_one_process_does(here):
    folder = fixed(trainers.SETUP)
    command = [*launcher_command("torchrun"), trainers.__file__, "shardings", WIDTH, here]
    words = map(str, [sys.executable, folder / "mup_setup.py", "--", *command])
    result = subprocess.run([*words], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-5000:]
    wanted = under(folder, logits_in_one_process)

    def miss(name, logits):
        end = wanted.get(name, wanted["bf16" if "bf16" in name else "fp32"])
        return float((logits - end).norm() / (end - wanted["start"]).norm())

    assert miss("fp32", logits_in_one_process()["fp32"]) > 1
    for rank in range(2):
        for name, logits in torch.load(here / f"rank{rank}.pt").items():
            assert miss(name, logits) < (0.02 if "bf16" in name else 1e-5), name


def assert_fixed(capsys, *command):
    flags = ["--widths", 64, 256, "--out", "out", "--target-width", 4096]
    status, out, error = run(capsys, "fix", *flags, "--", *command)
    assert status == 0, out + error
    report = mupkit.Report.load("out")
    assert (report.control.verdict, report.verdict) == ("fail", "pass")
    return report


def test_a_llama_under_the_stock_trainer(here, capsys):
    assert_fixed(capsys, sys.executable, trainers.__file__, "llama_script", "{width}", "{out}")


def test_a_deepspeed_script_on_two_ranks(here, capsys):
    script = [trainers.__file__, "deepspeed_script", "{width}", "{out}"]
    report = assert_fixed(capsys, *launcher_command("deepspeed"), *script)
    assert "ZeRO 2, 2 ranks" in report.settings["engine"]


def test_deepspeeds_own_clipping_under_sgd_is_named(here, capsys):
    script = [trainers.__file__, "clipped_sgd_script", "{width}", "{out}"]
    command = [*launcher_command("deepspeed"), *script]
    status, out, _ = run(capsys, "fix", "--widths", 32, 128, "--out", "out", "--", *command)
    assert (status, "Set its gradient_clipping to 0" in out) == (1, True), out
    assert not (here / "out/mup_setup.py").exists()


@pytest.mark.parametrize("flag", ["--distributed-optimizer", "--tensor-parallel=2"])
def test_megatron_core(flag, here, capsys, monkeypatch):
    """`make test-all` installs it."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / ".venv/megatron"))
    script = Path(ROOT, "tests/check/script/megatron_gpt.py")
    command = [*launcher_command("torchrun"), script, "--width={width}", "--dtype=bf16", flag]
    assert_fixed(capsys, *command)
