"""The pages, as a reader meets them."""

import math
from dataclasses import replace

import pandas as pd
import pytest

import mupkit
from mupkit import Finding, Report
from mupkit.check.render.page import as_page
from tests.helpers import ROOT
from tests.view import reports

PHONE = 390


@pytest.fixture
def show(open_page, tmp_path):
    def show(report, width=1280, **options):
        (tmp_path / "page.html").write_bytes(as_page(report))
        return open_page(tmp_path / "page.html", width, **options)

    return show


def drawn(page, section="#curves-width", which=".curves > * > *"):
    """By visible panel, the names of its curves."""
    names = "[...panel.querySelectorAll(which)].map(curve => curve.dataset.name)"
    panels = page.locator(f"{section} figure:visible")
    return panels.evaluate_all(f"(panels, which) => panels.map(panel => {names})", which)


def middle_of(page, name, panel):
    """In the window. The curves here are straight."""
    figure = page.locator("#curves-width figure").nth(panel)
    figure.evaluate("panel => panel.scrollIntoView()")
    box = figure.locator(".curves [data-name] .line").nth(drawn(page)[panel].index(name))
    box = box.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def chosen(page):
    return page.locator(".choosing .readout").inner_text()


def fits_window(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_check_leads_with_the_verdict_and_the_fix_and_holds_the_evidence(show):
    report = reports.growing_report()
    page = show(report)
    lead = page.locator("main > :first-child").inner_text()
    assert lead.startswith("Coordinate check: fail")
    assert f"Fix: {report.findings[0].mend}" in lead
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
    assert drawn(page, which="g:has(> .evidence)") == [[], ["hidden"]]


def test_curves_are_identified_by_pointer_and_keyboard_and_filtered(show):
    page = show(replace(reports.growing_report(), control=reports.report_of(**reports.WRONG_LR)))
    page.mouse.move(*middle_of(page, "hidden", 1))
    assert chosen(page).splitlines()[0] == "hidden"
    assert "slope +0.50" in chosen(page) and "128: 2" in chosen(page)
    page.mouse.move(0, 0)
    assert page.locator(".choosing").count() == 0
    page.locator("figure > svg").first.focus()
    for key, name in [("ArrowDown", "first"), ("ArrowUp", "last"), ("ArrowUp", "hidden")]:
        page.keyboard.press(key)
        assert chosen(page).splitlines()[0] == name

    curves = page.locator("#curves-width")
    assert [len(panel) for panel in drawn(page)] == [3] * 4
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


def test_a_container_does_not_hide_the_layer_whose_output_it_returns(show):
    report = reports.growing_report()
    container = report.frame.query("module == 'last'").assign(module="head", kind="other")
    page = show(replace(report, frame=pd.concat([report.frame, container], ignore_index=True)))
    names = drawn(page)[0]
    assert names.index("head") < names.index("last")
    page.mouse.move(*middle_of(page, "head", 0))
    assert chosen(page).splitlines()[0] == "last"


def test_odd_names_stay_text_and_fit_a_phone(show):
    page = show(reports.oddly_named_report(), PHONE, has_touch=True)
    assert page.locator("img").count() == 0
    assert reports.ODD_NAMES[1] in page.locator("header").inner_text()
    tensors = page.locator(".exponents code").all_text_contents()
    assert {f"{name}.weight" for name in reports.ODD_NAMES} <= set(tensors)
    for name in reports.ODD_NAMES:
        page.touchscreen.tap(*middle_of(page, name, 0))
        assert page.locator(".readout code").text_content() == name
        assert fits_window(page)


def test_eighty_layers_stay_short_and_each_tensor_can_be_found(show, tmp_path):
    page = show(reports.deep_report(), PHONE)
    assert (tmp_path / "page.html").stat().st_size < 600_000
    rows = page.locator(".exponents").first.locator("tbody tr:visible")
    assert (rows.count(), fits_window(page)) == (12, True)
    rows.first.locator("button").click()
    assert rows.count() == 12 + 80
    page.locator("[aria-label='Filter tensors by name']").fill("blocks.79.c")
    assert rows.locator("code").all_inner_texts() == ["blocks.*.c.weight", "blocks.79.c.weight"]
    page.locator("#curves-width [type=search]").fill("blocks.79.c")
    assert drawn(page) == [["blocks.79.c"]] * 2


def test_values_that_a_log_axis_cannot_hold_are_told(show):
    report = reports.growing_report()
    frame = report.frame
    frame.loc[frame["module"] == "last", "l1"] = 0.0
    frame.loc[(frame["module"] == "first") & (frame["width"] > 32), "l1"] = math.inf
    page = show(report)
    assert "not drawn there: last" in page.locator("#curves-width").inner_text()
    assert page.locator("#curves-width .cross").count() == 2 * 3
    page.locator("figure > svg").first.press("ArrowDown")
    assert "32: 4 · 64: not finite" in chosen(page)


def test_reports_without_evidence_or_curves_have_a_page(show):
    page = show(Report.load(ROOT / "tests/release/572a90d/report"))
    assert page.locator("h1").inner_text() == "Coordinate check: pass"
    assert ["embed_in" in panel for panel in drawn(page)] == [True] * 4
    assert "+0.16" in page.locator(".exponents tbody tr").first.inner_text()
    finding = Finding("stale-graph", ("cache",), "it is kept.", "Detach it.")
    page = show(Report([finding], settings={"width": 64}), java_script_enabled=False)
    assert page.locator("header").inner_text().split() == [
        *("Doctor:", "fail", "stale-graph", "it", "is", "kept.", "Fix:", "Detach", "it.")
    ]


def test_sweep_leads_with_its_settings_and_its_curves_are_identified(open_page, tmp_path):
    def train(width, lr, act):
        return math.nan if lr > 0.05 else 1 / width + math.log2(lr / 0.01) ** 2 + len(act)

    space = {"lr": [0.0025, 0.005, 0.01, 0.02, 0.08], "act": reports.ODD_NAMES[::2]}
    mupkit.sweep(train, [32, 64], space, out=tmp_path / "my run")
    page = open_page(tmp_path / "my run/sweep.html", PHONE)
    lead = page.locator("header").inner_text()
    assert lead.startswith("Sweep: the best settings hold across widths")
    assert "lr\t0.01\t0.00" in lead and f"act\t{reports.ODD_NAMES[0]}" in lead
    assert f"mupkit transfer --tuned '{tmp_path}/my run'" in lead
    assert drawn(page, "#curves")[1::2] == [["trend", "measured", "forecast"]] * 2
    page.get_by_label("Filter curves").fill("64")
    assert drawn(page, "#curves") == [["width 64"] * 2, [], ["width 64"], []]
    page.locator("figure > svg").first.press("ArrowDown")
    assert "best at 0.01" in chosen(page) and "0.08: not finite" in chosen(page)
    assert (page.locator("img").count(), fits_window(page)) == (0, True)
