"""Projections to a wider model, against real runs at 8 times the widest width."""

import re

import pytest
import torch
from pytorch_optimizer import StableAdamW

import mupkit
from mupkit.check.judge import judge_watched
from mupkit.check.record_files import load_records
from tests.check.diagnose.synthetic import ladder
from tests.check.wired import Wired, check, groups, linear, note
from tests.helpers import causes, train
from zoo import cases, wide_runs
from zoo.models import MLP, Dials, Transformer, optimizer_for
from zoo.plain import labelled

WIDTHS, TARGET = [32, 64, 128], 1024


def projected(architecture, dials, target=TARGET, optimizer=optimizer_for):
    return mupkit.coord_check(
        lambda width: architecture(width, dials),
        WIDTHS,
        data=cases.batches(architecture),
        optimizer=optimizer,
        seeds=2,
        target_width=target,
    )


def row_of(report, quantity):
    return next(row for row in report.projections if row.quantity == quantity)


@pytest.mark.parametrize(
    ("quantity", "architecture", "dials", "within", "found"),
    [
        ("eps", MLP, Dials(eps=3e-4), 0.25, ["epsilon"]),
        ("decay", MLP, Dials(decay=0.1), 0.01, ["weight-decay"]),
        ("logits", Transformer, Dials(), 0.25, []),
        # bf16's spacing moves in powers of 2, which is up to a root of 2 off their mean.
        ("bf16", MLP, Dials(lr=1e-3), 0.4, []),
    ],
    ids=["eps", "decay", "logits", "bf16"],
)
def test_projection_meets_the_real_run(quantity, architecture, dials, within, found):
    report = projected(architecture, dials)
    row = row_of(report, quantity)
    real = wide_runs.measure(quantity, architecture, dials, TARGET, row.name, seeds=[10])
    assert row.target == pytest.approx(real, rel=within)
    assert row.widest > (1 + within) * real  # no projection at all would miss
    assert causes(report) == found


def test_without_a_target_the_first_width_that_bites_is_given_and_is_the_first():
    dials = Dials(eps=3e-4)
    report = projected(MLP, dials, None)
    first = row_of(report, "eps").bites_from
    assert report.verdict == "pass"
    assert f"eps from width {first} " in note(report, "Would bite")
    assert causes(projected(MLP, dials, first)) == ["epsilon"]
    assert causes(projected(MLP, dials, int(0.85 * first))) == []


def test_advice_on_eps_and_decay_passes_at_the_target():
    dials = Dials(eps=3e-4, decay=0.1)
    decay, eps = projected(MLP, dials).findings
    lowered = float(re.search(r"Lower eps to (\S+),", eps.mend)[1])

    def advised(net):
        optimizer = optimizer_for(net)
        names = {parameter: name for name, parameter in net.named_parameters()}
        for group in optimizer.param_groups:
            exponent = dict(decay.corrections).get(names[group["params"][0]], 0)
            group.update(eps=lowered / net.m, weight_decay=0.1 * net.m**exponent)
        return optimizer

    assert projected(MLP, dials, optimizer=advised).verdict == "pass"


def test_mupkits_own_settings_bite_nowhere():
    def build(width):
        return mupkit.parametrize(lambda w: MLP(w, Dials(ignore_width=True)), width, 32)

    def optimizer(model):
        return mupkit.make_optimizer(model, "adamw", 2e-3, weight_decay=0.1, eps=1e-5)

    options = {"data": cases.batches(MLP), "optimizer": optimizer, "target_width": 65536}
    assert mupkit.coord_check(build, WIDTHS, **options).verdict == "pass"


def test_decay_that_is_too_small_to_matter_does_not_bite():
    assert causes(projected(MLP, Dials(decay=1e-3))) == []


@pytest.mark.parametrize("zero_readout", [False, True])
def test_rounding_bites_only_weights_that_are_kept_in_bf16(zero_readout):
    def report(dtype, target):
        data = [(x.to(dtype), y) for x, y in labelled(64, 12)]
        return mupkit.coord_check(
            lambda width: Wired(width, zero_readout=zero_readout).to(dtype),
            WIDTHS,
            data=data,
            optimizer=lambda net: torch.optim.AdamW(groups(net), weight_decay=0.0, eps=1e-12),
            seeds=1,
            target_width=target,
        )

    assert report(torch.bfloat16, None).verdict == "pass"
    assert causes(report(torch.bfloat16, 8192)) == ["precision"]
    assert report(torch.float32, 8192).verdict == "pass"


@pytest.mark.parametrize(("kahan", "found"), [(True, []), (False, ["precision"])])
def test_rounding_does_not_bite_under_kahan_summation(kahan, found, tmp_path):
    data = [(x.bfloat16(), y) for x, y in labelled(64, 12)]

    def build(width):
        return Wired(width).bfloat16()

    def optimizer(net):
        return StableAdamW(groups(net), eps=1e-12, weight_decay=0.0, kahan_sum=kahan)

    options = {"data": data, "optimizer": optimizer, "seeds": 1, "target_width": 8192}
    assert causes(mupkit.coord_check(build, WIDTHS, **options)) == found
    for width in WIDTHS:
        net = build(width)
        with mupkit.observe(tmp_path, width):
            train(net, optimizer(net), data)
    watched = judge_watched(load_records(tmp_path), ["width"], target_width=8192)
    assert causes(watched.report) == found


@pytest.mark.parametrize(("exponent", "found"), [(0.0, []), (0.5, ["attention-scale"])])
def test_logits_that_grow_under_a_right_scale_bite_at_the_target(exponent, found):
    def attend(net, h):
        q, k = (side.view(8, 8, -1, 8).transpose(1, 2) for side in (net.one(h), net.two(h)))
        distance = (torch.arange(8.0) - torch.arange(8.0)[:, None]).abs()
        mask = -0.3 * distance * net.m**exponent
        values = h.view(8, 8, -1, 8).transpose(1, 2)
        mixed = (q @ k.mT / 8 + mask).softmax(-1) @ values
        return h + mixed.transpose(1, 2).reshape(h.shape)

    def optimizer(net):
        return torch.optim.AdamW(groups(net), weight_decay=0.0, eps=1e-16)

    assert check(attend, linear, optimizer=optimizer, seeds=2).verdict == "pass"
    assert causes(check(attend, optimizer=optimizer, seeds=2, target_width=16384)) == found


def test_projections_are_stored_and_shown(tmp_path):
    report = judge_watched(ladder(damping={"hidden": -0.1}), ["width"], target_width=4096).report
    report.save(tmp_path)
    assert mupkit.Report.load(tmp_path).projections == report.projections != []
    for page in (report._repr_html_(), (tmp_path / "coord_check.html").read_text()):
        assert "step that eps leaves" in page
        assert "width 4096" in page


@pytest.mark.parametrize("target", [0, 1.5, "big", 1 << 30])
def test_bad_target_is_refused(target):
    with pytest.raises(mupkit.MupkitError, match="target_width"):
        check(target_width=target)


def test_target_needs_widths():
    with pytest.raises(mupkit.MupkitError, match="two or more widths"):
        check(widths=[32], depths=[2, 4], target_width=1024)
