import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from mupkit import MupkitError, MupkitWarning
from mupkit.util import files


def test_writers_of_one_file_do_not_collide(tmp_path, monkeypatch):
    versions, all_drafted = [bytes([n]) * 1000 for n in range(4)], Barrier(4)

    def replace(draft, path, rename=os.replace):
        all_drafted.wait(60)
        rename(draft, path)

    monkeypatch.setattr(os, "replace", replace)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: files.write_files(tmp_path, {"plan.json": text}), versions))
    assert os.listdir(tmp_path) == ["plan.json"]
    assert (tmp_path / "plan.json").read_bytes() in versions


def test_failed_write_keeps_the_earlier_files_and_leaves_no_draft(tmp_path):
    files.write_files(tmp_path, {"a": b"first", "old": b"first"})
    with pytest.raises(MupkitError, match=r"Cannot write to .*absent"):
        files.write_files(tmp_path, {"a": b"second", "absent/b": b"second"}, stale=["old"])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "a": "first",
        "old": "first",
    }


@pytest.mark.parametrize("text", ["# ✓\nseed: 1\n", "# °✓\nseed: 1\n", "]o$t/_"])
def test_utf8_that_looks_like_another_encoding_stays_utf8(tmp_path, text):
    (tmp_path / "a").write_text(text, "utf-8")
    assert files.read_text(tmp_path / "a") == text


def test_stray_bytes_that_outnumber_the_accents_are_an_error(tmp_path):
    (tmp_path / "a").write_bytes("data_path: données\n".encode() + b"# the \x93big\x94 corpus\n")
    with pytest.raises(MupkitError, match=r"stray byte.*--encoding"):
        files.read_text(tmp_path / "a")


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "Windows-1252"), ("utf-16-le", "UTF-16LE")]
)
def test_guess_is_announced(tmp_path, encoding, name):
    (tmp_path / "a").write_text(text := "data_path: données/été.txt\n", encoding)
    with pytest.warns(MupkitWarning, match=name):
        assert files.read_text(tmp_path / "a") == text


def test_zero_byte_in_utf8_is_an_error_and_no_guess(tmp_path):
    for text in ("é: 1\n", "seed: 12 # ✓\n", "data_path: données\n"):
        for at in range(len(text) + 1):
            (tmp_path / "a").write_text(f"{text[:at]}\0{text[at:]}", "utf-8")
            with pytest.raises(MupkitError, match="zero bytes"):
                files.read_text(tmp_path / "a")
