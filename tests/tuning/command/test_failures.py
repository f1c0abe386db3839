import math
import os
import re
import signal
from pathlib import Path

import pytest

from tests.cli.helpers import run
from tests.jobs.helpers import assert_end
from tests.jobs.one_node import until
from tests.tuning.command.helpers import (
    GRID,
    WORDS,
    calls,
    line,
    plan,
    process_of,
    started,
    sweep,
    table,
)

pytestmark = pytest.mark.usefixtures("here")


def test_divergence_is_a_result_and_a_failure_is_retried_and_then_listed(capsys):
    plan(
        {
            "64 0.016": ["nan"],
            "256 0.016": ["nan and crash"],
            "64 0.004": ["crash", "killed"],
            "256 0.001": ["crash"] * 3,
            "64 0.001": ["silent"],
        }
    )
    status, said = sweep(capsys)
    assert status == 0, said
    attempts = [len(calls(name)) for name in ("64 0.016", "256 0.016", "64 0.004", "256 0.001")]
    assert (attempts, len(calls("64 0.001"))) == ([1, 1, 3, 3], 1)
    assert all(call["empty"] for call in calls())
    losses = table().set_index(["width", "lr"])["loss"]
    assert (losses[64, 0.016], losses[256, 0.016]) == (math.inf, math.inf)
    assert losses[64, 0.004] == pytest.approx(2.125, abs=1e-3)
    assert 0.001 not in {*table()["lr"]}
    failed = table("failures").set_index("width")
    assert "exit status 1" in failed["problem"][256]
    assert "printed no line" in failed["problem"][64]
    assert Path(failed["log"][256]).read_text().count("the disk is on fire") == 3
    assert failed["log"][256] in said
    assert failed["log"][256] in Path("o/sweep.html").read_text()

    plan({})
    before = len(calls())
    assert sweep(capsys, f"{GRID} --resume")[0] == 0
    assert (len(calls()) - before, len(table()), Path("o/failures.csv").exists()) == (2, 10, False)


def test_trial_that_times_out_is_killed_and_its_early_loss_does_not_count(capsys):
    plan({"64 0.004": ["hang"]})
    assert sweep(capsys, f"{GRID} --timeout 2 --retries 0")[0] == 0
    assert ("did not finish in 2 s" in table("failures")["problem"][0], len(table())) == (True, 9)
    assert not Path(f"/proc/{calls('64 0.004')[0]['pid']}").exists()


def test_sweep_stops_if_its_first_trials_all_fail_and_the_folder_takes_the_mended_one(capsys):
    plan({"all": ["crash"] * 3})
    status, said = sweep(capsys, f"{GRID} --jobs 1")
    assert (status, "first 3 trials all failed" in said, "disk is on fire" in said) == (
        2,
        True,
        True,
    )
    assert len(calls()) == 9
    plan({})
    assert sweep(capsys, words=f"{WORDS} mended=1")[0] == 0


@pytest.mark.parametrize("failing", [["64"], ["1024"], ["64 0.001", "256 0.001", "1024 0.001"]])
@pytest.mark.parametrize("rates", ["0.001,0.002,0.004,0.008", "0.00025..0.064"])
def test_size_or_value_that_always_fails_stops_nothing(failing, rates, capsys):
    plan({name: ["crash"] * 9 for name in failing})
    flags = f"--widths 64 256 1024 --set lr={rates} --retries 0 --jobs 1 --confirm 1"
    status, said = sweep(capsys, flags, f"{WORDS} seed={{seed}}")
    if failing == ["64"] and ".." in rates:  # a range starts at the narrowest width alone
        assert (status, "first 3 trials all failed" in said) == (2, True)
        return
    assert (status, "some trials failed" in said, table()["loss"].max() < 3) == (0, True, True), (
        said
    )
    assert (f"says nothing of width {failing[0]}" in said) == (len(failing) == 1)


def test_program_that_one_trial_cannot_start_is_a_failure_of_that_trial(capsys):
    flags = "--widths", 64, "--set", "program=echo,absent-program", "--metric", "(.+)", "--out", "o"
    assert run(capsys, "sweep", *flags, "--", "{program}", 2.5)[0] == 0
    assert ([*table()["loss"]], "Cannot run" in table("failures")["problem"][0]) == ([2.5], True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_stopped_sweep_leaves_no_process_and_resumes_without_a_repeat(number, capsys):
    plan({"64 0.004": ["hang"]})
    with started(line(f"{GRID} --jobs 2")) as process:
        trial = until(lambda: process_of("64 0.004"))
        until(lambda: len([*Path("o/trials").glob("*.json")]) == 9)
        os.killpg(process.pid, number)
        said = process.communicate(timeout=60)[0]
    assert_end([trial])
    if number == signal.SIGINT:
        assert (process.returncode, "Traceback" in said) == (130, False)
    assert sweep(capsys, f"{GRID} --resume")[0] == 0
    assert (len(calls()), table()["loss"].max() < 3) == (11, True)
    assert not Path("o/mupkit-jobs").exists()


def test_trial_that_ends_early_with_status_0_is_named_and_can_be_run_again(capsys):
    plan({"64 0.004": ["early"]})
    said = " ".join(sweep(capsys)[1].split())
    assert "1 of 10 trials gave fewer losses" in said and "lr 0.004, seed 0 gave 1 of 9" in said
    Path("o", re.findall(r"trials/\w+\.json", said)[0]).unlink()
    assert "fewer losses" not in " ".join(sweep(capsys, f"{GRID} --resume")[1].split())
    assert (len(calls()), table()["loss"].max() < 3) == (11, True)
