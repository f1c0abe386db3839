"""The watcher in environments that lack mupkit: a bare one, an old one, and a container's."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mupkit
from tests.check.script import zoo_records
from tests.check.watch.helpers import judge_folder
from tests.cli.helpers import run
from tests.helpers import ROOT, causes
from zoo import cases

OLD_PYTHON = ROOT / ".venv/old/bin/python"
EXAMPLE = ROOT / "examples/train.py"
# Python then finds torch, what torch cannot do without, and its own library.
ONLY_TORCH = """
import sys

ALLOWED = {"torch", "torchgen", "functorch", "typing_extensions", "sympy", "mpmath", "networkx"}
ALLOWED |= {"mupkit", "_mupkit_overlay", *sys.stdlib_module_names}


class OnlyTorch:
    def __init__(self, finder):
        self.finder = finder

    def find_spec(self, name, *args):
        if name.partition(".")[0] in ALLOWED or name.startswith("_sysconfigdata"):
            return self.finder.find_spec(name, *args)


sys.meta_path[:] = map(OnlyTorch, sys.meta_path)
"""


@pytest.fixture
def only_torch(here, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(ONLY_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(here / "site"))
    assert subprocess.run([sys.executable, "-c", "import numpy"], capture_output=True).returncode


def check_example(capsys, python):
    flags = "--widths", 64, 256, "--out", "out"
    status, out, error = run(capsys, "check", *flags, "--", python, EXAMPLE, "--width={width}")
    assert status == 1, out + error
    return mupkit.Report.load("out")


def test_script_is_checked_where_only_torch_is_installed(only_torch, capsys):
    assert causes(check_example(capsys, sys.executable)) == ["scheduler"]


def test_nothing_but_the_startup_file_is_added_to_the_import_path(here, capsys):
    Path("train.py").write_text(
        "import sys, torch; print(*sys.path, sep='\\n', file=open('path', 'a'))"
    )
    subprocess.run([sys.executable, "train.py"], check=True)
    plain = set(Path("path").read_text().splitlines())
    run(capsys, "check", "--widths", 32, 64, "--", sys.executable, "train.py", "{width}")
    (added,) = set(Path("path").read_text().splitlines()) - plain
    assert {path.stem for path in Path(added).glob("*.py")} == {"__init__", "sitecustomize"}


def record_in_copy(python, *words):
    """Run `mupkit.record` from a copy of the package's folder."""
    shutil.copytree(ROOT / "mupkit", "container/mupkit", dirs_exist_ok=True)
    command = [python, "-m", "mupkit.record", "--out", "../records", *map(str, words)]
    return subprocess.run(command, cwd="container", capture_output=True, text=True, timeout=300)


def judge_copy(python):
    Path("train.py").write_text(EXAMPLE.read_text().replace("4e-3, 50, 500", "4e-3, 1, 9"))
    for width in (64, 256):
        done = record_in_copy(
            python, "--width", width, "--", python, "../train.py", f"--width={width}"
        )
        assert (done.returncode, "step 0: loss" in done.stdout) == (0, True), done.stderr
    return judge_folder(Path("records"))


def test_copy_of_the_package_records_a_command_with_only_torch(only_torch):
    assert causes(judge_copy(sys.executable)) == ["scheduler"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--width", 8, "--", "true"], 2, "left no record"),
        (["--width", 8, "--", "sh", "-c", "exit 7"], 7, ""),
        (["--width", 8, "--", "no-such-program"], 2, "Cannot use no-such-program"),
        (["--width", 0, "--", "true"], 2, "not a positive integer"),
    ],
)
def test_command_that_leaves_no_record_is_an_error(words, status, message, here):
    done = record_in_copy(sys.executable, *words)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def old_python():
    """`make test-all` installs it."""
    code = "import importlib.util as u, sys, torch\n"
    code += "print(sys.version, torch.__version__, u.find_spec('pydantic'))"
    facts = subprocess.run([OLD_PYTHON, "-c", code], capture_output=True, text=True).stdout.split()
    assert (facts[0][:4], facts[-2][:3], facts[-1]) == ("3.10", "2.3", "None")
    return OLD_PYTHON


@pytest.mark.slow
def test_script_is_checked_and_recorded_in_an_old_environment(old_python, here, capsys):
    old, new = (check_example(capsys, python) for python in (old_python, sys.executable))
    assert (causes(old), old.findings[0].tensors) == (["scheduler"], new.findings[0].tensors)
    assert causes(judge_copy(old_python)) == ["scheduler"]


def is_portable(dials):
    """Whether it needs nothing that the old environment lacks."""
    if dials.scheduler or dials.optimizer == "muon":
        return False
    return b"zoo.cases" not in pickle.dumps(dials)


@pytest.mark.slow
def test_zoo_gets_the_same_findings_in_an_old_environment(old_python, here):
    table = cases.FAULTS | cases.CORRECT
    pairs = [(name, kind) for name, kind in cases.pairs(table) if is_portable(table[name].dials)]
    work = [
        (kind, table[name].dials, [(x.tolist(), y.tolist()) for x, y in cases.batches(kind)])
        for name, kind in pairs
    ]
    Path("cases.pickle").write_bytes(pickle.dumps(work))
    found = {}
    for folder, python in (("old", old_python), ("new", sys.executable)):
        command = [python, zoo_records.__file__, "cases.pickle", folder]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
        reports = (judge_folder(here / folder / str(index)) for index in range(len(pairs)))
        found[folder] = {
            (name, kind.__name__): (r.verdict, [(f.cause, f.modules) for f in r.findings])
            for (name, kind), r in zip(pairs, reports, strict=True)
        }
    assert found["old"] == found["new"]
    assert len(pairs) > 80
    assert {"pass", "fail"} <= {verdict for verdict, _ in found["old"].values()}
