import re

from tests.cli.helpers import run


def test_doctor_saves_a_page_and_prints_its_path(tmp_path, capsys):
    status, out, _ = run(
        capsys, "doctor", "--width", 16, "--lr", 1e-9, "--steps", 4, "--out", tmp_path
    )
    page = tmp_path / "coord_check.html"
    assert (status, out.splitlines()[-1]) == (1, f"Open in a browser: {page}")
    assert re.search("<title>Doctor&#39;s check of .+: fail</title>", page.read_text())
