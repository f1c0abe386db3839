"""A backward pass of the model's own, and probes that a model cannot run."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mupkit
from mupkit.util.compat import innermost_mode
from tests.check.watch.helpers import judge_folder, observed
from tests.check.wired import Wired, check, groups, in_series, lead, linear, note
from tests.helpers import causes, every, largest, train
from zoo.builtin import WIDTHS
from zoo.plain import labelled, mlp


def _straight_through(net, h):
    inner = net.one(h).relu()
    return net.two(inner + ((inner * 4).round() / 4 - inner).detach()).relu()


def _louder_backward(net, h):
    result = in_series(net, h)
    return result.detach() + (result - result.detach()) * net.m


def _detached_branch(net, h):
    return h + net.two(net.one(h.detach()).relu())


@pytest.mark.parametrize(
    ("wire", "sgd"), every(3, product([_straight_through, _detached_branch], [False, True]))
)
def test_detach_is_a_note_and_the_doctor_reports_it(wire, sgd):
    report = check(wire, sgd=sgd)
    assert report.verdict == "pass", report
    assert "entry.weight" in note(report, "The gradients of")
    doctor = mupkit.doctor(partial(Wired, wire=wire), 32, data=labelled(8, 12))
    assert causes(doctor)[0] == "gradient"


def test_rescaled_gradient_is_a_fault_only_where_steps_scale_with_it():
    under_adam = check(_louder_backward)
    assert under_adam.verdict == "pass", under_adam
    assert largest(abs(share.exponent) for share in under_adam.shares) < 0.3
    under_sgd = check(_louder_backward, sgd=True)
    assert (causes(under_sgd), lead(under_sgd)) == (["gradient"], ("gradient", "two"))
    made_up_for = {"entry.weight": 0, "bias": 0, "one.weight": -1, "two.weight": -1}
    assert lead(check(_louder_backward, sgd=True, rates=made_up_for)) == "pass"


def test_rescaled_gradient_hides_no_other_fault():
    assert lead(check(_louder_backward, rates={"one.weight": 0})) == ("learning-rate", "one")


@pytest.mark.parametrize(("exponent", "found"), [(0.0, "pass"), (0.5, ("multiplier", "one"))])
def test_forward_constant_is_read_past_a_gradients_detour(exponent, found):
    def wire(net, h):
        inner = net.one(h)
        inner = (inner * net.m**exponent).detach() + 3 * (inner - inner.detach())
        return net.two(inner.tanh()).relu()

    assert lead(check(wire)) == found


def test_watched_loop_with_rescaled_gradients_is_inconclusive(tmp_path):
    for width in WIDTHS:
        torch.manual_seed(width)
        net = Wired(width, _louder_backward)
        with mupkit.observe(tmp_path, width):
            train(net, torch.optim.AdamW(groups(net)), labelled(64, 12))
    report = judge_folder(tmp_path)
    assert report.verdict == "inconclusive"
    assert "as unit scaling does" in report.doubts[0]


def test_watched_sgd_that_makes_up_for_rescaled_gradients_is_no_fault(tmp_path):
    def run(width, wire):
        net = Wired(width, wire)
        rates = {"entry.weight": 0, "bias": 0, "one.weight": -1, "two.weight": -1}
        train(net, torch.optim.SGD(groups(net, True, rates)), labelled(64, 12))

    report = observed(tmp_path / "rescaled", partial(run, wire=_louder_backward), seeds=1)
    assert report.verdict == "inconclusive", report
    assert "as unit scaling does" in report.doubts[0]
    plain = observed(tmp_path / "plain", partial(run, wire=in_series), seeds=1)
    assert causes(plain) == ["learning-rate"]


@pytest.mark.parametrize("error", every(3, [AssertionError, KeyError, NotImplementedError]))
def test_model_that_refuses_float64_is_still_checked(error):
    def wire(net, h):
        if h.dtype != torch.float32:
            raise error("float32 only")
        return in_series(net, h)

    report = check(wire)
    assert report.verdict == "pass", report
    assert f"the backward pass (in float64, {error.__name__}" in note(report, "Not examined")
    assert lead(check(wire, rates={"one.weight": 0})) == ("learning-rate", "one")


def test_optimizer_that_refuses_made_up_gradients_is_still_checked(tmp_path):
    class Wary(torch.optim.AdamW):
        def step(self, closure=None):
            assert self.param_groups[0]["params"][0].any(), "all weights are zero"
            return super().step(closure)

    report = check(optimizer=lambda net: Wary(groups(net)))
    assert report.verdict == "pass", report
    assert "its decay (AssertionError: all weights are zero" in note(report, "Not examined")

    def run(width):
        net = Wired(width)
        train(net, Wary(groups(net)), labelled(64, 12))

    watched = observed(tmp_path, run, seeds=1)
    assert watched.verdict == "pass", watched
    assert "all weights are zero" in note(watched, "Not examined")


def test_loss_that_takes_gradients_itself_is_checked():
    def penalized(net, batch):
        x = batch[0].clone().requires_grad_()
        logits = net(x)
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        return F.cross_entropy(logits, batch[1]) + 0.1 * slope.square().mean()

    assert lead(check(loss=penalized)) == "pass"
    assert lead(check(loss=penalized, rates={"one.weight": 0})) == ("learning-rate", "one")


def test_model_that_cannot_be_traced_is_judged_by_its_shares():
    def wire(net, h):
        if innermost_mode():
            raise OSError("no tracing")
        return in_series(net, h)

    report = check(wire)
    assert report.verdict == "inconclusive"
    assert "inits across widths (OSError: no tracing)" in note(report, "Not examined")
    assert lead(check(wire, rates={"one.weight": 0})) == ("learning-rate", "one")


def test_batch_of_the_wrong_shape_is_that_error():
    def keeping(net, h):
        net.kept = in_series(net, h)
        return net.kept

    for at in (0, 1, 3):
        data = labelled(64, 12)
        data[at] = torch.zeros(64, 11), data[at][1]
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            check(keeping, data=data)


class Circular(nn.Module):
    """It returns, and keeps, containers that hold themselves."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        self.kept = [self.body(x), {}]
        self.kept[1].update(list=self.kept, dict=self.kept[1])
        return self.kept


def test_containers_that_hold_themselves_are_safe(tmp_path):
    def wire(net, h):
        return net.two(net.one(h)[0].relu()).relu()

    assert lead(check(wire, lambda width: Circular(linear(width)))) == "pass"
    data = labelled(64, 12)
    assert mupkit.doctor(lambda width: Circular(mlp(width)), 32, data=data).verdict == "pass"
    for width in (32, 256):
        model = mupkit.parametrize(lambda width: Circular(mlp(width)), width, 32)
        optimizer = mupkit.make_optimizer(model)
        with mupkit.observe(tmp_path, width):
            train(model, optimizer, data)
    assert judge_folder(tmp_path).verdict == "pass"
