"""A check's page, as a reader meets it."""

import math
from dataclasses import replace

import pandas as pd
import pytest
from playwright.sync_api import expect

from mupkit import Finding, Report
from mupkit.check.render.page import as_page
from tests.helpers import ROOT
from tests.view import pages, reports
from tests.view.pages import drawn, fits_window, middle_of, panels, readout, tooltip

PHONE = 390
ALL = ["first", "hidden", "last"]


@pytest.fixture
def show(open_page, tmp_path):
    def show(report, *size, **options):
        (tmp_path / "page.html").write_bytes(as_page(report))
        return open_page(tmp_path / "page.html", *size, **options)

    return show


def with_control():
    return replace(reports.growing_report(), control=reports.growing_report())


def test_check_leads_with_the_verdict_and_the_fix_and_holds_the_evidence(show):
    report = reports.growing_report()
    report.settings["model"] = "Net"
    report.skipped["attention[1]"] = "None"
    page = show(report)
    lead = page.locator("main > :first-child").inner_text()
    assert page.title() == "Coordinate check of Net: fail" == lead.splitlines()[0]
    assert report.findings[0].symptom in lead and f"Fix: {report.findings[0].mend}" in lead
    first_row = page.locator(".exponents tbody tr").first
    assert first_row.locator("code").inner_text() == "hidden.weight"
    assert first_row.locator("td").all_inner_texts()[:3] == [
        "0.00\n0.00",
        "-0.50\n-0.50",
        "0.00\n-1.00",
    ]
    assert first_row.locator(".wrong small").first.inner_text() == "-1.00"
    assert len(drawn(page, "#schedule")) == 4
    assert "scaling with depth" in page.locator("#coverage ul").first.inner_text()
    assert "attention[1]" in page.locator("#coverage").inner_text()
    assert "None" not in page.locator("main").inner_text()
    assert [*map(pages.has_red, panels(page))] == [False, True]


def test_pointing_names_a_curve_steadily_in_a_low_window(show):
    page = show(with_control(), 1366, 700)
    figure = panels(page)[3]
    page.evaluate("y => scrollBy(0, y - innerHeight + 20)", middle_of(figure, "hidden")[1])
    box = figure.bounding_box()
    x, y = middle_of(figure, "hidden", scroll=False)
    assert y > 670
    for shift in range(6):
        page.mouse.move(x + shift % 2, y)
        expect(tooltip(page)).to_have_text("hiddenhidden · slope +0.50")
        assert figure.bounding_box() == box
    page.mouse.move(0, 0)
    expect(tooltip(page)).to_have_count(0)


def test_selection_and_axis_are_kept_when_the_step_changes(show):
    page = show(reports.growing_report())
    first = panels(page)[0]
    before = pages.limits(first)
    page.mouse.click(*middle_of(first, "hidden"))
    expect(page.locator(".selecting")).to_have_count(1)
    assert readout(page)[:2] == ["hidden", "t = 1 (init) · hidden · slope +0.00"]
    page.get_by_label("Step").select_option("t = 2")
    (second,) = panels(page)
    assert (pages.highlighted(second), pages.limits(second)) == (["hidden"], before)
    assert readout(page) == [
        "hidden",
        "t = 2 · hidden · slope +0.50 · shows the fault",
        "By width: 32: 1 · 64: 1.41 · 128: 2 · 256: 2.83",
    ]
    x, y = middle_of(second, "last")
    pages.tap(page.mouse.click, x, y)
    expect(page.locator(".readout span").first).to_have_text("last")
    assert not pages.has_red(second)
    pages.tap(page.mouse.click, x, y - 40)
    expect(page.locator(".selecting")).to_have_count(0)
    assert pages.has_red(second)


def test_readout_follows_the_keyboard_and_stays_in_view(show):
    page = show(with_control(), PHONE, 700)
    panels(page)[0].focus()
    for key, name in [("ArrowDown", "first"), ("ArrowUp", "last"), ("ArrowUp", "hidden")]:
        page.keyboard.press(key)
        assert readout(page)[0] == name
    titles = []
    for _ in range(3):
        page.keyboard.press("Tab")
        titles.append(readout(page)[1].partition(" · ")[0])
        assert pages.is_in_window(page.locator(".selecting .readout"))
    assert titles == ["muP: fail, t = 2", "SP: fail, t = 1 (init)", "SP: fail, t = 2"]
    page.keyboard.press("Escape")
    assert readout(page) == []


def test_curves_are_filtered(show):
    page = show(with_control())
    curves = page.locator("#curves-width")
    assert drawn(page) == [ALL] * 4
    curves.get_by_label("Model").select_option("muP: fail")
    curves.get_by_label("Step").select_option("t = 2")
    curves.get_by_label("Filter curves").fill("*ST")
    assert drawn(page) == [["first", "last"]]
    curves.get_by_label("readout").uncheck()
    assert drawn(page) == [["first"]]
    curves.get_by_label("At fault only").check()
    assert drawn(page) == [[]]
    curves.get_by_label("Filter curves").fill("")
    assert drawn(page) == [["hidden"]]


def test_a_name_in_the_verdict_finds_its_curves_pasted_or_as_a_link(show):
    page = show(reports.growing_report())
    for pasted, found in [("last.weight", ["last"]), ("first.weight, last.weight.", ALL[::2])]:
        page.locator("#curves-width [type=search]").fill(pasted)
        assert drawn(page) == [found] * 2
    page.locator("header").get_by_role("link", name="hidden.weight").click()
    assert pages.is_in_window(page.locator("#curves-width h2"))
    assert drawn(page) == [["hidden"]] * 2
    assert page.locator(".exponents tbody:visible code").all_inner_texts() == ["hidden.weight"]


def test_a_container_does_not_hide_the_layer_whose_output_it_returns(show):
    report = reports.growing_report()
    container = report.frame.query("module == 'last'").assign(module="head", kind="other")
    page = show(replace(report, frame=pd.concat([report.frame, container], ignore_index=True)))
    page.mouse.move(*middle_of(panels(page)[0], "head"))
    expect(tooltip(page).locator("b")).to_have_text("last")


def test_odd_names_stay_text_and_fit_a_phone(show):
    page = show(reports.oddly_named_report(), PHONE, has_touch=True)
    assert reports.ODD_NAMES[1] in page.locator("header").inner_text()
    tensors = page.locator(".exponents code").all_text_contents()
    assert {f"{name}.weight" for name in reports.ODD_NAMES} <= set(tensors)
    figure = panels(page)[0]
    for name in reports.ODD_NAMES:
        pages.tap(page.touchscreen.tap, *middle_of(figure, name))
        expect(page.locator(".readout span").first).to_have_text(name)
        assert (page.locator("img").count(), fits_window(page)) == (0, True)
    page.locator("#curves-width [type=search]").fill(reports.ODD_NAMES[1])
    assert pages.names_in(figure) == [reports.ODD_NAMES[1]]
    page = show(reports.oddly_named_report())
    for name in reports.ODD_NAMES:
        page.mouse.move(*middle_of(panels(page)[0], name))
        expect(tooltip(page).locator("b")).to_have_text(name)


def test_eighty_layers_stay_short_and_each_tensor_can_be_found(show, tmp_path):
    page = show(reports.deep_report(), PHONE)
    assert (tmp_path / "page.html").stat().st_size < 2_500_000  # BokehJS is half of that
    rows = page.locator(".exponents").first.locator("tbody tr:visible")
    assert (rows.count(), fits_window(page)) == (12, True)
    rows.first.locator("button").click()
    assert rows.count() == 12 + 80
    page.locator("[aria-label='Filter tensors by name']").fill("blocks.79.c")
    assert rows.locator("code").all_inner_texts() == ["blocks.*.c.weight", "blocks.79.c.weight"]
    page.locator("#curves-width [type=search]").fill("blocks.79.c")
    assert drawn(page) == [["blocks.79.c"]] * 2
    page.locator("#curves-width [type=search]").fill("blocks.*.c.weight")
    assert [len(names) for names in drawn(page)] == [80] * 2


def test_values_that_a_log_axis_cannot_hold_are_told(show):
    report = reports.growing_report()
    frame = report.frame
    frame.loc[frame["module"] == "last", "l1"] = 0.0
    frame.loc[(frame["module"] == "first") & (frame["width"] > 32), "l1"] = math.inf
    page = show(report)
    assert "not drawn there: last" in page.locator("#curves-width").inner_text()
    assert [pages.marks(figure, "x") for figure in panels(page)] == [3, 3]
    panels(page)[0].press("ArrowDown")
    assert "32: 4 · 64: not finite" in readout(page)[2]
    frame["l1"] = math.nan
    assert [pages.marks(figure, "x") for figure in panels(show(report))] == [12, 12]


def test_several_seeds_have_a_band_and_one_seed_claims_none(show):
    report = reports.growing_report()
    one = replace(
        report, frame=report.frame.query("seed == 0"), settings=report.settings | {"seeds": [0]}
    )
    frame = pd.concat([one.frame.assign(seed=s, l1=one.frame["l1"] * 2**s) for s in range(3)])
    three = replace(one, frame=frame, settings=one.settings | {"seeds": [0, 1, 2]})
    for shown, bands in [(one, 0), (three, 3)]:
        page = show(shown)
        assert pages.marks(panels(page)[0], "Patches") == bands
        assert ("mean over" in page.locator("#curves-width").inner_text()) == bool(bands)
    panels(page)[0].press("ArrowDown")
    assert readout(page)[2].startswith("By width: 32: 9.33")


def test_inconclusive_check_says_why_and_blames_nothing(show):
    report = replace(reports.report_of(), doubts=["The evidence on <b>last</b> is too noisy."])
    page = show(report, PHONE)
    lead = page.locator("header.inconclusive").inner_text()
    assert lead.startswith("Coordinate check: inconclusive") and report.doubts[0] in lead
    assert page.get_by_label("At fault only").count() == 0
    assert drawn(page) == [ALL] * 2 and not any(map(pages.has_red, panels(page)))


def test_reports_without_evidence_or_curves_have_a_page(show):
    page = show(Report.load(ROOT / "tests/release/572a90d/report"))
    assert page.locator("h1").inner_text().endswith(": pass")
    assert ["embed_in" in panel for panel in drawn(page)] == [True] * 4
    assert "+0.16" in page.locator(".exponents tbody tr").first.inner_text()
    finding = Finding("stale-graph", ("cache",), "it is kept.", "Detach it.")
    page = show(Report([finding], settings={"width": 64}), java_script_enabled=False)
    assert " ".join(page.locator("header").inner_text().split()) == (
        "Doctor's check: fail stale-graph it is kept. Fix: Detach it."
    )
