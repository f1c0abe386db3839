"""The real launchers and trainers, against the same batches in one plain process."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

import mupkit
from mupkit.check.record_files import load_records
from tests.check.script import ranks, trainers
from tests.check.watch.helpers import judge_folder
from tests.cli.helpers import run
from tests.engines.launch import ENVIRONMENT, free_port, launch, launcher_command
from tests.helpers import ROOT, causes

pytestmark = pytest.mark.slow


def alone(folder, case):
    for width in ranks.WIDTHS:
        with mupkit.observe(folder, width=width):
            trainers.plain(trainers.build(case, width))
    return judge_folder(folder)


def exponents(report):
    fits = report.evidence.tensors.items()
    return {
        (name, kind): getattr(tensor, kind).exponent
        for name, tensor in fits
        for kind in ("init", "lr", "share")
        if name.endswith("weight")
    }


def test_sharded_loops_give_one_process_verdict_and_are_guarded(tmp_path):
    status, output = launch("deepspeed", ranks.__file__, tmp_path)
    assert status == 0, output[-4000:]
    for case, found in zip(ranks.CASES, [[], ["learning-rate"]], strict=True):
        reference = alone(tmp_path / "alone" / case, case)
        for sharding in ranks.SHARDINGS:
            report = judge_folder(tmp_path / sharding / case)
            assert (causes(report), report.doubts) == (found, []), (sharding, report)
            tolerance = 0.05 if "bf16" in sharding else 0.005
            assert exponents(report) == pytest.approx(exponents(reference), abs=tolerance), sharding
            assert report.evidence.tensors["first.weight"].multiplier.keys() == (
                reference.evidence.tensors["first.weight"].multiplier.keys()
            )
    (flat,) = load_records(tmp_path / "flat")
    names = dict(trainers.build("tied", 64).named_parameters())
    assert flat.rates == dict.fromkeys(names, trainers.FLAT_LR)
    weights = [name for name in names if name.endswith("weight")]
    rates = {name: flat.updates[name].lr for name in weights}
    assert rates == pytest.approx(dict.fromkeys(weights, trainers.FLAT_LR), rel=0.05)
    for rank in range(2):
        results = json.loads((tmp_path / f"guard{rank}.json").read_text())
        assert (results["planned"], results["under a flat schedule"]) == ([None] * 3, None)
        for fault in ("flattened", "rebuilt"):
            assert re.match(r"The step of .*attn\.c_attn\.weight", results[fault])


@pytest.fixture
def launch_environment(monkeypatch):
    for key, value in ENVIRONMENT.items():
        monkeypatch.setenv(key, value)


def command_for(launcher):
    if launcher == "accelerate":
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
        return [sys.executable, "-m", "accelerate.commands.launch", "--cpu", *address]
    return launcher_command(launcher) if launcher else [sys.executable]


@pytest.mark.parametrize(
    ("launcher", "framework"),
    [
        ("deepspeed", "zero3"),
        ("torchrun", "accelerate"),
        ("accelerate", "trainer"),
        ("", "lightning"),
    ],
)
def test_command_is_checked_through(launcher, framework, here, capsys, launch_environment):
    command = [*command_for(launcher), trainers.__file__, framework, "one matrix left out"]
    flags = ["--widths", *ranks.WIDTHS, "--seeds", 1, "--out", "out"]
    status, out, error = run(capsys, "check", *flags, "--", *command, "{width}")
    assert status == 1, out + error
    report = mupkit.Report.load("out")
    assert [(f.cause, f.modules) for f in report.findings] == [("learning-rate", ("probe",))]
    assert ("2 ranks" in report.settings["engine"]) == (launcher in ("deepspeed", "torchrun"))
    assert ("The schedule was audited" in out) == (framework in ("trainer", "lightning"))
    assert list(here.glob("checkpoints/*")) == []
    if framework != "trainer":  # which shuffles
        reference = exponents(alone(here / "alone", "one matrix left out"))
        assert exponents(report) == pytest.approx(reference, abs=0.005 if launcher else 0.3)


def test_schedule_is_followed_on_two_ranks_under_zero(here, capsys, launch_environment):
    command = [*command_for("deepspeed"), trainers.__file__, "zero2", "tied", "{width}"]
    flags = ["--widths", *ranks.WIDTHS, "--seeds", 1, "--schedule-steps", 6]
    status, out, error = run(capsys, "check", *flags, "--", *command)
    assert status == 0, out + error
    assert "The schedule was audited over 5 steps." in out
    assert "Not seen" not in out


def check_megatron(capsys, monkeypatch, ranks, *flags):
    """`make test-all` installs Megatron Core."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / ".venv/megatron"))
    script = Path(__file__).with_name("megatron_gpt.py")
    command = [*command_for("torchrun" if ranks > 1 else ""), script, "--width={width}", *flags]
    return run(capsys, "check", "--widths", 64, 256, "--out", "out", "--", *command)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ["--microbatches=2"]),
        (2, ["--distributed-optimizer"]),
        (2, ["--tensor-parallel=2"]),
    ],
)
def test_megatron_core_gets_the_right_verdicts(
    ranks, flags, here, capsys, monkeypatch, launch_environment
):
    status, out, error = check_megatron(capsys, monkeypatch, ranks, "--dtype=bf16", "--mup", *flags)
    assert status == 0, out + error
    not_examined = " ".join(mupkit.Report.load("out").notes)
    assert ("ranks other than the first" in not_examined) == ("--tensor-parallel=2" in flags)
    for record in load_records("out/records"):
        # Every tensor's update was read from its float32 master, or from the shards of that.
        assert record.rates.keys() == record.updates.keys() == record.structure.tensors.keys()
        assert {u.precision for u in record.updates.values()} == {torch.finfo(torch.float32).eps}
        lrs = {name: u.lr for name, u in record.updates.items() if name.endswith("weight")}
        assert lrs == pytest.approx({name: record.rates[name] for name in lrs}, rel=0.02)
    assert check_megatron(capsys, monkeypatch, ranks, "--dtype=bf16", *flags)[0] == 1
    found = ["multiplier", "init", "attention-scale", "learning-rate"]
    assert causes(mupkit.Report.load("out")) == found


def test_pipeline_of_two_stages_is_refused(here, capsys, monkeypatch, launch_environment):
    flags = "--pipeline-parallel=2", "--microbatches=2"
    status, _, error = check_megatron(capsys, monkeypatch, 2, *flags)
    assert (status, "Check with one stage" in error) == (2, True), error
