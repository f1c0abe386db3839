import json
import subprocess
import sys
from pathlib import Path

import pytest

import mupkit
from mupkit.proxy.sweep_files import read_tuned
from tests.cli.helpers import run
from tests.helpers import ROOT
from tests.tuning.command.helpers import (
    GRID,
    METRIC,
    SECRET,
    TRAINER,
    WORDS,
    calls,
    files_with,
    line,
    sweep,
    table,
)

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize(("drift", "verdict"), [(0, "transfers"), (-0.5, "drifts")])
def test_sweep_ends_with_the_verdict_that_fit_finds_in_its_table(drift, verdict, capsys):
    status, said = sweep(capsys, words=f"{WORDS} drift={drift}")
    assert (status, said.splitlines()[-1].split()[:2]) == (0, ["Verdict:", verdict]), said
    assert (len(calls()), "10/10" in said, "s left" in said) == (10, True, True)
    assert all(call["empty"] for call in calls())
    assert len({call["out"] for call in calls()}) == 10
    assert read_tuned(Path("o")).settings["lr"] == pytest.approx(0.004, rel=0.02)
    fitted = run(capsys, "fit", "o/trials.csv", "--sizes", "width", "--settings", "lr")[1]
    assert said.splitlines()[-1] in fitted
    first = table().iloc[0]
    assert Path(f"o/runs/{first['trial']}-1/checkpoint").read_text() == "64 0.001"


def test_loss_from_a_file_is_that_from_the_output(capsys):
    assert sweep(capsys)[0] == 0
    printed = table()["loss"]
    Path("o").rename("printed")
    assert sweep(capsys, f"{GRID} --metric-file {{out}}/metrics.json --metric eval.loss")[0] == 0
    assert [*table()["loss"]] == pytest.approx([*printed], abs=1e-6)


def test_command_need_not_be_python_and_the_sweep_imports_no_torch():
    script = "BEGIN { print 2 + 8 / {width} + log({lr} / 0.004) ^ 2 / 15 }"
    words = ["sweep", *GRID.split(), "--metric", "(.+)", "--", "awk", script]
    code = f"from mupkit.cli.main import main, sys; main({words}); print('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], env={"PYTHONPATH": ROOT, "PATH": "/usr/bin:/bin"},
        capture_output=True, text=True, check=True,
    )  # fmt: skip
    *_, verdict, has_torch = done.stdout.splitlines()
    assert (verdict.split()[1], has_torch) == ("transfers", "False")


def test_values_reach_the_command_as_they_were_typed(capsys):
    texts = ["$(touch pwned)", "a b; c", "it's", "=1+1", "{width}", "007", "x,y"]
    values = ",".join(text.replace(",", "\\,") for text in texts)
    words = line("--widths 64 --set lr=4e-3,2^-7", f"{WORDS} tag={{tag}} floor={{lr/10}}")
    assert run(capsys, words[0], "--set", f"tag={values}", *words[1:])[0] == 0
    assert {call["tag"] for call in calls()} == {*texts}
    rates = {(call["lr"], call["floor"]) for call in calls()}
    assert rates == {("4e-3", "0.0004"), ("0.0078125", "0.00078125")}
    assert (Path("pwned").exists(), "'=1+1" in {*table()["tag"]}) == (False, True)


def test_template_is_filled_for_each_trial_and_its_copies_go(capsys):
    Path("run.json").write_text(f'{{"width": {{width}}, "lr": {{lr}}, "key": "{SECRET}"}}')
    status, said = sweep(capsys, f"{GRID} --template run.json", "config=run.json")
    assert (status, len({call["name"] for call in calls()})) == (0, 10), said
    assert (calls()[0]["key"], files_with(SECRET)) == (SECRET, [])
    assert "'width': " in next(Path("o/logs").iterdir()).read_text()


def test_secrets_that_the_script_prints_reach_no_file_and_no_terminal(capsys):
    Path("plan.json").write_text(json.dumps({"64 0.001": ["crash"] * 3}))
    words = f"{WORDS} token={SECRET} db=s3://me:p4ss!w0rd@host/x pw=a$b%c^d&e"
    said = sweep(capsys, words=words)[1] + sweep(capsys, f"{GRID} --dry-run", words)[1]
    assert len(table("failures")) == 1
    for secret in (SECRET, "p4ss!w0rd", "a$b%c^d&e"):
        assert (secret in said, files_with(secret)) == (False, [])
    assert {log.stat().st_mode & 0o077 for log in Path("o/logs").iterdir()} == {0}


def test_dry_run_prints_the_trials_and_does_nothing(capsys):
    status, said = sweep(capsys, f"{GRID} --dry-run")
    assert (status, said.count("trainer.py"), "width=256 lr=0.016" in said) == (0, 10, True)
    said = sweep(capsys, "--widths 64 256 --set lr=2^-12..2^-4 --dry-run")[1]
    assert (said.count("trainer.py"), "up to 15 more" in said) == (3, True)
    assert [*Path().iterdir()] == []


def test_range_takes_few_trials(capsys):
    status, said = sweep(capsys, "--widths 64 256 1024 --set lr=2^-12..2^-4", f"{WORDS} drift=-1")
    assert (status, "Verdict: drifts" in said, len(calls()) <= 27 / 2 + 1) == (0, True, True)
    assert table()["lr"].min() < 2**-12


def test_search_and_later_stages_are_those_of_a_function(capsys):
    def train(width, lr, gain, seed, steps, report):
        words = [
            f"{k}={v}" for k, v in {"width": width, "lr": lr, "gain": gain, "seed": seed}.items()
        ]
        done = subprocess.run([*TRAINER, *words], capture_output=True, text=True, check=True)
        losses = [float(text.split()[4].rstrip(",")) for text in done.stdout.splitlines()[1:]]
        for step, loss in enumerate(losses, 1):
            report(step, loss)
        return loss

    flags = "--widths 64 256 --set lr=0.001,0.004,0.016 gain=0.01..100 --start gain=1 --search 12"
    flags += " --confirm 1 --steps 10 --vary-steps 20"
    status, said = sweep(capsys, flags, f"{WORDS} gain={{gain}} seed={{seed}} steps={{steps}}")
    assert status == 0, said
    assert {call["steps"] for call in calls()} == {"10", "20"}
    with pytest.warns(mupkit.MupkitWarning):
        expected = mupkit.sweep(
            train, [64, 256], {"lr": [0.001, 0.004, 0.016]}, ranges={"gain": (0.01, 100)},
            start={"gain": 1}, search=12, confirm=1, steps=10, vary_steps=[20],
        ).frame  # fmt: skip
    assert {*table()["stage"]} == {"grid", "search", "confirm", "vary"}
    assert table()["pruned"].any()
    for column in ("width", "lr", "gain", "seed", "steps", "loss", "pruned"):
        assert [*table()[column]] == pytest.approx([*expected[column]])


def test_trials_are_kept_only_on_resume_and_only_for_the_same_command(capsys):
    assert sweep(capsys, words=f"{WORDS} data=a")[0] == 0
    for flags, words, message in [
        (GRID, "data=a", "Give --resume"),
        (f"{GRID} --resume", "data=b", "the command or a template has changed"),
        (f"{GRID} --resume --metric 'loss (.)'", "data=a", "metric was"),
    ]:
        status, said = sweep(capsys, flags, f"{WORDS} {words}")
        assert (status, message in said) == (2, True), said
    assert sweep(capsys, f"{GRID},0.032 --resume", f"{WORDS} data=a")[0] == 0
    assert (len(calls()), len(table())) == (12, 12)


@pytest.mark.parametrize(
    ("flags", "words", "message"),
    [
        ("--widths 64", WORDS, "Say what to tune"),
        ("--set lr=1", WORDS, "Give --widths"),
        (f"{GRID} wd=0,1", WORDS, "no {wd}"),
        (GRID, "lr={lr}", "no {width}"),
        (f"{GRID} --seeds 2", WORDS, "no {seed}"),
        (f"{GRID} --search 2", WORDS, "--confirm 0"),
        (GRID, f"{WORDS} n={{steps}}", "give --steps"),
        (GRID, f"{WORDS} n={{depth}}", "give --depths"),
        (f"{GRID} lr=1", WORDS, "lr twice"),
        (f"{GRID},1e-3", WORDS, "one number twice"),
        (f"{GRID},", WORDS, "empty value"),
        (f"{GRID},fast", WORDS, "lr takes positive numbers"),
        (f"{GRID} out=1,2", WORDS, "cannot be a setting's name"),
        (f"{GRID} tag=1,x", f"{WORDS} a={{tag*2}}", "tag is not a number"),
        (f"{GRID} 'tag=a b,c'", f"{WORDS} sh -c 'echo {{tag}}'", "would read a value of tag"),
        ("--widths 64 --set lr=1..0.1", WORDS, "from low to high"),
        ("--widths 64 128 --set lr=0.1..1 --budget 5", WORDS, "too small"),
        (f"{GRID} --budget 50", WORDS, "budget is for a range"),
        (f"{GRID} --metric loss", WORDS, "needs one group"),
        (f"{GRID} --metric '('", WORDS, "no regular expression"),
        (f"{GRID} --metric-file ../m.json", WORDS, "must lie in {out}"),
        (f"{GRID} --metric-file m.json", "width={width} lr={lr}", "read from {out}"),
        (f"{GRID} --fix nowhere", WORDS, "has no mup_setup.py"),
        (f"{GRID} --lrs 0.1", WORDS, "--lrs has no effect"),
        (f"{GRID} --slurm output=x", WORDS, "cannot take output"),
        (f"{GRID} --slurm 'comment=a\nb'", WORDS, "sbatch's options"),
    ],
)
def test_bad_input_is_named_before_anything_runs(flags, words, message, capsys):
    status, said = sweep(capsys, flags, words)
    assert (status, message in said, [*Path().iterdir()]) == (2, True, []), said


def test_flags_of_a_command_need_one(capsys):
    status, _, errors = run(capsys, "sweep", *GRID.split())
    assert (status, "--set is for a training command" in errors) == (2, True)
    words = line(f"{GRID} {METRIC}")
    status, _, errors = run(capsys, *words[: words.index("--") + 1], f"KEY={SECRET}", "{width}{lr}")
    assert (status, "begin with `env KEY=" in errors, SECRET in errors) == (2, True, False)


@pytest.mark.slow
def test_launchers_side_by_side_do_not_meet(capsys):
    Path("ranks.py").write_text(
        "import os, sys, time, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "assert os.environ['MASTER_PORT'] == sys.argv[2]\n"
        "open(f'at-{sys.argv[1]}', 'w').close()\n"
        "while not (os.path.exists('at-0.1') and os.path.exists('at-0.2')): time.sleep(0.1)\n"
        "print('loss', sys.argv[1])\n"
    )
    flags = "--widths 64 --set lr=0.1,0.2 --jobs 2 --retries 0 --timeout 120 --out o --metric"
    launch = sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "ranks.py"
    status, *said = run(
        capsys, "sweep", *flags.split(), "loss (.+)", "--", *launch, "{lr}", "{port}"
    )
    assert (status, [*table()["loss"]]) == (0, [0.1, 0.2]), said
