"""`mupkit fix`, and its file's command line, in real processes."""

import ast
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

import mupkit
from tests.cli.helpers import contents, run
from tests.fix import decoder
from tests.fix.decoder import Setup
from tests.fix.helpers import BASE, fixed, under
from tests.helpers import ROOT, python

SCRIPT = [sys.executable, decoder.__file__]
TIED = Setup(tied=True)


def fix(capsys, *words, out="out"):
    flags = ["--widths", BASE, 4 * BASE, "--seeds", 1, "--base-width", BASE, "--out", out]
    return run(capsys, "fix", *flags, "--", *words)


def test_a_script_is_fixed_and_its_changes_are_shown(here, capsys):
    status, out, error = fix(capsys, *SCRIPT, "{width}", "tied=True", out="{width} 'é")
    assert status == 0, out + error
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.strip()}
    assert rows["blocks.*.mlp.1.weight"] == ["m^-0.5", "m^-1", "m", "m^-1", "-"]
    assert rows["norm.weight"] == ["m^-1", "m^-1", "m", "-", "m^-1"]
    assert (rows["Before:"], rows["Verdict:"]) == (["fail"], ["pass"])
    assert "Created" not in out
    report = mupkit.Report.load("{width} 'é")
    assert (report.control.verdict, report.verdict) == ("fail", "pass")
    labels = [axes.get_title().partition(",")[0] for axes in report.plot().axes]
    assert {"before: fail", "after: pass"} <= set(labels)


@pytest.mark.slow
def test_what_needs_an_edit_gives_status_1(here, capsys):
    status, out, _ = fix(capsys, *SCRIPT, "{width}", "qk_norm='bare'")
    assert status == 1 and "Train at any width" not in out
    assert "Use 1/d" in out.partition("cannot be fixed from outside")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "Give the training command"), ([*SCRIPT, "64"], "has no {width}")],
)
def test_bad_input_writes_nothing(words, message, here, capsys):
    status, _, error = fix(capsys, *words)
    assert (status, message in error, contents(here)) == (2, True, {})


def test_a_file_of_the_users_own_is_not_replaced(here, capsys):
    (here / "out").mkdir()
    (here / "out/mup_setup.py").write_text("# mine")
    status, _, error = fix(capsys, *SCRIPT, "{width}")
    assert (status, "no record of writing its mup_setup.py" in error) == (2, True)
    assert contents(here / "out") == {"mup_setup.py": b"# mine"}


@pytest.fixture
def file(here):
    (here / "mup_setup.py").write_text((fixed(TIED) / "mup_setup.py").read_text())
    return here / "mup_setup.py"


def test_the_file_needs_only_torch_and_its_modules_share_no_name(file):
    tree = ast.parse(file.read_text(), feature_version=(3, 8))
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported |= {
        a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names
    }
    assert imported - sys.stdlib_module_names == {"torch"}
    names = Counter(node.name for node in tree.body if hasattr(node, "name"))
    for node in tree.body:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        names.update(target.id for target in targets if isinstance(target, ast.Name))
    assert [name for name, count in names.items() if count > 1] == []
    assert python("-m", "ruff", "check", "--isolated", "--select=F", file).returncode == 0


def final_loss(width):
    return f"loss {decoder.loss_on(decoder.run(width, TIED), decoder.batch(9)).item()!r}\n"


def test_flags_variables_and_two_lines_all_give_one_run(file, here, monkeypatch):
    wanted = under(fixed(TIED), final_loss, 128, output_mult=2, init_scale=0.5)
    assert wanted != under(fixed(TIED), final_loss, 128)
    two_lines = "import mup_setup\nmup_setup.install(output_mult=2)\n"
    run_decoder = f"import runpy\nrunpy.run_path({decoder.__file__!r}, run_name='__main__')\n"
    (here / "edited.py").write_text(two_lines + run_decoder)
    monkeypatch.setenv("MUP_INIT_SCALE", "0.5")
    for words in (
        [file, "--output-mult", 2, "--", "sh", "-c", '"$@"', "sh", *SCRIPT],
        ["edited.py"],
        [file, "--", sys.executable, "edited.py"],
    ):
        result = python(*words, 128, "tied=True", cwd=here)
        assert result.stdout == wanted, result.stderr
        assert result.stderr.count("mup_setup: width 128 from 32, ") == 1
    assert not list(here.glob(".mup_startup*"))


def test_the_commands_words_status_and_own_startup_are_kept(file, here, monkeypatch):
    (here / "sitecustomize.py").write_text("print('own')")
    code = "import sys; print(sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    command = [sys.executable, "-u", file, "--", sys.executable, "-c", code, "--", "$HOME", "a b"]
    result = subprocess.run(command, env={"PYTHONPATH": str(here)}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (7, "own\nown\n['--', '$HOME', 'a b'] False\n")


def test_a_signal_reaches_the_command(file):
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(); "
    command = [sys.executable, file, "--", sys.executable, "-uc", code + "time.sleep(60)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        assert job.wait(30) == 9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "env", "-i", "true"], "whatever trained has no muP"),
        (["--", "no-such-program"], "Cannot run no-such-program"),
        (["--output-mult", "nan", "--", "true"], "output_mult must be a number above zero"),
        (["--outptu-mult=2", "--", "true"], "unrecognized arguments"),
        (["python", "train.py"], "COMMAND"),
    ],
)
def test_a_run_without_mup_is_an_error(file, words, message):
    result = python(file, *words)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_file_runs_on_torch_2_3(file):
    """`make test-all` makes that environment."""
    old = ROOT / ".venv/old/bin/python"
    command = [old, file, "--", old, decoder.__file__, "128", "tied=True"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""}
    )
    losses = (
        float(text.split()[1]) for text in (under(fixed(TIED), final_loss, 128), result.stdout)
    )
    assert next(losses) == pytest.approx(next(losses), rel=1e-4), result.stderr
