import json
import resource
import signal
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pandas as pd
import pytest
import torch

import mupkit
from mupkit.cli.arguments import build_parser
from mupkit.cli.options import run_config
from tests.cli.helpers import BIG, contents, run
from tests.helpers import ROOT, every, hf, python
from zoo import cases
from zoo.models import Dials, Transformer

QUICK = ["--widths", "64,128", "256", "--seeds", "1"]
PASSING = [
    ["--model", ROOT / "zoo/plain.py:mlp"],
    *(["--config", path] for path in sorted((ROOT / "configs").glob("tiny-*.yml"))),
    ["--optimizer", "sgd", "--seeds", "3"],
    ["--optimizer", "adam"],
    ["--optimizer", "muon"],
    ["--model", "hf:bert"],
    ["--model", "zoo.plain:NanoGPT"],
    ["--widths", "32", "--depths", "2", "4", "8"],
]
warm_up = cases.warm_up


def right(width):
    return Transformer(width, Dials())


def wrong(width):
    return Transformer(width, Dials(one_matrix_rate=0))


def interrupted(width):
    if width == 256 and not torch.empty(0).is_meta:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        signal.raise_signal(signal.SIGINT)
    return right(width)


@contextmanager
def small_disk():
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, hard))
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # it would be cut off
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_main_job(tmp_path):
    result = python(ROOT / "scripts/coord_check.py", "--widths", 64, 128, 256, 512, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    out = tmp_path / "plots/runs/check"
    report = json.loads((out / "report.json").read_text())
    assert (report["verdict"], report["control"]["verdict"]) == ("pass", "fail")
    assert report["version"] == 3
    last = pd.read_csv(out / "coords.csv").query("t == 4 and module == 'layers.1'")
    assert last["l1"].notna().all()  # the mean would pass over NaN
    l1 = last.groupby(["parametrization", "width"])["l1"].mean()
    assert l1["mup", 512] / l1["mup", 64] == pytest.approx(1, abs=0.25)
    assert l1["sp", 512] / l1["sp", 64] > 10
    assert (out / "coord_check.png").read_bytes().startswith(b"\x89PNG")
    assert "NeoX-style model: pass</title>" in (out / "coord_check.html").read_text()
    report = mupkit.Report.load(out)
    assert report.control.verdict == "fail" and "none of your code" in " ".join(report.notes)


@pytest.mark.parametrize(
    "flags",
    every(len(PASSING), PASSING),
    ids=lambda flags: str(flags[1])[-20:],
)
def test_check_passes(flags, tmp_path, capsys):
    status, out, err = run(capsys, "check", *QUICK, *flags, "--out", tmp_path)
    assert status == 0, out + err
    assert "Control: fail" in out


@pytest.mark.slow
def test_widths_and_depths_pass_beside_a_control_that_fails_on_both(tmp_path, capsys):
    sizes = ["--widths", 32, 128, "--depths", 2, 8]
    status, out, err = run(capsys, "check", *QUICK, *sizes, "--out", tmp_path)
    assert status == 0, out + err
    symptoms = " ".join(f.symptom for f in mupkit.Report.load(tmp_path).control.findings)
    assert ("width^" in symptoms, "depth^" in symptoms) == (True, True)


@pytest.mark.slow
def test_hugging_face_config_file(tmp_path, capsys):
    hf("llama")(64).config.save_pretrained(tmp_path)
    assert (
        run(capsys, "check", *QUICK, "--model", f"hf:{tmp_path}/config.json", "--out", tmp_path)[0]
        == 0
    )


@pytest.mark.parametrize(("model", "expected"), [("right", 0), ("wrong", 1)])
def test_foreign_implementation_is_checked_as_it_stands(model, expected, tmp_path, capsys):
    own = ["--optimizer", "zoo.models:optimizer_for", "--scheduler", f"{__name__}:warm_up"]
    status, out, _ = run(
        capsys, "check", *QUICK, "--model", f"{__name__}:{model}", *own, "--out", tmp_path
    )
    assert (status, "probe.weight" in out) == (expected, bool(expected))


def test_inconclusive_exits_with_three(tmp_path, capsys):
    assert run(capsys, "check", "--widths", "64,80", "--seeds", 1, "--out", tmp_path)[0] == 3


def test_big_config_is_checked_through_a_proxy(tmp_path, capsys):
    (tmp_path / "big.yml").write_text(BIG)
    status, out, _ = run(
        capsys, "check", *QUICK, "--config", tmp_path / "big.yml", "--out", tmp_path
    )
    assert status == 0
    assert "layers 44 -> 2, heads 64 -> 4" in out
    assert "absent/pile is absent" in out


@pytest.mark.slow
def test_layers_that_were_asked_for_are_not_called_shrunk(tmp_path, capsys):
    run(capsys, "check", "--widths", "32,64", "--seeds", 1, "--layers", 5, "--out", tmp_path)
    report = mupkit.Report.load(tmp_path)
    assert "layers.4" in set(report.frame["module"])
    assert not any("layers 5 ->" in note for note in report.notes)


@pytest.mark.parametrize(
    ("section", "name", "decay"),
    [
        ({"type": "SGD", "params": {"momentum": 0.9, "lr": "auto"}}, "sgd", 0),
        ({"type": "Adam", "params": {"weight_decay": 0.2}}, "adam", 0.2),
        ({"type": "Adam", "params": {"adam_w_mode": False}}, "adam_l2", 0),
    ],
)
def test_optimizer_is_taken_from_deepspeeds_file(section, name, decay, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"optimizer": section}))
    args = build_parser().parse_args(["check", "--deepspeed-config", f"{tmp_path}/ds.json"])
    settings = run_config(args)
    assert settings.optimizer.type == name
    assert settings.optimizer_options["weight_decay"] == decay


def test_ctrl_c_saves_the_widths_that_finished(tmp_path, capsys):
    model = ["--model", f"{__name__}:interrupted", "--optimizer", "zoo.models:optimizer_for"]
    status, _, err = run(capsys, "check", *QUICK, *model, "--out", tmp_path)
    assert (status, "Traceback" in err) == (130, False)
    assert set(mupkit.Report.load(tmp_path).frame["width"]) == {64, 128}


def test_doctor(capsys):
    assert run(capsys, "doctor")[0] == 0
    assert run(capsys, "doctor", "--lr", "1e-9", "--steps", 8)[0] == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("check --widths -64 128", "not a positive integer"),
        ("check --widths 64", "two or more"),
        ("check --widths 50 100", "These do: 64, 128, 256, 512"),
        ("check --widths 64 1048576", "GiB"),
        ("check --config absent.yml", "Cannot read absent.yml"),
        ("check --data empty.txt", "empty"),
        ("check --data short.txt", "shorter than one batch"),
        ("check --model nowhere:build", "Cannot import"),
        ("check --out short.txt/results", "Cannot write"),
        ("train --data absent.txt", "Cannot read absent.txt"),
        ("train --data=", "an empty path"),
        ("train --encoding klingon", "not a text encoding"),
        ("check --seeds 1000000000", "over the limit of 1,000"),
        ("check --steps 1000000", "over the limit of 10,000"),
        ("train --steps 1000000000000", "over the limit of 100,000,000"),
        ("sweep --data absent --seeds 1000 --widths 1 2 3 4 5 6 7", "over the limit"),
        ("sweep --target-depth 5000", "--target-depth: 5000 is over the limit of 4,096"),
        ("check --depths 2 5000", "--depths: 5000 is over the limit of 4,096"),
        ("check --resume", "--resume is for a training command"),
        ("sweep --search 1000000", "over the limit of 10,000"),
        ("sweep --seeds 1000 --widths 16 32 64 128 256 512 1024", "112,000, over the limit"),
    ],
)
def test_bad_input_exits_with_two(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("too short")
    status, out, err = run(capsys, *args.split())
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_missing_extra_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    status, _, err = run(capsys, "sweep", "--search", 2)
    assert status == 2
    assert "pip install optuna" in err


def test_failed_write_spoils_no_earlier_result(tmp_path, capsys):
    mupkit.Report([], notes=["earlier"]).save(tmp_path)
    (tmp_path / "text").write_text("some words " * 99)
    before = contents(tmp_path)
    flags = ["--widths", "32,64", "--seeds", 1, "--out", tmp_path, "--data", tmp_path / "text"]
    with small_disk():
        status, _, err = run(capsys, "check", *flags)
    assert status == 2
    assert "File too large" in err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("args", [["--help"], ["check", "--widths", "x"]])
def test_help_and_argument_errors_do_not_import_torch(args):
    imported = python("-X", "importtime", "-m", "mupkit", *args).stderr
    assert "mupkit.cli.arguments" in imported
    assert " torch" not in imported
