"""The table of exponents agrees with the findings."""

import pytest

import mupkit
from mupkit.check.render.exponent_table import COLUMNS, scale_rows, tensor_rows
from mupkit.check.render.page import as_page
from tests.view.reports import report_of
from zoo import deep
from zoo.plain import labelled

MULTIPLIER, INIT, LR, _ = COLUMNS


def departures(report, axis="width"):
    return {
        (row.name, column): (reading.measured, reading.expected, reading.state)
        for row in tensor_rows(report, axis) + scale_rows(report, axis)
        for column, cell in zip(COLUMNS[:3], row.cells, strict=False)
        for reading in cell
        if reading.state in ("wrong", "unblamed")
    }


@pytest.mark.parametrize(
    "form",
    [{}, {"sgd": True}, {"multiplier": {"last": 0}, "std": {"last": -1}, "lr": {"last": -1}}],
)
def test_each_form_of_mup_is_what_is_expected(form):
    rows = tensor_rows(report_of(**form), "width")
    readings = [reading for row in rows for cell in row.cells[:3] for reading in cell]
    assert len(readings) == 9
    assert [r.measured for r in readings] == [r.expected for r in readings]


@pytest.mark.parametrize(
    ("fault", "place", "measured", "expected"),
    [
        ({"lr": {"hidden": -0.5}}, ("hidden.weight", LR), "-0.50", "-1.00"),
        ({"std": {"hidden": 0.0}}, ("hidden.weight", INIT), "0.00", "-0.50"),
        ({"multiplier": {"last": 0.0}}, ("last.weight", MULTIPLIER), "0.00", "-1.00"),
        ({"multiplier": {"last": 0.0}, "sgd": True}, ("last.weight", MULTIPLIER), "0.00", "-1.00"),
        ({"attention": -0.5}, ("attention scale of mixer", MULTIPLIER), "-0.50", "-1.00"),
    ],
)
def test_one_fault_puts_one_exponent_off(fault, place, measured, expected):
    assert departures(report_of(**fault)) == {place: (measured, expected, "wrong")}


def test_across_depths_the_branches_multiplier_is_off_and_no_tensor():
    report = deep.check(deep.flat, deep.DepthDials(branch=0.0), seeds=1, steps=2)
    assert departures(report, "depth") == {
        ("residual branches", MULTIPLIER): ("0.00", "-1.00", "wrong")
    }


def test_with_both_axes_each_table_has_its_own_faults():
    dials = deep.DepthDials(lr=lambda m, block, layer: 1 / m if block >= 0 else 1)
    report = mupkit.coord_check(
        lambda width, depth: deep.build(deep.Listed, dials, width, depth),
        [32, 128],
        depths=[2, 8],
        data=labelled(64, 12),
        optimizer=lambda model: deep.optimizer_for(dials, model),
        seeds=1,
        steps=2,
    )
    by_width, by_depth = departures(report), departures(report, "depth")
    assert by_width["blocks.0.1.weight", LR] == ("0.00", "-1.00", "wrong")
    assert by_depth["blocks.0.1.weight", LR] == ("-1.00", "0.00", "wrong")
    assert ("blocks.0.1.bias", LR) in by_depth.keys() - by_width.keys()
    page = as_page(report).decode()
    assert "Curves across widths" in page and "blocks.*.1" in page.partition('id="curves-depth"')[2]
