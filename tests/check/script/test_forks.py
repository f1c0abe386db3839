"""A run that is forked from one Python behaves as a new process would."""

import json
import sys
import tarfile
from pathlib import Path

import psutil
import pytest

from mupkit.check.record_files import load_records
from mupkit.check.script.forks import may_fork
from tests.check.script.test_check import check, write

# Each run appends what it finds, before and after it imports torch.
FACTS = """
import json, random, tempfile
facts = dict(
    argv=sys.argv, orig_argv=sys.orig_argv[1:], path=sys.path, name=__name__, file=__file__,
    early="torch" in sys.modules,
    variables=sorted(set(os.environ) - {"PWD", "_", "SHLVL", "OLDPWD"}),
    optimize=sys.flags.optimize, descriptors=sorted(os.listdir("/proc/self/fd")),
)
{change}
import numpy, torch.nn.functional
facts |= dict(threads=torch.get_num_threads(), dtype=str(torch.get_default_dtype()))
facts |= dict(mark=hasattr(torch, "mark"), own=hasattr(sys.modules.get("tarfile"), "mark"))
torch.mark = True
own = dict(parent=os.getppid(), draws=[random.random(), numpy.random.rand()])
print(json.dumps([facts, own]), file=open("facts", "a"), flush=True)
"""


def runs(capsys, command):
    Path("facts").unlink(missing_ok=True)
    status, out, error = check(capsys, command)
    assert status == 0, out + error
    facts, own = zip(*map(json.loads, Path("facts").read_text().splitlines()), strict=True)
    return facts, own, load_records("out/records")


def in_a_shell(command):
    return ["sh", "-c", 'exec "$@"', "sh", *command]


@pytest.mark.parametrize(
    "words",
    [["train.py"], pytest.param(["-O", "-X", "utf8", "-m", "train"], marks=pytest.mark.slow)],
)
def test_forked_runs_are_as_new_processes(words, here, capsys):
    write(before=FACTS.replace("{change}", ""))
    command = ["env", "A=1", sys.executable, *words, "{width}", "a b"]
    facts, own, records = runs(capsys, command)
    new_facts, new_own, new_records = runs(capsys, in_a_shell(command))
    assert (facts, records) == (new_facts, new_records)
    (server,), (parent,) = ({run["parent"] for run in each} for each in (own, new_own))
    assert (server != parent, psutil.pid_exists(server)) == (True, False)
    assert len({draw for run in own for draw in run["draws"]}) == 4


@pytest.mark.parametrize(
    ("change", "key", "value"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '2'", "threads", 2),
        pytest.param("sys.path.insert(0, 'src')", "own", True, marks=pytest.mark.slow),
        ("sys.path.insert(0, 'src'); from tarfile import mark", "own", True),
    ],
)
def test_script_that_changes_what_the_import_reads_gets_new_processes(
    change, key, value, here, capsys
):
    Path("src").mkdir()
    Path("src/tarfile.py").write_text(Path(tarfile.__file__).read_text() + "\nmark = True\n")
    facts, _, _ = runs(capsys, write(before=FACTS.replace("{change}", change)))
    assert [run[key] for run in facts] == [value, value]


def test_python_that_has_opened_a_device_is_not_forked(here, capsys, monkeypatch):
    Path("site").mkdir()
    driver = "import os; os.open('/dev/zero', os.O_RDONLY); raise ImportError"
    Path("site/opt_einsum.py").write_text(driver)  # torch imports it, if it can
    monkeypatch.setenv("PYTHONPATH", "site")
    _, own, _ = runs(capsys, write(before=FACTS.replace("{change}", "")))
    assert {run["parent"] for run in own} == {psutil.Process().pid}


def test_trainer_that_a_forked_launcher_hides_from_the_watcher_is_stopped(here, capsys):
    write(after="time.sleep(1)")
    launcher = "import subprocess, sys; subprocess.run([sys.executable, '-E', *sys.argv[1:]])"
    status, _, error = check(capsys, [sys.executable, "-c", launcher, "train.py", "{width}"])
    assert (status, Path("checkpoint.pt").exists()) == (2, False)
    assert "without -I, -E" in error


@pytest.mark.parametrize(
    ("command", "forks"),
    [
        ("python3.10 -u train.py -I", True),
        ("env A=1 /opt/bin/python -m train", True),
        ("python -uI train.py", False),
        ("env PYTHONPATH=src python train.py", False),
        ("env -i python train.py", False),
        ("sh run.sh python", False),
        ("env", False),
    ],
)
def test_only_python_itself_is_forked(command, forks):
    assert may_fork(command.split()) == forks
