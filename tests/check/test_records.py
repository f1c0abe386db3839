import json
import math
from dataclasses import FrozenInstanceError

import pytest

from mupkit import MupkitError
from mupkit.check.record_files import load_record, load_records
from mupkit.check.record_writer import record_json, save_record
from tests.check.diagnose.synthetic import record


def test_record_is_frozen_and_survives_json(tmp_path):
    original = record(64)
    save_record(original, tmp_path)
    assert load_records(tmp_path) == [original]
    with pytest.raises(FrozenInstanceError):
        original.width = 32


def test_overflow_is_still_one_after_json(tmp_path):
    save_record(record(64, output={"hidden": math.inf}), tmp_path)
    assert load_records(tmp_path)[0].first_non_finite == (1, "hidden")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "newer"),
        ({"format": "mupkit-plan"}, "not a mupkit record"),
        ({"groups": {"w": {"index": 0, "lr": 1, "odd": 1}}}, "damaged at groups.w.odd"),
        ({"losses": ["high"]}, "damaged at losses.0"),
        ({"schedule": {"lrs": [7]}}, "damaged at schedule.lrs.0"),
    ],
)
def test_foreign_or_damaged_record_is_refused(change, message, tmp_path):
    (tmp_path / "my.json").write_text(json.dumps(json.loads(record_json(record(32))) | change))
    with pytest.raises(MupkitError, match=message):
        load_record(tmp_path / "my.json")
