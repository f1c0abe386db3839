import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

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
