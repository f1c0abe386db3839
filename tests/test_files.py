from pathlib import Path

import pytest

from mupkit import MupkitError, files


def test_failed_export_keeps_the_earlier_one(tmp_path):
    def export(text, fails=False):
        with files.replacing_folder(tmp_path / "model") as draft:
            files.write_files(draft, {"weights": text})
            if fails:
                Path("/dev/full").write_bytes(text)

    export(b"first")
    export(b"second")
    with pytest.raises(MupkitError, match="No space left"):
        export(b"third", fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert (tmp_path / "model/weights").read_bytes() == b"second"
