"""A tensor whose gradient is faint, or late, is judged all the same, or there is no pass."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import mupkit
from mupkit.check.diagnose.verdict import diagnose
from tests.check.diagnose.synthetic import ladder
from tests.check.wired import check, groups, lead, linear, note
from tests.helpers import causes, check_patched_in_full, every
from tests.kernels import FusedLinear
from zoo.plain import labelled


def faint_branch(net, h):
    return net.two(h + 1e-7 * net.one(h).tanh()).relu()


def with_layer_scale(width, std=0.0):
    layer = linear(width, std)
    layer.gamma = nn.Parameter(torch.full((width,), 1e-6))
    return layer


def scaled_branch(net, h):
    return net.two(h + net.one.gamma * net.one(h).tanh()).relu()


def all_behind_a_scale(net, h):
    return h + net.one.gamma * net.two(net.one(h).relu())


FAINT = [(faint_branch, False), (scaled_branch, True), (all_behind_a_scale, False)]


@pytest.mark.parametrize(("wire", "sgd"), every(2, [*FAINT, (scaled_branch, False)]))
def test_faint_layer_passes_only_with_the_right_init_and_rate(wire, sgd):
    def verdict(std=0.0, **options):
        return lead(check(wire, lambda w: with_layer_scale(w, std), sgd, seeds=2, **options))

    assert verdict() == "pass"
    assert verdict(std=-0.5) == ("init", "one")
    assert verdict(rates={"one.weight": int(sgd)}) == ("learning-rate", "one")


def test_faint_layer_whose_init_and_rate_are_off_alike_fails():
    wrong = check(faint_branch, lambda w: linear(w, 0.5), rates={"one.weight": -0.5}, seeds=1)
    assert causes(wrong) == ["init", "learning-rate"]


class Gated(nn.Module):
    """A zero readout, and two zero gates in a row."""

    def __init__(self, width):
        super().__init__()
        self.width, self.entry, self.exit = width, nn.Linear(12, width), nn.Linear(width, 5)
        self.m = width / 32
        self.inner, self.outer, self.deep, self.mid = (linear(width) for _ in range(4))
        for layer in (self.inner, self.outer, self.exit):
            nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)

    def forward(self, x):
        h = self.entry(x) / 4
        return self.exit(h + self.outer(h) * self.mid(h + self.inner(h) * self.deep(h).tanh()))


def test_layer_behind_a_chain_of_zeros_is_judged():
    options = {"data": labelled(64, 12), "seeds": 1, "steps": 6}
    assert check_patched_in_full(Gated, lr=1e-3, **options).verdict == "pass"

    def one_too_fast(net):
        return torch.optim.AdamW(groups(net, rates={"exit.weight": -1, "deep.weight": 0}))

    wrong = mupkit.coord_check(Gated, [32, 256], optimizer=one_too_fast, **options)
    assert lead(wrong) == ("learning-rate", "deep")


def test_report_says_how_a_faint_layer_was_judged():
    report = check(faint_branch, seeds=1)
    assert "one.weight" in note(report, "Judged by its constants")
    assert "Adam's eps for one." in note(report, "Not examined")


def _without_updates_of(name, records, **fields):
    return [
        replace(run, updates={n: u for n, u in run.updates.items() if n != name}, **fields)
        for run in records
    ]


def test_stated_rate_stands_in_for_an_update_only_where_others_bear_theirs_out():
    assert not diagnose(_without_updates_of("first.weight", ladder())).doubts
    slow = diagnose(_without_updates_of("first.weight", ladder(lr={"first": -1.0})))
    assert slow.findings[0].tensors == ("first.weight",)
    # This optimizer does not step hidden.weight by what its group says.
    rates = dict.fromkeys(["first.weight", "hidden.weight", "last.weight"], 1e-3)
    (doubt,) = diagnose(_without_updates_of("first.weight", ladder(), rates=rates)).doubts
    assert "No update of first.weight" in doubt.text


def test_tensor_that_only_the_widest_model_has_cannot_pass():
    def one(width):
        layer = linear(width)
        layer.extra = nn.Parameter(torch.zeros(width)) if width > 200 else 0.0
        return layer

    report = check(lambda net, h: net.two(net.one(h).relu() + net.one.extra), one, seeds=1)
    assert report.verdict == "inconclusive"
    assert "Only the largest model has one.extra" in report.doubts[0]


def test_wrong_init_inside_a_kernel_cannot_pass():
    def verdict(std):
        def fused(width):
            layer = FusedLinear(width)
            layer.weight.data *= 0.01 * (width / 32) ** std
            return layer

        return check(lambda net, h: net.two(h + net.one(h)), fused, widths=[32, 128], seeds=2)

    assert verdict(0.0).verdict == "pass"
    assert "The initial std of one.weight" in " ".join(verdict(0.5).doubts)
