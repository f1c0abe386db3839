"""Noisy evidence gives way to exact evidence, and thin evidence is added to."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mupkit
from mupkit.check.diagnose.verdict import diagnose
from tests.check.diagnose.synthetic import ladder
from tests.check.wired import check, in_series, lead, linear, note
from tests.helpers import causes, check_patched_in_full, check_plain_in_full, every
from zoo.builtin import WIDTHS
from zoo.plain import labelled


def _with_scalar(width):
    layer = linear(width)
    layer.knob = nn.Parameter(torch.tensor([0.7]))
    return layer


@pytest.mark.parametrize("seeds", every(3, [[0, 1, 2], [3, 4, 5], [6, 7, 8]]))
def test_gradient_at_the_level_of_rounding_has_no_share(seeds):
    def wire(net, h):
        return in_series(net, F.rms_norm(net.one.knob * F.rms_norm(h, [net.width]), [net.width]))

    report = check(wire, _with_scalar, seeds=seeds)
    assert report.verdict == "pass", report
    assert "one.knob" in note(report, "Judged by its constants")
    assert "one.knob" not in [share.tensor for share in report.shares]


@pytest.mark.parametrize("sgd", every(2, [False, True]))
def test_learned_temperature_passes_and_its_wrong_lr_does_not(sgd):
    def wire(net, h):
        return in_series(net, h) * net.one.knob.exp()

    assert lead(check(wire, _with_scalar, sgd=sgd, seeds=3)) == "pass"
    assert lead(check(wire, _with_scalar, sgd=sgd, rates={"knob": 2})) == ("learning-rate", "one")


@pytest.mark.slow
def test_state_space_models_small_vectors_do_not_make_it_inconclusive():
    import transformers

    def build(width):
        sizes = {"num_heads": width // 8, "head_dim": 16, "state_size": 4, "chunk_size": 16}
        config = transformers.Mamba2Config(
            vocab_size=256, hidden_size=width, num_hidden_layers=1, n_groups=1, **sizes
        )
        return transformers.Mamba2ForCausalLM(config)

    assert check_patched_in_full(build, widths=[32, 64, 128], seeds=3).verdict == "pass"
    assert check_plain_in_full(build, widths=[32, 64], seeds=1).verdict == "fail"


def _with_experts(records, exponents):
    """Add copies of the hidden layer, whose shares go as these powers of the width."""
    changed = []
    for record in records:
        tensors, updates = dict(record.structure.tensors), dict(record.updates)
        update = updates["hidden.weight"]
        for index, exponent in enumerate(exponents):
            share = update.share * (record.width / 32) ** exponent
            tensors[f"experts.{index}.weight"] = tensors["hidden.weight"]
            updates[f"experts.{index}.weight"] = replace(update, share=share)
        structure = replace(record.structure, tensors=tensors)
        changed.append(replace(record, structure=structure, updates=updates))
    return changed


def test_one_expert_does_not_decide_and_all_of_them_do():
    one = diagnose(_with_experts(ladder(), [0, 0, 0.9, 0]))
    assert (one.findings, one.doubts) == ([], [])
    assert any("experts.2.weight lies outside its band" in line for line in one.notes)
    assert causes(diagnose(_with_experts(ladder(), [0.9] * 4))) == ["multiplier"]


class Mixture(nn.Module):
    """So many experts that some get no token, and other ones at each width."""

    def __init__(self, width, chosen):
        super().__init__()
        self.chosen, self.router = chosen, nn.Linear(width, 24, bias=False)
        self.experts = nn.ModuleList(linear(width) for _ in range(24))

    def forward(self, x):
        weights, picks = self.router(x).softmax(-1).topk(self.chosen)
        weights, result = weights / weights.sum(-1, keepdim=True), x
        for index in picks.unique().tolist():
            rows, ranks = (picks == index).nonzero(as_tuple=True)
            result = result.index_add(
                0, rows, self.experts[index](x[rows]) * weights[rows, ranks, None]
            )
        return result


@pytest.mark.parametrize("chosen", every(2, [1, 2]))
def test_experts_that_few_tokens_reach_pass_and_their_wrong_lr_does_not(chosen):
    report = check(
        one=lambda width: Mixture(width, chosen), rates={"router.weight": -1}, widths=[64, 256]
    )
    assert report.verdict == "pass", report
    rates = {"router.weight": -1} | {f"experts.{index}.weight": 0 for index in range(24)}
    wrong = check(one=lambda width: Mixture(width, chosen), rates=rates, widths=[64, 256], seeds=1)
    assert causes(wrong) == ["learning-rate"]


@pytest.mark.slow
def test_eps_behind_zeros_is_not_blamed_on_the_learning_rate():
    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.table, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
            self.q, self.k, self.v = (linear(width) for _ in range(3))

        def forward(self, tokens):
            h = self.table(tokens)
            heads = (f(h).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
            return self.head(h + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    def with_eps(eps):
        return mupkit.coord_check(
            lambda width: mupkit.parametrize(Net, width, 32, zero_readout=True, zero_query=True),
            WIDTHS,
            data=[(x, x) for x in torch.arange(512).view(4, 4, 32) * 37 % 256],
            optimizer=lambda model: mupkit.make_optimizer(model, eps=eps, scale_eps=False),
        )

    usual = with_eps(1e-8)
    assert usual.verdict == "pass", usual
    assert causes(with_eps(1e-3)) == ["epsilon"]


class Chain(nn.Module):
    """Each layer starts at zero, and so gets its first gradient a step after the next one."""

    def __init__(self, width):
        super().__init__()
        self.m, self.entry = width / 32, nn.Linear(12, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.exit = nn.Linear(width, 5)
        for layer in [*self.layers, self.exit]:
            nn.init.zeros_(layer.weight)

    def forward(self, x):
        h = self.entry(x)
        for layer in self.layers:
            h = (layer(h) + 0.5).tanh()
        return self.exit(h / self.m)


def _check_chain(**options):
    def optimizer(net):
        hidden = [layer.weight for layer in net.layers]
        rest = [p for p in net.parameters() if all(p is not matrix for matrix in hidden)]
        listed = [{"params": hidden, "lr": 0.02 / net.m}, {"params": rest}]
        return torch.optim.Adam(listed, 0.02, eps=1e-16)

    options = {"data": labelled(64, 12), "optimizer": optimizer} | options
    return mupkit.coord_check(Chain, WIDTHS, **options)


def test_steps_are_added_unless_the_user_gave_them():
    batches = itertools.cycle(labelled(64, 12))
    report = _check_chain(data=batches)
    assert (report.verdict, report.settings["steps"]) == ("pass", 8), report
    assert "3 seeds and 8 steps, of a budget of 9 and 8" in report.notes[0]
    given = _check_chain(steps=4)
    assert (given.verdict, given.settings["steps"]) == ("inconclusive", 4)


def _unsteady(width):
    """A layer that nothing can read, with a gain that each seed draws from a wide range."""
    layer = linear(width)
    layer.register_buffer("gain", torch.randn(()).mul(1.5).exp() / 30)
    layer.table = nn.Parameter(torch.randn(width, 4))
    return layer


def test_seeds_are_added_within_the_budget_and_no_run_is_repeated():
    def wire(net, h):
        unread = torch.maximum(h[..., None], net.one.table).mean(-1)
        return in_series(net, h) + net.one.gain * unread

    runs = []
    report = check(wire, _unsteady, widths=[32, 64], progress=lambda *run: runs.append(run))
    assert report.settings["seeds"] == list(range(9)), report.shares
    assert sorted(runs) == list(itertools.product([32, 64], range(9)))
    assert "9 seeds and 4 steps" in report.notes[0]
    given = check(wire, _unsteady, widths=[32, 64], seeds=3)
    assert (given.verdict, given.settings["seeds"]) == ("inconclusive", [0, 1, 2])


def test_clear_check_takes_no_more_batches_or_seeds():
    batches = iter(labelled(64, 12) * 2)
    report = check(data=batches)
    assert (report.settings["seeds"], report.settings["steps"]) == ([0, 1, 2], 4)
    assert len(list(batches)) == 4
