"""Growing mixtures, query-key norms without a gain, learned states and the embedding's rate."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mupkit
from mupkit import MupkitError, MupkitWarning, parametrize, plan_of
from tests.helpers import (
    TOKENS,
    causes,
    change_exponent,
    check_patched,
    check_plain,
    differ,
    every,
    seeded,
)
from zoo.builtin import WIDTHS, neox, text_batches
from zoo.plain import NanoGPT, labelled, mlp

DATA = labelled(64, 12)


class Mixture(nn.Module):
    """The count of experts grows with the width. Each row goes to `active(count)` of them."""

    def __init__(self, width, fused, active=lambda count: 2, inner=None, gate=torch.sigmoid):
        super().__init__()
        count, inner, self.gate = width // 16, inner or width, gate
        self.active, self.first = active(count), nn.Linear(12, width)
        self.router, self.head = nn.Linear(width, count, bias=False), nn.Linear(width, 5)
        self.experts = None
        if fused:
            self.up = nn.Parameter(torch.randn(count, width, inner) / width**0.5)
            self.bias = nn.Parameter(torch.zeros(count, inner))
            self.down = nn.Parameter(torch.randn(count, inner, width) / inner**0.5)
        else:
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, width))
                for _ in range(count)
            )

    def mixed(self, x):
        x = F.relu(self.first(x))
        scores = self.gate(self.router(x))
        top, chosen = scores.topk(self.active)
        weights = torch.zeros_like(scores).scatter(-1, chosen, top / top.sum(-1, keepdim=True))
        if self.experts is None:
            inner = F.relu(torch.einsum("...i,eio->...eo", x, self.up) + self.bias)
            results = torch.einsum("...ei,eio->...eo", inner, self.down)
        else:
            results = torch.stack([expert(x) for expert in self.experts], -2)
        return x + (results * weights[..., None]).sum(-2)

    def forward(self, x):
        return self.head(self.mixed(x))


@pytest.mark.filterwarnings("error::mupkit.MupkitWarning")
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("kind", "lr", "options"),
    every(
        3,
        [
            ("adamw", 2e-3, {}),
            ("adamw", 2e-3, {"inner": 16, "gate": partial(torch.softmax, dim=-1)}),
            ("sgd", 0.05, {"active": lambda count: max(2, count // 2)}),
        ],
    ),
)
def test_mixture_with_more_experts_passes_and_the_plain_one_fails(fused, kind, lr, options):
    build = partial(Mixture, fused=fused, **options)
    report = check_patched(build, kind, lr, data=DATA)
    assert report.verdict == "pass", report
    assert check_plain(build, widths=WIDTHS[:3], data=DATA, seeds=1).verdict == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
def test_experts_get_the_same_factors_whether_fused_or_not(fused):
    build = partial(Mixture, fused=fused, active=lambda count: count // 2)
    with torch.device("meta"):
        plan = plan_of(parametrize(build, 256, 32))
    name = "up" if fused else "experts.15.0.weight"
    assert [plan.factor(name, q) for q in ("adam", "eps", "sgd", "muon")] == pytest.approx(
        [1 / 8, 1 / 64, 8, 1]
    )

    def growth(base_width):
        patched = lambda width: parametrize(build, width, base_width or width)  # noqa: E731
        return change_exponent(patched, lambda model: model.mixed(DATA[0][0]), DATA[0])

    assert abs(growth(32)) < 0.25 < growth(None)


@pytest.mark.parametrize("gate", [torch.sigmoid, partial(torch.softmax, dim=-1)])
def test_router_of_a_fixed_count_is_a_readout(gate):
    def build(width):
        model = Mixture(64, fused=True, gate=gate)
        model.first, model.head = nn.Linear(12, width), nn.Linear(width, 5)
        model.router = nn.Linear(width, 4, bias=False)
        model.up = nn.Parameter(torch.randn(4, width, 64) / width**0.5)
        model.down = nn.Parameter(torch.randn(4, 64, width) / 8)
        return model

    plan = plan_of(parametrize(build, 128, 32))
    assert [(m.reason, m.factor) for m in plan.multipliers] == [("readout", 0.25), ("router", 0.25)]


class NormedAttention(nn.Module):
    """Queries and keys have a norm without a gain. `style` is how their product is written."""

    def __init__(self, width, style, temperature=1.0):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm, self.style = nn.RMSNorm(width // 4, elementwise_affine=False), style
        self.temperature = temperature

    def forward(self, x):
        q, k, v = (p.unflatten(-1, (4, -1)).transpose(1, 2) for p in self.qkv(x).chunk(3, -1))
        q, k, scale = self.norm(q), self.norm(k), q.shape[-1] ** -0.5 / self.temperature
        if self.style == "fused":
            mixed = F.scaled_dot_product_attention(query=q, key=k, value=v, scale=scale)
        else:
            scores = q @ k.mT if self.style == "matmul" else torch.einsum("bhqd,bhkd->bhqk", q, k)
            mixed = (scores * scale + torch.arange(x.shape[1]) / 8).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


def normed(width, style="fused", **options):
    model = NanoGPT(width)
    model.attn = NormedAttention(width, style, **options)
    return model


@pytest.mark.filterwarnings("ignore:This model will not export")
@pytest.mark.parametrize("style", every(3, ["fused", "matmul", "einsum"]))
def test_scores_after_a_norm_without_a_gain_take_the_multiplier(style):
    model = parametrize(partial(normed, style=style), 128, 32, attention_mult=3.0)
    x, by_hand = torch.randn(2, 9, 128), NormedAttention(128, style, temperature=2 / 3)
    by_hand.load_state_dict(model.attn.state_dict())
    torch.testing.assert_close(copy.deepcopy(model).attn(x), by_hand(x))
    with pytest.raises(RuntimeError):
        model.attn(x[..., :5])
    assert not torch.overrides.has_torch_function((x,))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(TOKENS)[0], model(TOKENS)[0])
    by_hand.temperature = 1.0
    assert differ(model.attn(x), by_hand(x), by=1e-3)


def test_heads_may_grow_behind_a_norm_without_a_gain():
    with pytest.warns(MupkitWarning, match="will not export"):
        assert check_patched(normed).verdict == "pass"
    kept = check_patched(normed, options={"keep_attention": "attn"}, seeds=1)
    assert causes(kept) == ["attention-scale"]


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)
        self.hidden, self.cell = (nn.Parameter(torch.zeros(2, 1, width)) for _ in range(2))

    def forward(self, tokens):
        state = self.hidden.repeat(1, len(tokens), 1), self.cell.expand(-1, len(tokens), -1)
        return self.head(self.lstm(self.embed(tokens), state)[0])


def test_lstms_learned_state_is_a_vector():
    tensors = plan_of(parametrize(Recurrent, 64, 32)).tensors
    assert (tensors["hidden"].role, tensors["cell"].role) == ("vector", "vector")
    assert check_patched(Recurrent, data=text_batches(4, 8)).verdict == "pass"
    wrong = check_patched(Recurrent, data=text_batches(4, 8), options={"roles": {"cell": "hidden"}})
    assert "learning-rate" in causes(wrong)


def test_embedding_lr_exponent_slows_the_embedding_alone():
    def first_steps(exponent):
        model = seeded(parametrize, neox(), 128, 32, embedding_lr_exponent=exponent)
        before = copy.deepcopy(model.state_dict())
        optimizer = mupkit.make_optimizer(model, "adamw", 0.01, weight_decay=0.0)
        model(TOKENS).square().mean().backward()
        optimizer.step()
        names = "embed_in.weight", "embed_out.weight"
        return [(model.get_parameter(n) - before[n]).abs().max().item() for n in names]

    assert first_steps(0) == pytest.approx([0.01, 0.01 / 4], rel=1e-2)
    assert first_steps(-0.5) == pytest.approx([0.005, 0.01 / 4], rel=1e-2)
    with pytest.warns(MupkitWarning, match="readout too"):
        parametrize(NanoGPT, 64, 32, embedding_lr_exponent=-0.5)
    with pytest.raises(MupkitError, match="needs an embedding"):
        parametrize(mlp, 64, 32, embedding_lr_exponent=-0.5)
