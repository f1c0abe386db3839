import math
from dataclasses import replace

import pandas as pd
import pytest
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.text import Text

from mupkit.view.charts import RED
from mupkit.view.fonts import legible
from mupkit.view.picture import as_png
from tests.view import reports


def marked(figure):
    """By panel of curves, how many are red."""
    panels = [axes for axes in figure.axes if axes.get_yscale() == "log"]
    return [
        sum(
            to_hex(colour) == RED
            for lines in axes.findobj(LineCollection)
            for colour in lines.get_colors()
        )
        for axes in panels
    ]


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_curve_at_fault_is_named_and_marked_only_where_it_slopes():
    figure = reports.growing_report().plot()
    assert marked(figure) == [0, 1]
    assert "1   hidden: slope +0.50 at t = 2" in texts(figure)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (reports.WRONG_LR, "hidden"),
        # Under muP too, the readout's output starts as width^-0.5.
        ({"lr": {"last": -1.0}, "output": {"last": -0.5}}, "last"),
    ],
)
def test_curve_that_looks_right_is_named_but_is_not_the_evidence(options, name):
    figure = reports.report_of(**options).plot()
    assert marked(figure) == [0, 0]
    assert f"1   {name}: at fault, but its curve does not show it" in texts(figure)


def test_repeated_blocks_are_named_once():
    assert "1   blocks.*.a (x80): slope +0.50 at t = 2" in texts(reports.deep_report().plot())


@pytest.mark.filterwarnings("error")
def test_odd_names_are_drawn_as_text_with_no_missing_glyph():
    figure = reports.oddly_named_report().plot()
    assert as_png(figure).startswith(b"\x89PNG")
    assert f"1   {reports.ODD_NAMES[1]}: slope +0.50 at t = 2" in texts(figure)
    assert legible("слой\n\U000e0041") == "слой\\n\\U000e0041"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_values_that_a_log_axis_cannot_hold_leave_a_picture(value):
    report = reports.growing_report()
    report.frame["l1"] = value
    figure = report.plot()
    assert as_png(figure).startswith(b"\x89PNG")
    assert ("1   hidden: NaN or infinity (x) at t = 1" in texts(figure)) == (value != 0)


def test_control_is_drawn_at_the_models_steps_however_many_it_ran():
    report, control = reports.growing_report(), reports.growing_report()
    control.frame = pd.concat([control.frame.assign(t=control.frame["t"] + t) for t in (0, 2, 4)])
    assert marked(replace(report, control=control).plot()) == [0, 1, 0, 0]
    control.frame = control.frame.query("t == 1")
    titles = [axes.get_title() for axes in replace(report, control=control).plot().axes[:3]]
    assert titles == ["muP: fail, t = 1 (init)", "muP: fail, t = 2", "SP: fail, t = 1 (init)"]
