"""A step is taken apart into its decay, its clipping and its learning rate."""

import pytest
import torch
from torch.nn import functional as F

import mupkit
from mupkit.check.judge import judge_watched
from mupkit.check.record_files import load_records
from mupkit.engines import Engine
from tests.check.watch.helpers import observed
from tests.check.watch.loops import Container
from tests.check.wired import Wired, check, groups, lead, note
from tests.helpers import causes, seeded, train
from zoo import cases, wide_runs
from zoo.models import MLP, Dials
from zoo.optimizers import SHAPE_FACTORS, Dion, Muon
from zoo.plain import labelled, mlp


def decayed(fraction, rates=None):
    """AdamW whose decay takes this fraction in a step, at every width."""

    def make(net):
        listed = groups(net, rates=rates)
        return torch.optim.AdamW([g | {"weight_decay": fraction / g["lr"]} for g in listed])

    return make


def test_large_decay_is_not_read_as_a_rate():
    report = check(optimizer=decayed(0.05), seeds=1)
    assert report.verdict == "pass", report
    fits = report.evidence.tensors["one.weight"]
    assert fits.lr.exponent == pytest.approx(-1, abs=0.01)
    assert fits.decay.exponent == pytest.approx(0, abs=0.01)
    assert fits.eps.exponent == pytest.approx(0, abs=1e-9)
    at_256 = fits.settings[256]
    assert (at_256.lr, at_256.eps) == (2e-3 / 8, 1e-8)
    assert (at_256.decay, at_256.weight_decay) == pytest.approx((0.05, 200), rel=1e-3)


def test_large_decay_hides_no_rate_that_is_too_low():
    report = check(optimizer=decayed(0.05, {"one.weight": -1.5}), seeds=1)
    assert causes(report) == ["learning-rate"]
    assert report.findings[0].corrections == (("one.weight", 0.5),)


class IndependentDecay(torch.optim.Adam):
    """Its decay is no multiple of the lr, and has a key of its own."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            torch._foreach_mul_(group["params"], 1 - group["shrink"])
        super().step()


@pytest.mark.parametrize(("exponent", "found"), [(0, []), (1, ["weight-decay"])])
def test_decay_is_measured_whatever_the_groups_call_it(exponent, found):
    def make(net):
        return IndependentDecay([g | {"shrink": 1e-3 * net.m**exponent} for g in groups(net)])

    assert causes(check(optimizer=make, seeds=1)) == found


def test_decay_is_no_part_of_muons_spectral_norm():
    def make(net):
        return beside_adamw(net, lambda p: Muon(p, lr=2e-3, weight_decay=4 * net.m))

    report = check(optimizer=make, widths=[32, 128], seeds=1)
    assert causes(report) == ["weight-decay"]
    assert report.evidence.tensors["one.weight"].lr.exponent == pytest.approx(0, abs=0.05)


def beside_adamw(net, make):
    """`make` builds the optimizer of the hidden matrices."""
    hidden = [net.one.weight, net.two.weight]
    rest = [g for g in groups(net) if all(g["params"][0] is not p for p in hidden)]
    return [make(hidden), torch.optim.AdamW(rest)]


@pytest.mark.parametrize(("shaped", "found"), [(False, []), (True, ["weight-decay"])])
def test_shape_factor_on_a_decay_too_small_to_show_is_counted(shaped, found, tmp_path):
    def make(net):
        root, factor = net.m**0.5, SHAPE_FACTORS["rms"]
        return beside_adamw(net, lambda p: Muon(p, 2e-3 / root, 0.01 * root, factor, shaped))

    def run(width):
        net = Wired(width)
        train(net, Container(make(net)), labelled(64, 12))

    assert causes(check(optimizer=make, widths=[32, 128], seeds=1)) == found
    assert causes(observed(tmp_path, run, (32, 128), 1)) == found


@pytest.mark.parametrize("rank_exponent", [0, 1])
@pytest.mark.parametrize(("exponent", "found"), [(0, []), (-0.5, ["learning-rate"])])
def test_dions_rate_is_read_whatever_its_rank(rank_exponent, exponent, found):
    def make(net):
        fraction = 0.25 * net.m ** (rank_exponent - 1)
        return beside_adamw(net, lambda p: Dion(p, 2e-3 * net.m**exponent, fraction))

    report = check(optimizer=make, seeds=1)
    assert (causes(report), report.doubts) == (found, []), report


class AlongTheGradient(torch.optim.Optimizer):
    """Steps by the gradient over its RMS, or else clips all gradients to a norm of 1."""

    def __init__(self, params, normalized):
        super().__init__(params, {})
        self.normalized = normalized

    @torch.no_grad()
    def step(self):
        weights = {p: group["lr"] for group in self.param_groups for p in group["params"]}
        norm = torch.nn.utils.get_total_norm([p.grad for p in weights]).clamp_min(1)
        for p, lr in weights.items():
            p -= lr * p.grad / (p.grad.square().mean().sqrt() + 1e-30 if self.normalized else norm)


@pytest.mark.parametrize(("normalized", "kind"), [(True, "normalized"), (False, "sgd")])
def test_step_of_fixed_rms_takes_adams_rule_and_a_clipped_one_sgds(normalized, kind):
    def verdict(sgd):
        return check(optimizer=lambda net: AlongTheGradient(groups(net, sgd), normalized), seeds=2)

    right = verdict(sgd=not normalized)
    assert right.verdict == "pass", right
    assert right.evidence.tensors["one.bias"].update_model == kind
    assert causes(verdict(sgd=normalized)) == ["learning-rate"]


def in_the_weight(optimizer):
    return Dials(**cases.TABLE_3, rate={"readout": -1}, optimizer=optimizer)


def clipped(dials, **options):
    return cases.check(MLP, dials, engine=Engine(clip=0.05), seeds=2, **options)


def test_clipping_that_will_shrink_sgds_steps_is_a_note_and_fails_at_the_target():
    dials = in_the_weight("sgd")
    assert "last.weight grows" in note(clipped(dials), "Clipping depends on the width")
    report = clipped(dials, target_width=2048)
    assert lead(report) == ("clipping", "last")
    row = next(row for row in report.projections if row.quantity == "clipping")
    real = wide_runs.clipping_factor(seeded(MLP, 2048, dials), 0.05)
    assert row.target == pytest.approx(real, rel=0.25)
    assert row.widest > 1.5 * real


def test_clipping_is_no_fault_under_adam_or_with_the_multiplier_in_the_forward_pass():
    under_adam = clipped(in_the_weight("adamw"), target_width=8192)
    assert lead(under_adam) == "pass"
    assert "ignore it" in note(under_adam, "Clipping depends on the width")
    assert lead(clipped(Dials(optimizer="sgd"), target_width=8192)) == "pass"


@pytest.mark.filterwarnings("ignore::mupkit.MupkitWarning")
@pytest.mark.parametrize(("weighted", "found"), [(False, ["clipping"]), (True, [])])
def test_advice_on_clipping_a_folded_model_works(weighted, found, tmp_path):
    for width in (32, 64, 128):
        with mupkit.observe(tmp_path, width, seed=0):
            model = seeded(mupkit.parametrize, mlp, width, 32)
            optimizer = mupkit.make_optimizer(model, "sgd", 0.1, weight_decay=0.0)
            for x, y in labelled(64, 12):
                F.cross_entropy(model(x), y).backward()
                if weighted:
                    mupkit.clip_grad_norm_(model, 0.05)
                else:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
    judged = judge_watched(load_records(tmp_path), ["width"], target_width=8192)
    assert causes(judged.report) == found
