import os
import time
from pathlib import Path

import pytest

from mupkit import MupkitError
from mupkit.check.records import RunRecord, Structure, Watched
from mupkit.check.script.process import Outcome
from mupkit.check.script.protocol import Request
from mupkit.check.script.store import Store

COMMAND = ["sh", "run.sh", "--config=tiny.yml", "shell.log"]
REQUEST = Request(
    width=32, depth=None, seed=0, steps=4, shift_seeds=False, audit=True, lr_boosts=(), parent=1
)
RECORD = RunRecord(
    width=32,
    structure=Structure(tensors={}, attention={}, matmuls={}, branches={}),
    groups={},
    watched=Watched(setup="", lr_boosts=(8.0, 4.0)),
)
FILES = ["run.sh", "tiny.yml", "model.py", "log.txt", "shell.log"]


@pytest.fixture
def folder(here):
    for name in FILES:
        Path(name).write_text("before")
    opened = f"r{here}/__pycache__/model.cpython-311.pyc\0r{here}/log.txt\0w{here}/log.txt\0"
    started = time.time_ns() + 10**9
    os.utime("shell.log", ns=(started, started + 10**9))
    Store(here / "records").add(COMMAND, REQUEST, Outcome(RECORD, opened.encode(), "", started))
    return here / "records"


@pytest.mark.parametrize("name", FILES)
def test_record_goes_stale_with_its_inputs_and_not_with_its_outputs(name, folder):
    Path(name).write_text("edited since")
    assert Store(folder).find(COMMAND, REQUEST) == (RECORD if "log" in name else None)


@pytest.mark.parametrize(
    ("change", "reused"),
    [({"lr_boosts": (8.0, 4.0)}, True), ({"lr_boosts": (2.0,)}, False), ({"steps": 5}, False)],
)
def test_record_is_reused_only_for_the_same_request(change, reused, folder):
    assert (Store(folder).find(COMMAND, REQUEST.model_copy(update=change)) is not None) == reused
    assert Store(folder).find([*COMMAND, "--more"], REQUEST) is None


def test_record_that_someone_else_wrote_is_not_replaced(folder):
    RECORD.save(folder / "width-32-seed-1.json")
    with pytest.raises(MupkitError, match="not from this command"):
        Store(folder).find(COMMAND, REQUEST.model_copy(update={"seed": 1}))
