"""`mupkit check --records`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import mupkit
from tests.cli.helpers import run
from tests.helpers import causes, python
from zoo import cases, script
from zoo.models import MLP, Dials, optimizer_for


def record(folder, name, width, **options):
    torch.manual_seed(0)
    with mupkit.observe(folder, width=width, **options):
        script.train(*script.set_up(name, "MLP", width))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    for width in (32, 256):
        record(folder / str(width), "one matrix left out", width)
    return folder


@pytest.fixture
def jobs(recorded, here):
    return shutil.copytree(recorded, Path("jobs"))


def test_records_of_separate_jobs_are_judged_without_torch(jobs):
    (jobs / "config.json").write_text('{"lr": 1}')
    (jobs / "log.json").write_text('{"step": 1}\n{"step": 2}\n')
    (jobs / "empty.json").touch()
    (jobs / "binary.json").write_bytes(bytes(range(256)))
    (jobs / "._width-32-seed-0.json").write_bytes(b"\0\5\26\7")
    path = jobs / "32/width-32-seed-0.json"
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-16")
    code = "import sys; sys.modules['torch'] = None; import mupkit.__main__"
    result = python("-c", code, "check", "--records", "jobs", "--out", "out", cwd=".")
    assert result.returncode == 1, result.stderr
    assert causes(mupkit.Report.load("out")) == ["learning-rate"]
    assert Path("out/coord_check.png").exists()


def test_copy_of_a_record_is_no_second_seed(jobs, capsys):
    shutil.copytree(jobs / "32", jobs / "backup")
    assert "count once" in run(capsys, "check", "--records", jobs)[1]


def test_one_size_is_inconclusive(jobs, capsys):
    assert run(capsys, "check", "--records", jobs / "32")[0] == 3


def newer(text):
    return json.dumps(json.loads(text) | {"version": 99})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "cut off"),
        (lambda text: text.replace('"structure"', '"other"'), "damaged at structure"),
        (lambda text: text.replace('"adam"', '"eve"'), "damaged at behaviours"),
        (newer, "Upgrade mupkit"),
    ],
)
def test_damaged_record_is_named(damage, message, jobs, capsys):
    path = jobs / "32/width-32-seed-0.json"
    path.write_text(damage(path.read_text()))
    status, _, error = run(capsys, "check", "--records", jobs)
    assert (status, str(path) in error, message in error) == (2, True, True), error


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("table 8", {"seed": 1}, "out of date"),
        ("one matrix left out", {"depth": 2}, "a depth each, or none"),
    ],
)
def test_records_that_do_not_belong_together_are_refused(name, options, message, jobs, capsys):
    record(jobs, name, 256, **options)
    status, _, error = run(capsys, "check", "--records", jobs)
    assert (status, message in error) == (2, True), error


@pytest.mark.parametrize(
    ("dials", "subject"),
    [
        (Dials(mult={"readout": -0.5}), "the multiplier of last.weight"),
        pytest.param(Dials(std={"hidden": 0}), "the init of", marks=pytest.mark.slow),
        pytest.param(Dials(scheduler=cases.warm_up), "the schedule of", marks=pytest.mark.slow),
    ],
)
def test_records_from_before_and_after_an_edit_are_refused_by_name(dials, subject, here, capsys):
    for seed, (folder, setup) in enumerate([("old", Dials()), ("old", Dials()), ("new", dials)]):
        torch.manual_seed(seed)
        with mupkit.observe(f"jobs/{folder}", width=256):
            model = MLP(256, setup)
            script.train(model, optimizer_for(model), setup.scheduler, cases.batches(MLP))
    assert run(capsys, "check", "--records", "jobs/old")[0] == 3
    status, _, error = run(capsys, "check", "--records", "jobs")
    assert (status, subject in error) == (2, True), error
    assert "jobs/new/width-256-seed-2.json and jobs/old/width-256-seed-0.json" in error
