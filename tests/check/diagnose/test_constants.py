"""Exact evidence: multipliers, inits and learning rates, wherever the model keeps them."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune

import mupkit
from mupkit.engines import Engine
from tests.check.wired import check, lead, linear, note
from tests.helpers import causes, check_patched_in_full, every
from tests.kernels import FusedLinear
from zoo.builtin import WIDTHS, text_batches
from zoo.plain import StockEncoder


@pytest.mark.parametrize("zero_readout", [False, True])
@pytest.mark.parametrize("exponent", every(2, [-0.9, -0.8, -1.15]))
def test_lr_that_is_a_little_off_is_corrected_by_that_much(exponent, zero_readout):
    (finding,) = check(rates={"one.weight": exponent}, zero_readout=zero_readout).findings
    assert (finding.cause, finding.modules) == ("learning-rate", ("one",))
    assert dict(finding.corrections) == {"one.weight": pytest.approx(-1 - exponent, abs=0.011)}


def test_tolerance_follows_the_span_of_widths():
    rates = {"one.weight": -0.9}
    assert lead(check(rates=rates, widths=[32, 64])) == "pass"
    assert lead(check(rates=rates, widths=[32, 256])) == ("learning-rate", "one")


def test_size_that_is_rounded_or_has_a_fixed_part_is_no_fault():
    def rounded(width):
        inner = -(-8 * width // 96) * 32
        return nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, width))

    def joined(net, h):
        return net.two(net.one(torch.cat([h, h[:, :10]], 1)).relu()).relu()

    assert lead(check(one=rounded)) == "pass"
    assert lead(check(joined, lambda width: nn.Linear(width + 10, width))) == "pass"


@pytest.mark.parametrize("zero_readout", every(2, [False, True]))
def test_clipping_is_not_taken_for_sgds_learning_rate(zero_readout):
    clipped = partial(check, sgd=True, zero_readout=zero_readout, engine=Engine(clip=0.01))
    assert lead(clipped()) == "pass"
    assert lead(clipped(rates={"one.weight": -0.5})) == ("learning-rate", "one")


def test_constant_that_was_read_is_a_fault_while_the_shares_are_quiet():
    report = check(lambda net, h: h + net.two(net.one(h).relu()) * net.m**-0.15)
    assert lead(report) == ("multiplier", "two")
    assert all(share.excess < 0 for share in report.shares)


@pytest.mark.parametrize("exponent", [-0.5, 0.0, 0.5])
def test_constant_after_an_activation_function_is_read(exponent):
    report = check(lambda net, h: h + F.gelu(net.two(net.one(h).relu())) * net.m**exponent)
    assert causes(report) == ["multiplier"] * bool(exponent)
    for finding in report.findings:
        assert ("two" in finding.modules, finding.measured) == (True, pytest.approx(exponent))


def test_small_bias_in_an_opaque_kernel_is_no_fault():
    report = check(one=FusedLinear)
    assert lead(report) == "pass"
    assert "the multiplier of one.weight, inside an opaque kernel" in report.notes[-1]


@pytest.mark.parametrize("std", [0.0, -0.5])
def test_the_weights_in_an_lstms_kernel_are_read(std):
    def recurrent(width):
        layer = nn.LSTM(width, width)
        layer.weight_hh_l0.data *= (width / 32) ** std
        return layer

    report = check(lambda net, h: net.two(net.one(h)[0]).relu(), recurrent)
    assert lead(report) == (("init", "one") if std else "pass")


@pytest.mark.parametrize("activation", [F.relu, F.tanh, F.gelu])
def test_constant_that_the_trace_misses_is_a_note_unless_a_curve_comes_first(activation):
    def wire(net, h):
        inner = activation(net.one(h))
        return net.two(torch.addcmul(inner * 0, inner, inner.new_ones(()), value=net.m**0.5)).relu()

    def small(width):
        layer = linear(width, -0.5)
        layer.bias = None
        return layer

    report = check(wire, small, rates={"one.weight": -1.5})
    if activation is F.relu:
        assert report.verdict == "pass", report
        assert "one.weight" in note(report, "The constants of")
    else:
        assert lead(report) == ("init", "one")


def _rms_norm(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@pytest.mark.parametrize(
    ("after", "found"),
    [
        (lambda x: F.layer_norm(x, x.shape[-1:]), "pass"),
        (_rms_norm, "pass"),
        (lambda x: x / x.norm(dim=-1, keepdim=True) * x.shape[-1] ** 0.5, "pass"),
        (torch.tanh, ("multiplier", "one")),
    ],
)
def test_constant_is_harmless_if_a_norm_discards_it(after, found):
    assert lead(check(lambda net, h: net.two(after(net.one(h) * net.m**0.5)).relu())) == found


def test_inner_output_may_grow_if_a_constant_takes_it_back():
    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.width, self.words, self.places = width, *(nn.Embedding(256, width) for _ in "wp")
            self.body = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 256))

        def forward(self, tokens):
            places = self.places(torch.arange(tokens.shape[1])) / self.width**0.5
            return self.body(self.words(tokens) + places)

    report = check_patched_in_full(Net)
    sizes = report.frame.query("module == 'places' and t == 1").groupby("width")["l1"].mean()
    assert sizes[256] > 2 * sizes[32]
    assert report.verdict == "pass", report


class Unembed(nn.Module):
    def forward(self, x, table):
        return x @ table.T


class Handed(nn.Module):
    def __init__(self, width, exponent):
        super().__init__()
        self.m, self.exponent = width / 32, exponent
        self.table, self.body, self.unembed = nn.Embedding(256, width), linear(width), Unembed()
        self.table.weight.data *= 0.1

    def forward(self, tokens):
        hidden = _rms_norm(self.body(self.table(tokens)))
        return self.unembed(hidden, self.table.weight) * self.m**self.exponent


def test_readout_that_is_handed_the_table_is_named_as_the_readout():
    def optimizer(net):
        hidden = {"params": [net.body.weight], "lr": 1e-3 / net.m}
        return torch.optim.Adam([hidden, {"params": [net.table.weight, net.body.bias]}])

    right, wrong = (
        mupkit.coord_check(
            partial(Handed, exponent=x), WIDTHS, data=text_batches(), optimizer=optimizer
        )
        for x in (-1, 0)
    )
    assert (lead(right), lead(wrong)) == ("pass", ("multiplier", "unembed"))
    assert "the tied readout, unembed," in wrong.findings[0].message


class Map(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def _ternary(weight):
    size = weight.abs().mean()
    return weight + ((weight / size).round().clamp(-1, 1) * size - weight).detach()


def _mapped(function):
    return lambda layer: parametrize.register_parametrization(layer, "weight", Map(function))


@pytest.mark.parametrize(
    "wrap",
    every(
        3,
        [
            lambda layer: prune.random_unstructured(layer, "weight", 0.6),
            parametrizations.weight_norm,
            _mapped(_ternary),
            _mapped(torch.tanh),
        ],
    ),
)
def test_reparametrization_does_not_hide_the_init(wrap):
    assert lead(check(one=lambda width: wrap(linear(width)))) == "pass"
    wrong = check(one=lambda width: wrap(linear(width, -0.5)))
    assert (causes(wrong), lead(wrong)) == (["init"], ("init", "one"))


def test_weight_norms_fix_names_the_length_that_sets_the_init():
    def short(width):
        layer = parametrizations.weight_norm(linear(width))
        layer.parametrizations.weight.original0.data *= (width / 32) ** -0.5
        return layer

    (finding,) = check(one=short).findings
    assert finding.corrections == (("one.parametrizations.weight.original0", 0.5),)


@pytest.mark.slow
def test_spectral_norm_does_not_hide_the_learning_rate():
    normed = partial(check, one=lambda width: parametrizations.spectral_norm(linear(width)))
    assert lead(normed()) == "pass"
    assert lead(normed(rates={"original": 0})) == ("learning-rate", "one")


def test_constant_on_some_rows_of_a_fused_weight_is_not_averaged():
    report = check_patched_in_full(StockEncoder, "sgd", 0.05, seeds=3)
    assert report.verdict == "pass", report


def test_mask_that_thins_with_width_keeps_the_fan_in_fixed():
    def sparse(width):
        return prune.random_unstructured(linear(width, 0.5), "weight", 1 - 16 / width)

    assert lead(check(one=sparse, rates={"weight_orig": 0})) == "pass"
    assert lead(check(one=sparse)) == ("learning-rate", "one")


PRODUCTS = {
    "a gate": lambda net, h, c: h * (1 + c * (net.one(h) * net.two(h)).sum(-1, keepdim=True)),
    "rows against rows": lambda net, h, c: h + (c * net.one(h) @ net.two(h).T) @ h / 64,
    "values first": lambda net, h, c: h + net.one(h) @ (net.two(h).T @ h) * c / 64,
}


@pytest.mark.parametrize("name", every(2, PRODUCTS))
def test_product_over_the_width_needs_a_mean(name):
    product = PRODUCTS[name]
    assert lead(check(lambda net, h: product(net, h, 4 / net.width))) == "pass"
    wrong = check(lambda net, h: product(net, h, net.width**-0.5))
    (finding,) = wrong.findings
    assert finding.corrections == (("(model)", -0.5),)


@pytest.mark.parametrize(
    "wire",
    [
        lambda net, h: h + F.normalize(net.one(h)) @ F.normalize(net.two(h)).T @ h / 8,
        lambda net, h: h + _rms_norm((net.one(h) @ net.two(h).T).tril() @ h),
        lambda net, h: h + (w := net.one(h).exp() @ net.two(h).exp().T) @ h / w.sum(-1, True),
    ],
)
def test_product_that_is_normalized_needs_none(wire):
    assert lead(check(wire)) == "pass"


def test_assignment_to_data_does_not_cut_the_trace():
    class Viewless(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            copy = torch.empty(1, dtype=x.dtype)
            copy.data = x.data
            return copy

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    report = check(lambda net, h: Viewless.apply(net.two(net.one(h).relu()).relu()))
    assert report.verdict == "pass", report
    assert report.evidence.tensors["two.weight"].multiplier["two"].exponent == 0


class RescaledMuon(torch.optim.Optimizer):
    """It gives every step the Frobenius norm of an orthogonal one, as nanochat's does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            left, values, right = torch.linalg.svd(weight.grad, full_matrices=False)
            step = left * (values > 1e-3 * values[0]) @ right
            weight -= self.param_groups[0]["lr"] * step * len(values) ** 0.5 / step.norm().clamp(1)


@pytest.mark.parametrize(("exponent", "found"), [(0, []), (-1, ["learning-rate"])])
def test_muon_of_a_fixed_norm_is_read_as_on_a_batch_of_full_rank(exponent, found):
    def optimizer(net):
        rest = [p for p in net.parameters() if p is not net.one.weight]
        hidden = {"params": [net.two.weight], "lr": 1e-3 / net.m}
        others = {"params": [p for p in rest if p is not net.two.weight]}
        muon = RescaledMuon([net.one.weight], 0.01 * net.m**exponent)
        return [muon, torch.optim.AdamW([hidden, others])]

    report = check(optimizer=optimizer, widths=[32, 64, 128])
    assert report.evidence.tensors["one.weight"].lr.exponent == pytest.approx(exponent, abs=0.01)
    assert causes(report) == found
