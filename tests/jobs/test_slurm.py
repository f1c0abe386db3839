"""Sweeps, checks and fixes on a real Slurm."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import submitit

import mupkit
from tests.cli.helpers import run
from tests.helpers import ROOT
from tests.jobs import one_node
from tests.jobs.helpers import assert_end
from tests.jobs.one_node import until
from tests.proxy.helpers import sweep as sweep_model
from tests.tuning.command.helpers import (
    SECRET,
    WORDS,
    calls,
    files_with,
    line,
    plan,
    process_of,
    started,
    sweep,
    table,
)  # fmt: skip
from tests.tuning.command.test_under_fix import SCRIPT

pytestmark = pytest.mark.slow

GRID = "--widths 64 256 --set lr=0.002,0.004,0.008 --slurm partition=main timeout_min=5"


@pytest.fixture(scope="module")
def cluster():
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    with one_node.running() as variables:
        yield variables


@pytest.fixture(autouse=True)
def _on_cluster(cluster, here, monkeypatch):
    for name, value in (cluster | {"PYTHONPATH": str(ROOT)}).items():
        monkeypatch.setenv(name, value)


def queue(*flags):
    command = ["squeue", "--array", "--noheader", "--format=%i", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_trials_are_one_array_and_a_crash_is_tried_again(capsys):
    plan({"64 0.002": ["crash"], "256 0.008": ["nan"]})
    status, said = sweep(capsys, GRID)
    assert status == 0, said
    assert (len(calls()), [*table()["diverged"]]) == (7, [False] * 5 + [True])
    first, retry = (
        path.read_text()
        for path in sorted(Path("o/mupkit-jobs").glob("[0-9]*.sh"), key=os.path.getmtime)
    )
    assert ("--array=0-5" in first, "--time=5" in first, "--array" in retry) == (True, True, False)


@pytest.mark.parametrize("how", ["cancelled", "pre-empted"])
def test_job_that_slurm_stops_is_tried_again_though_its_script_ends_politely(how):
    plan({"64 0.004": ["hang"]})
    with started(line(GRID)) as process:
        trial = until(lambda: process_of("64 0.004"))
        until(lambda: len(calls()) == 6 and len(queue()) == 1)
        if how == "cancelled":
            subprocess.run(["scancel", *queue()], check=True)
        else:
            urgent = "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true"
            subprocess.run(["sbatch", *urgent], check=True)
        said = process.communicate(timeout=120)[0]
    assert (process.returncode, "Trying again" in said) == (0, True), said
    assert (len(calls()), len(table()), table()["loss"].max() < 3) == (7, 6, True)
    assert_end([trial])


def test_killed_sweep_picks_up_its_jobs_and_only_their_owner_sees_the_command(capsys):
    plan({"64 0.004": ["hang"], "256 0.008": ["hang"]})
    words = f"{WORDS} token={SECRET}"
    with started(line(GRID, words)) as process:
        until(lambda: process_of("64 0.004") and process_of("256 0.008"))
        until(lambda: [*Path("o/trials").glob("*.json")])
        process.kill()
    assert (len(queue("--states=RUNNING")), len(queue("--states=PENDING")) > 0) == (2, True)
    assert [path.stat().st_mode & 0o077 for path in files_with(SECRET)] == [0]
    assert "Give --resume" in sweep(capsys, GRID, words)[1]
    assert (
        "lists jobs on Slurm" in sweep(capsys, f"{GRID.partition('--slurm')[0]} --resume", words)[1]
    )

    before = queue("--states=all")
    with started(line(f"{GRID} --resume", words)) as process:
        assert any("Trials go to" in text for text in process.stdout)
        Path("go").touch()
        assert process.wait(timeout=120) == 0
    assert (len(calls()), len(table()), files_with(SECRET)) == (6, 6, [])
    assert {*queue("--states=all")} <= {*before}


def test_ctrl_c_cancels_the_jobs():
    plan({"all": ["hang"]})
    with started(line(GRID)) as process:
        trial = until(lambda: process_of("64 0.002"))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(timeout=60) == 130
    until(lambda: not queue())
    assert_end([trial])
    assert (len(calls()) <= 2, Path("o/trials").exists()) == (True, False)


def test_refused_submission_and_failing_first_trials_say_why(capsys):
    status, said = sweep(capsys, GRID.replace("main", "absent"))
    assert (status, "invalid partition" in said) == (2, True), said
    plan({"all": ["crash"] * 100})
    status, said = sweep(capsys, f"{GRID} --seeds 20", f"{WORDS} seed={{seed}}")
    assert (status, "the disk is on fire" in said, len(calls()) < 30) == (2, True, True), said
    until(lambda: not queue())


def test_function_runs_on_submitits_own_executor():
    def train(width, lr):
        assert os.environ["SLURM_JOB_ID"]
        return 1 / width + math.log2(lr / 0.003) ** 2

    executor = submitit.AutoExecutor("jobs", cluster="slurm")
    result = mupkit.sweep(train, [64, 256], {"lr": [0.002, 0.004, 0.008]}, executor=executor)
    assert result.best["lr"] == pytest.approx(0.003, rel=0.01)


def test_built_in_model_has_the_losses_that_it_has_here(capsys):
    for out, flags in (("here", "--jobs 1"), ("there", "--slurm")):
        status, said = sweep_model(capsys, f"--widths 16 32 --layers 1 {flags}", out)
        assert status == 0, said
    losses = (pd.read_csv(f"{out}/trials.csv")["loss"] for out in ("here", "there"))
    pd.testing.assert_series_equal(*losses)


def test_check_fix_and_sweep_of_one_script(capsys):
    Path("train.py").write_text(SCRIPT)
    command = "--", sys.executable, "train.py", "{width}"
    flags = "--widths", 32, 64, 128, "--slurm", "partition=main"
    status, printed, _ = run(capsys, "check", *flags, "--out", "o", *command, 0.01, SECRET)
    assert (status, "Verdict: fail" in printed, files_with(SECRET)) == (1, True, [])
    assert run(capsys, "fix", *flags, "--out", "mup", *command, 0.01)[0] == 0
    tune = "--set", "lr=0.01", "--metric", "loss (.+)", "--fix", "mup", "--out", "tuned"
    assert run(capsys, "sweep", *flags, *tune, *command, "{lr}")[0] == 0
    assert len(pd.read_csv("tuned/trials.csv")) == 3
