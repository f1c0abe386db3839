import json
import os
from itertools import count
from pathlib import Path

import pytest

from mupkit import MupkitError
from mupkit.util.folders import OutputFolder
from tests.cli.helpers import contents


def export(folder, text):
    output = OutputFolder(folder)
    with output.drafting() as draft:
        for name in ("a", "b"):
            (draft / name).write_bytes(text)
        output.publish()


def test_failed_draft_keeps_the_earlier_files(tmp_path):
    export(tmp_path, b"first")
    before = contents(tmp_path)
    with pytest.raises(MupkitError, match="No space left"), OutputFolder(tmp_path).drafting():
        Path("/dev/full").write_bytes(b"second")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("renames", range(4))
def test_files_stay_ours_wherever_a_publish_is_cut_short(tmp_path, monkeypatch, renames):
    def replace(source, target, rename=os.replace, calls=count()):  # noqa: B008
        if next(calls) == renames:
            raise KeyboardInterrupt
        rename(source, target)

    export(tmp_path, b"first")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path, b"second")
    export(tmp_path, b"third")
    (tmp_path / "b").write_bytes(b"edited")
    with pytest.raises(MupkitError, match="b was edited"):
        export(tmp_path, b"fourth")
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [b"third", b"edited"]


def test_record_cannot_name_a_file_outside_its_folder(tmp_path):
    record = {"format": "mupkit-files", "version": 1, "checksums": {"step-1/../../other": []}}
    (tmp_path / "mupkit_files.json").write_text(json.dumps(record))
    with pytest.raises(MupkitError, match="out of the folder"):
        OutputFolder(tmp_path)
