"""The page of the example script's check."""

import re
import shlex
import sys

import pandas as pd
import pytest

from mupkit import Report
from mupkit.check.render.heading import heading_of, repeat_command
from mupkit.check.render.page import as_page
from mupkit.cli.main import main
from tests.helpers import ROOT
from tests.view import pages, reports

SCRIPT = str(ROOT / "examples/train.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    flags = ["--widths", "64", "256", "--seeds", "1", "--out", str(folder)]
    assert main(["check", *flags, "--", sys.executable, SCRIPT, "--width={width}"]) == 1
    return folder


def test_the_mlp_of_a_block_that_also_attends_is_not_attention(folder):
    kinds = pd.read_csv(folder / "coords.csv").set_index("module")["kind"].to_dict()
    layers = "qkv", "out", "mlp.1", "mlp.3"
    assert [kinds[f"blocks.1.{name}"] for name in layers] == ["attention"] * 2 + ["hidden"] * 2


def test_finding_says_how_far_off_and_names_only_the_wrong_tensors(folder):
    (finding,) = Report.load(folder).findings
    assert "up to 4 times too large at width 256, relative to width 64" in finding.symptom
    assert re.findall(r"blocks\.\*\.(\S+)\.weight", finding.symptom) == [
        *("qkv", "out", "mlp.1", "mlp.3")
    ]


def test_schedule_has_the_scripts_own_rates_and_shows_the_fault(folder, open_page):
    own = [4e-3 * step / 50 for step in range(4)]
    for by_step in Report.load(folder).evidence.schedule.values():
        assert [rates[0] for rates in by_step.values()] == pytest.approx(own)
    page = open_page(folder / "coord_check.html")
    narrow, wide = pages.panels(page, "#schedule")
    assert pages.has_red(wide)
    assert pages.marks(wide, "MultiLine") == pages.marks(narrow, "MultiLine") + 1
    rows = page.locator("#schedule tbody tr").all_inner_texts()
    assert [row.split("\t")[1:4:2] for row in rows] == [
        ["64", "0.00024"],
        ["256", "0.00024, should be 6e-05"],
        ["64", "0.00024"],
        ["256", "0.00024"],
    ]


def test_head_names_the_script_and_its_command_runs_when_pasted(folder, open_page, here):
    page = open_page(folder / "coord_check.html")
    assert page.title() == f"Coordinate check of {SCRIPT}: fail"
    assert page.locator("mark").count() == 0
    program, *words = shlex.split(page.locator("header pre").inner_text())
    assert (program, main(words)) == ("mupkit", 1)
    assert Report.load("plots/runs/check").findings == Report.load(folder).findings


def test_withheld_values_are_marked_and_a_fix_is_repeated_as_one(open_page, tmp_path):
    report = reports.growing_report()
    report.settings |= {
        "command": [
            "torchrun",
            "--standalone",
            "pretrain.py",
            "***",
            "--key=hunter",
            "-w",
            "{width}",
        ],
        "templates": 1,
        "widths": [32, 256],
        "depths": None,
        "seeds": [0],
        "fixed": True,
        "base_width": 32,
    }
    assert str(heading_of(report)) == "Fix of pretrain.py: fail"
    (tmp_path / "page.html").write_bytes(as_page(report))
    page = open_page(tmp_path / "page.html")
    assert " ".join(shlex.split(page.locator("header pre").inner_text())) == (
        "mupkit fix --widths 32 256 --base-width 32 --seeds 1 --steps 2 --template WITHHELD "
        "-- torchrun --standalone pretrain.py WITHHELD --key=WITHHELD -w {width}"
    )
    assert page.locator("header pre mark").count() == 3 and "hunter" not in page.content()
    assert repeat_command(reports.growing_report()) is None
