import re
from html import unescape

import pytest
from torch import nn

import mupkit
from tests.view import reports
from zoo.builtin import neox


def rows(shown):
    html = shown._repr_html_()
    assert "<script" not in html and "<img" not in html
    cells = (re.findall(r"<td[^>]*>(.*?)</td>", row) for row in html.split("<tr>"))
    return [[*map(unescape, row)] for row in cells if row]


def test_report_shows_its_fix_and_each_tensors_exponents():
    report = reports.oddly_named_report()
    finding, at_fault, *others = rows(report)
    assert finding == ["learning-rate", report.findings[0].symptom, report.findings[0].mend]
    assert at_fault[:4] == [
        f"{reports.ODD_NAMES[1]}.weight",
        *("0.00 (0.00)", "-0.50 (-0.50)", "0.00 (-1.00)"),
    ]
    assert others[0][0] == f"{reports.ODD_NAMES[0]}.weight"


def test_repeated_blocks_take_one_row_and_other_long_tables_are_cut():
    assert [row[0] for row in rows(reports.deep_report())][1:3] == [
        "blocks.*.a.weight (x80)",
        "blocks.*.b.weight (x80)",
    ]
    report = reports.with_modules(reports.growing_report(), lambda n: [n * i for i in range(1, 21)])
    assert "and 10 more rows" in report._repr_html_()


def test_plan_groups_its_blocks_and_has_a_short_repr():
    plan = mupkit.plan_of(mupkit.parametrize(neox(num_layers=3), 32, 16))
    (row,) = (row for row in rows(plan) if row[0] == "layers.*.mlp.dense_h_to_4h.weight (x3)")
    assert row[1:4] + row[5:] == ["hidden", "128x32", "64x16", "1", "0.5", "2", "0.5"]
    assert repr(plan) == str(plan) == "Plan(width=32, base_width=16, tensors=40, multipliers=4)"


@pytest.mark.parametrize(
    ("optimizer", "fold"), [("adamw", False), ("adamw", True), ("sgd", True), ("muon", False)]
)
def test_plans_frame_has_the_factors_that_the_optimizer_gets(optimizer, fold):
    def build(width):
        return nn.Sequential(nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 4))

    model = mupkit.parametrize(build, 256, 64, fold=fold)
    frame = mupkit.plan_of(model).to_frame(optimizer).set_index("tensor")
    groups = mupkit.param_groups(model, optimizer, lr=1.0, weight_decay=1.0)
    by_tensor = {id(parameter): group for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        row, group = frame.loc[name], by_tensor[id(parameter)]
        if group.get("use_muon", True):
            factors = row["lr_factor"], row["decay_factor"]
            assert factors == pytest.approx((group["lr"], group["weight_decay"]))
        if parameter.ndim > 1:
            assert row["std"] == pytest.approx(parameter.std().item(), rel=0.1)
    assert frame["multiplier"].tolist() == [1, 1, 1, 1, 1 if fold else 0.25, 1]
    with pytest.raises(mupkit.MupkitError, match="not 'lion'"):
        mupkit.plan_of(model).to_frame("lion")


@pytest.mark.filterwarnings("ignore::mupkit.MupkitWarning")
@pytest.mark.parametrize(
    ("widths", "best_lr", "headline"),
    [
        ([32, 128], lambda width: 4, "the best settings hold across widths"),
        ([32, 128], lambda width: 256 / width, "the best settings change with the width"),
        ([32, 128], lambda width: 99, "the runs cannot tell whether the best settings transfer"),
        ([32], lambda width: 4, "the runs cannot tell whether the best settings transfer"),
        ([32, 128], lambda width: float("nan"), "no settings trained without diverging"),
    ],
)
def test_sweep_says_whether_its_settings_hold(widths, best_lr, headline):
    def train(width, lr):
        return abs(lr - best_lr(width))

    result = mupkit.sweep(train, widths, {"lr": [1, 2, 4, 8, 16]})
    assert f"Sweep: {headline}" in result._repr_html_()
    assert [row[0] for row in rows(result)][-len(widths) - 1 : -1] == [*map(str, widths)]
