import json
import os
import shutil
from dataclasses import asdict
from itertools import count

import pandas as pd
import pytest
from torch import nn

import mupkit
from mupkit import MupkitError, Report
from mupkit.check.thresholds import THRESHOLDS
from tests.cli.helpers import contents
from tests.helpers import ROOT, check_plain_in_full
from zoo import cases
from zoo.models import MLP, Dials
from zoo.plain import labelled, mlp

DATA = labelled(32, 12)


def test_report_round_trips_and_keeps_names_as_text(tmp_path):
    def build(width):
        model = nn.Sequential()
        for name, layer in zip(
            ["=cmd", "$\\a$", "007", "NA", "'q", "b\rc", "d\ne"], mlp(width), strict=True
        ):
            model.add_module(name, layer)
        return model

    report = check_plain_in_full(build, widths=[32, 64], data=DATA)
    report.save(tmp_path)
    assert ",'=cmd," in (tmp_path / "coords.csv").read_text()
    loaded = Report.load(tmp_path)
    assert (loaded.findings, loaded.shares) == (report.findings, report.shares)
    pd.testing.assert_frame_equal(loaded.frame, report.frame)
    stored = json.loads((tmp_path / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(stored | {"version": 4}))
    with pytest.raises(MupkitError, match="newer"):
        Report.load(tmp_path)


def test_report_keeps_its_evidence_thresholds_and_version(tmp_path):
    report = cases.check(MLP, Dials(one_matrix_rate=0, scheduler=cases.warm_up), seeds=1)
    report.save(tmp_path)
    loaded = Report.load(tmp_path)
    assert loaded.evidence == report.evidence
    probe, last = (loaded.evidence.tensors[f"{name}.weight"] for name in ("probe", "last"))
    exponents = [fit.exponent for fit in (probe.init, probe.lr, last.multiplier["last"])]
    assert exponents == pytest.approx([-0.5, 0, -1], abs=0.03)
    lrs = {
        step: by_group[probe.groups[256]]
        for step, by_group in loaded.evidence.schedule[256].items()
    }
    assert lrs == pytest.approx({step: 2e-3 * min(1, step / 2000) for step in lrs})
    assert (loaded.thresholds, loaded.mupkit_version) == (asdict(THRESHOLDS), mupkit.__version__)


def test_damaged_report_names_the_place(tmp_path):
    Report([]).save(tmp_path)
    stored = json.loads((tmp_path / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(stored | {"findings": [{"cause": "init"}]}))
    with pytest.raises(MupkitError, match=r"damaged at findings\.0\.modules"):
        Report.load(tmp_path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    check_plain_in_full(mlp, widths=[32, 64], data=DATA, seeds=1, steps=2).save(folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path, dirs_exist_ok=True)


def test_cut_table_fails_its_checksum_and_a_resaved_one_does_not(saved):
    frame, text = Report.load(saved).frame, (saved / "coords.csv").read_text()
    (saved / "coords.csv").write_text(text, "utf-8-sig", newline="\r\n")
    pd.testing.assert_frame_equal(Report.load(saved).frame, frame)
    (saved / "coord_check.png").write_bytes(bytes(99))
    with pytest.warns(mupkit.MupkitWarning, match="coord_check.png"):
        Report.load(saved)
    lines = text.splitlines(keepends=True)
    (saved / "coords.csv").write_text("".join(lines[: len(lines) // 2]))
    with pytest.raises(MupkitError, match=r"checksum.*coords\.csv"):
        Report.load(saved)


def test_report_replaces_an_earlier_report_and_nothing_else(saved):
    Report([]).save(saved)
    assert sorted(contents(saved)) == ["coord_check.html", "coords.csv", "report.json"]
    for name in ("coord_check.png", "coords.csv", "report.json"):
        (saved / name).write_text("mine")
        with pytest.raises(MupkitError, match=name):
            Report([]).save(saved)
        assert (saved / name).read_text() == "mine"


def test_page_is_on_record_and_its_loss_or_change_stops_no_load(saved):
    page, findings = saved / "coord_check.html", Report.load(saved).findings
    assert findings[0].mend in page.read_text()
    page.write_text("mine")
    with pytest.warns(mupkit.MupkitWarning, match="coord_check.html was edited"):
        assert Report.load(saved).findings == findings
    before = contents(saved)
    with pytest.raises(MupkitError, match=r"coord_check\.html was edited"):
        Report([]).save(saved)
    assert contents(saved) == before
    page.unlink()
    Report.load(saved).save(saved)
    assert page.exists()


def test_folder_from_before_the_page_is_saved_over_unless_it_has_another_page(tmp_path):
    shutil.copytree(ROOT / "tests/release/572a90d/report", tmp_path, dirs_exist_ok=True)
    page = tmp_path / "coord_check.html"
    page.write_text("mine")
    report = Report.load(tmp_path)
    with pytest.raises(MupkitError, match=r"no record of writing its coord_check\.html"):
        report.save(tmp_path)
    page.unlink()
    report.save(tmp_path)
    assert "<title>Coordinate check of GPT-NeoX: pass</title>" in page.read_text()


@pytest.mark.parametrize("renames", range(3))
def test_save_goes_through_wherever_the_one_before_was_killed(renames, tmp_path):
    Report([], notes=["first"]).save(tmp_path)
    if not (child := os.fork()):

        def replace(draft, path, rename=os.replace, calls=count()):  # noqa: B008
            if next(calls) == renames:
                os._exit(9)
            rename(draft, path)

        os.replace = replace
        try:
            Report([], notes=["second"]).save(tmp_path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    Report([], notes=["third"]).save(tmp_path)
    assert Report.load(tmp_path).notes == ["third"]
    assert sorted(contents(tmp_path)) == ["coord_check.html", "coords.csv", "report.json"]
