"""Runs that a script's check refuses, with no process. `test_check.py` has them on real ones."""

import pytest

from mupkit import MupkitError
from mupkit.check.records import RunRecord, Structure, TensorReading, Watched
from mupkit.check.script import check
from mupkit.check.script.process import WatchedRun


class Accepted(Exception):
    """Every run was taken, and the records have reached the judge."""


def accept(*_):
    raise Accepted


@pytest.mark.parametrize(
    ("habit", "error", "message"),
    [
        ({"resumed": True}, MupkitError, "resumed a run: its optimizer"),
        ({"loads": "hidden"}, MupkitError, "resumed a run: hidden starts as it is in"),
        ({"width": 32}, MupkitError, "ignores {width}"),
        ({"loads": "table"}, Accepted, None),
        ({"loads": "hidden", "by chance": True}, Accepted, None),
    ],
)
def test_resumed_or_unsized_run_is_refused(habit, error, message, here, monkeypatch):
    def run(runner, command, request):
        shapes = {"table": (64, 8), "hidden": (habit.get("width", request.width), 8)}
        tensors = {name: TensorReading(shape=shape, rms=1.0) for name, shape in shapes.items()}
        record = RunRecord(
            width=request.width,
            structure=Structure(tensors=tensors, attention={}, matmuls={}, branches={}),
            groups={},
            watched=Watched(setup="", resumed=habit.get("resumed", False)),
        )
        sources = dict.fromkeys(shapes)
        # A file that only came from the same seed matches no other.
        if "loads" in habit and not (habit.get("by chance") and request.seed):
            sources[habit["loads"]] = "/saved.pt"
        return WatchedRun(record, sources, "")

    monkeypatch.setattr(check.Runner, "run", run)
    monkeypatch.setattr(check, "judge_watched", accept)
    script = check.ScriptCheck(["train", "{width}"], [32, 64], [], seeds=1, steps=4, timeout=1)
    with pytest.raises(error, match=message):
        script.run(here / "records", progress=lambda _: None)
