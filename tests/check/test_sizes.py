"""Width and depth in one check."""

from itertools import product

import pytest
import torch

import mupkit
from mupkit import MupkitError
from mupkit.check.sizes import Grid
from tests.check.watch.helpers import judge_folder
from tests.helpers import causes, train
from zoo import deep
from zoo.plain import labelled

WIDTHS, DEPTHS = [32, 64, 128], [2, 4, 8]


def build(width, depth, branch=-1.0):
    """CompleteP, by hand."""
    model = deep.build(deep.Listed, deep.DepthDials(branch=branch), width, depth)
    model.m = width / 32
    model.last.weight.data /= model.m**0.5
    return model


def optimizer(model, rule=lambda m, depth: 1 / m):
    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p.ndim < 2 or p is model.first.weight]
    listed = [
        {"params": hidden, "lr": 1e-3 * rule(model.m, len(model.blocks))},
        {"params": [model.last.weight], "lr": 1e-3 / model.m},
        {"params": rest},
    ]
    return torch.optim.Adam(listed, 1e-3, eps=1e-12)


def check(build=build, optimizer=optimizer, **options):
    data = labelled(64, 12)
    return mupkit.coord_check(
        build, WIDTHS, depths=DEPTHS, data=data, optimizer=optimizer, **options
    )


def test_both_pass_in_one_report_that_survives_saving(tmp_path):
    report = check()
    assert report.verdict == "pass", report
    runs = set(map(tuple, report.frame[["width", "depth"]].to_numpy()))
    assert runs == {(32, 2), (64, 2), (128, 2), (32, 4), (32, 8), (128, 8)}
    assert "both wider and deeper" in report.notes[-2]
    report.save(tmp_path)
    loaded = mupkit.Report.load(tmp_path)
    assert loaded.evidence.across_depths.branches.exponent == pytest.approx(-1)
    assert {share.axis for share in loaded.shares} == {"width", "depth"}
    assert {"width", "depth"} <= {axes.get_xlabel() for axes in loaded.plot().axes}


def test_fault_of_each_is_named():
    report = check(
        lambda width, depth: build(width, depth, branch=0.0),
        lambda model: optimizer(model, lambda m, depth: 1.0),
        seeds=1,
    )
    assert causes(report) == ["multiplier", "learning-rate"]
    assert ["depth^" in f.symptom for f in report.findings] == [True, False]


def test_depth_rule_that_undoes_the_width_rule_is_found():
    def rule(m, depth):
        return 1 / m if depth == 2 else 1.0

    (finding,) = check(optimizer=lambda model: optimizer(model, rule), seeds=1).findings
    assert finding.cause == "learning-rate"
    assert finding.symptom.startswith("at depth 8, the learning rate of ")
    assert "too large" in finding.symptom and finding.measured == pytest.approx(1, abs=0.03)


def _observe(folder, sizes, seeds=2):
    for (width, depth), seed in product(sizes, range(seeds)):
        torch.manual_seed(seed)
        model = build(width, depth)
        with mupkit.observe(folder, width, depth=depth, seed=seed):
            train(model, optimizer(model), labelled(64, 12))


def test_records_of_both_are_judged_together(tmp_path):
    _observe(tmp_path, Grid([32, 128], [2, 8]).sizes)
    report = judge_folder(tmp_path)
    assert (report.verdict, report.settings["axis"]) == ("pass", "width and depth"), report


def test_records_that_grow_both_ways_at_once_are_refused(tmp_path):
    _observe(tmp_path, [(32, 2), (64, 4)], seeds=1)
    with pytest.raises(MupkitError, match="differ in width alone"):
        judge_folder(tmp_path)
