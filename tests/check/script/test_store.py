import json
from dataclasses import replace

import pytest

from mupkit import MupkitError
from mupkit.check.record_writer import save_record
from mupkit.check.records import RunRecord, Structure, Watched
from mupkit.check.script.protocol import WatchRequest
from mupkit.check.script.store import Store

COMMAND = ["sh", "run.sh", "--config=tiny.yml"]
REQUEST = WatchRequest(
    width=32, depth=None, seed=0, steps=4, shift_seeds=False, audit=True, lr_boosts=(), parent=1
)
RECORD = RunRecord(
    width=32,
    structure=Structure(tensors={}, attention={}, matmuls={}, branches={}),
    groups={},
    watched=Watched(setup="", lr_boosts=(8.0, 4.0)),
)


@pytest.fixture
def folder(here):
    Store(here / "records", resume=False).add(COMMAND, REQUEST, RECORD)
    return here / "records"


def test_check_that_does_not_resume_reuses_nothing_and_leaves_no_older_record(folder):
    store = Store(folder, resume=False)
    assert store.find(COMMAND, REQUEST) is None
    store.add(COMMAND, replace(REQUEST, width=64), RECORD)
    assert [path.name for path in folder.glob("width-*")] == ["width-64-seed-0.json"]
    assert Store(folder, resume=True).find(COMMAND, REQUEST) is None


@pytest.mark.parametrize(
    ("change", "reused"),
    [({"lr_boosts": (8.0, 4.0)}, True), ({"lr_boosts": (2.0,)}, False), ({"steps": 5}, False)],
)
def test_record_is_reused_only_for_the_same_request(change, reused, folder):
    store = Store(folder, resume=True)
    assert (store.find(COMMAND, replace(REQUEST, **change)) is not None) == reused
    assert store.find([*COMMAND, "--more"], REQUEST) is None


def test_record_that_someone_else_wrote_is_not_replaced(folder):
    save_record(replace(RECORD, seed=1), folder)
    with pytest.raises(MupkitError, match="not from this command"):
        Store(folder, resume=False).find(COMMAND, replace(REQUEST, seed=1))


def test_index_of_version_1_is_resumed(folder):
    index = json.loads((folder / "runs.json").read_text())
    runs = {name: run | {"environment": "9f2c"} for name, run in index["runs"].items()}
    released = {"version": 1, "runs": runs, "inputs": {"run.sh": [12, 34]}, "finished": True}
    (folder / "runs.json").write_text(json.dumps(index | released))
    assert Store(folder, resume=True).find(COMMAND, REQUEST) == RECORD
