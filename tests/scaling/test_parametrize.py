import copy
import math
import pickle
import random
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import mupkit
from mupkit import MupkitError, parametrize, plan_of
from mupkit.engines.batches import logits_of
from mupkit.trace.attention import find_attention
from mupkit.trace.tape import record
from mupkit.trace.uses import find_uses
from tests.helpers import (
    TOKENS,
    check_patched,
    check_plain,
    differ,
    distance,
    every,
    named,
    perturb,
    python,
    seeded,
    train,
)
from zoo.builtin import neox
from zoo.megatron import Megatron
from zoo.plain import NanoGPT, StockEncoder, convnet, labelled, mlp

LANGUAGE_MODELS = {
    "untied": neox(),
    "tied": neox(no_weight_tying=False, pos_emb="learned"),
    "small_init": neox(init_method="small_init", output_layer_init_method="wang_init"),
    "more heads": neox(head_size=8, num_kv_heads=2, activation="swiglu", norm="rmsnorm"),
    "one kv head": neox(head_size=8, num_kv_heads=1),
    "nanogpt": NanoGPT,
    "nanogpt literal": partial(NanoGPT, style="literal"),
    "megatron": Megatron,
    "megatron flash": partial(Megatron, flash=True),
    "torch encoder": StockEncoder,
}
# The tests that read a multiplier, or a weight without one, need the two apart.
hooked = partial(parametrize, fold=False)
every_model = pytest.mark.parametrize("build", named(LANGUAGE_MODELS))
some_models = pytest.mark.parametrize("build", every(7, named(LANGUAGE_MODELS)))


def logits(model):
    return logits_of(model.eval()(TOKENS))


def attention_scale(model):
    tape = record(model, lambda: model(TOKENS))
    return next(iter(find_attention(tape, find_uses(tape)).values())).scale


@every_model
def test_base_width_is_the_plain_model_bit_for_bit(build):
    plain, after_plain = seeded(build, 32), torch.rand(1)
    patched, after_patched = seeded(parametrize, build, 32, 32), torch.rand(1)
    assert after_plain == after_patched
    assert torch.equal(logits(plain), logits(patched))
    train(plain, torch.optim.AdamW(plain.parameters(), lr=1e-2))
    train(patched, mupkit.make_optimizer(patched, "adamw", 1e-2))
    assert distance(plain, patched) == 0
    assert differ(logits(seeded(build, 64)), logits(seeded(parametrize, build, 64, 32)))


@some_models
def test_patched_model_passes_and_plain_one_fails(build):
    report = check_patched(build)
    assert report.verdict == "pass", report
    assert check_plain(build, widths=[32, 128], seeds=1).verdict == "fail"


@pytest.mark.parametrize("tied", every(2, [False, True]))
@pytest.mark.parametrize(
    ("kind", "plain", "lr"), [("adamw", torch.optim.AdamW, 2e-3), ("sgd", torch.optim.SGD, 0.05)]
)
def test_curves_are_flat(kind, plain, lr, tied):
    def slopes(report):
        rows = report.frame[
            (report.frame["t"] == 4) & ~report.frame["kind"].isin(["attention logits"])
        ]
        l1 = rows.groupby(["module", "width"])["l1"].mean().unstack()
        return (l1[256] / l1[32]).map(math.log) / math.log(8)

    build = neox(no_weight_tying=not tied)
    good = check_patched(build, kind, lr, quick=False, options={"fold": False})
    bad = check_plain(build, plain, lr, quick=False)
    assert (good.verdict, bad.verdict) == ("pass", "fail")
    assert slopes(good).max(skipna=False) < 0.2
    assert slopes(good).drop(["embed_out", "(model)"]).min(skipna=False) > -0.2
    assert slopes(bad).max() > 0.8


@pytest.mark.parametrize(
    ("build", "shape"),
    [(mlp, (64, 12)), (convnet, (16, 3, 8, 8)), (partial(mlp, inner=48), (64, 12))],
)
def test_models_without_tokens(build, shape):
    report = check_patched(build, data=labelled(*shape))
    assert report.verdict == "pass", report
    assert check_plain(build, data=labelled(*shape)).verdict == "fail"


@pytest.mark.parametrize("method", ["normal", "small_init", "xavier_normal", "orthogonal"])
@pytest.mark.parametrize(("width", "base"), [(512, 32), (32, 128)])
def test_init_follows_the_table_whatever_the_model_does(method, width, base):
    build = neox(init_method=method, num_layers=1)
    tuned, patched = build(base).state_dict(), hooked(build, width, base).state_dict()
    hidden = "layers.0.mlp.dense_h_to_4h.weight"
    for name, exponent in {"embed_in.weight": 0, "embed_out.weight": 0, hidden: -0.5}.items():
        ratio = float(patched[name].std() / tuned[name].std())
        assert ratio == pytest.approx((width / base) ** exponent, rel=0.06), name
    assert torch.equal(patched["final_layer_norm.weight"], torch.ones(width))


def test_five_random_numbers_are_rescaled_exactly():
    plain, patched = seeded(mlp, 64), seeded(parametrize, mlp, 64, 32)
    torch.testing.assert_close(patched[-1].bias, plain[-1].bias * 2**0.5)


@every_model
def test_attention_scale_is_the_base_scale_over_the_head_size(build):
    fixed_heads = getattr(build, "head_size", None)
    expected = attention_scale(build(32)) / (1 if fixed_heads else 4)
    assert attention_scale(hooked(build, 128, 32)) == pytest.approx(expected, rel=1e-4)
    assert fixed_heads or attention_scale(build(128)) == pytest.approx(2 * expected, rel=1e-4)


@some_models
@pytest.mark.parametrize("width", [32, 128])
def test_each_constant_moves_its_quantity_by_exactly_ten(build, width):
    def make(**constant):
        return seeded(hooked, build, width, 32, **constant)

    def table(model):
        return next(m for m in model.modules() if isinstance(m, nn.Embedding))

    plain = make()
    torch.testing.assert_close(
        logits(make(output_mult=10)), 10 * logits(plain), atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(table(make(embedding_mult=10))(TOKENS), 10 * table(plain)(TOKENS))
    torch.testing.assert_close(table(make(init_scale=10)).weight, 10 * table(plain).weight)
    assert attention_scale(make(attention_mult=10)) == pytest.approx(10 * attention_scale(plain))


@every_model
def test_zero_query_clears_the_queries_and_no_more(build):
    model = parametrize(build, 128, 32, zero_query=True)
    tape = record(model, lambda: model(TOKENS))
    for site in find_attention(tape, find_uses(tape)).values():
        assert not site.query.value.tensor.any()
        assert site.key.value.tensor.all()


def test_zero_readout():
    assert not logits(parametrize(neox(), 64, 32, zero_readout=True)).any()
    report = check_patched(neox(), options={"zero_readout": True, "zero_query": True})
    assert report.verdict == "pass", report
    with pytest.raises(MupkitError, match="tied"):
        parametrize(LANGUAGE_MODELS["tied"], 64, 32, zero_readout=True)


@every_model
def test_export_gives_the_same_logits(build):
    constants = {"embedding_mult": 3.0, "attention_mult": 2.0, "output_mult": 0.5}
    model, plain = perturb(hooked(build, 96, 32, **constants)), build(96)
    plain.load_state_dict(mupkit.export_state_dict(model))
    torch.testing.assert_close(logits(plain), logits(model), atol=2e-5, rtol=1e-4)
    plain.load_state_dict(model.state_dict())
    assert differ(logits(plain), logits(model), by=1e-2)


@some_models
def test_patch_survives_copies_casts_and_meta(build):
    model = perturb(hooked(build, 96, 32))
    with torch.device("meta"):
        hollow = hooked(build, 96, 32)
    hollow.load_state_dict(model.state_dict(), assign=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), hollow):
        torch.testing.assert_close(logits(twin), logits(model))
    double = copy.deepcopy(model).double()
    if not isinstance(model, Megatron):  # it makes a float32 buffer of its own
        torch.testing.assert_close(logits(double).float(), logits(model), atol=1e-4, rtol=1e-4)


def test_meta_build_is_initialized_later():
    with torch.device("meta"):
        model = parametrize(neox(), 128, 32)
    model.to_empty(device="cpu").init_weights()
    weight = model.layers[0].mlp.dense_h_to_4h.weight.detach()
    assert float(weight.std()) == pytest.approx(0.02, rel=0.03)
    with pytest.warns(mupkit.MupkitWarning, match="rescale_init"):
        mupkit.make_optimizer(model)
    for _ in range(2):
        mupkit.rescale_init(model)
        assert float(weight.std()) == pytest.approx(0.01, rel=0.03)


@pytest.mark.parametrize("build", every(4, [neox(), NanoGPT, Megatron, StockEncoder]))
def test_compiles_as_one_graph(build):
    model = hooked(build, 64, 32)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(compiled), logits(model))
    assert len(mupkit.param_groups(compiled)) == len(mupkit.param_groups(model))


def test_activation_checkpointing_changes_no_step():
    models = [seeded(parametrize, neox(), 64, 32, depth=3, base_depth=2) for _ in range(2)]
    models[1].checkpoint_activations = True
    assert distance(*(train(m, mupkit.make_optimizer(m, "sgd", 0.1)) for m in models)) == 0


@pytest.mark.parametrize("name", ["untied", "tied", "nanogpt literal", "torch encoder"])
def test_per_sample_gradients_equal_a_loop(name):
    model = hooked(LANGUAGE_MODELS[name], 64, 32, embedding_mult=2.0)
    weights = {key: value.detach() for key, value in model.named_parameters()}
    masks = torch.arange(12) >= torch.tensor([[0], [5]])

    def loss(weights, tokens, mask):
        inputs = (tokens[None], mask[None]) if "tied" in name else (tokens[None],)
        output = logits_of(torch.func.functional_call(model, weights, inputs))[0]
        return (nn.functional.cross_entropy(output, tokens, reduction="none") * mask).sum()

    together = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, TOKENS, masks)
    for row in range(2):
        alone = torch.func.grad(loss)(weights, TOKENS[row], masks[row])
        torch.testing.assert_close(
            {k: v[row] for k, v in together.items()}, alone, atol=1e-4, rtol=1e-3
        )


@pytest.mark.slow
def test_resumes_in_a_new_process(tmp_path):
    model = parametrize(neox(), 64, 32, output_mult=2.0)
    optimizer = mupkit.make_optimizer(model, "adamw", 1e-2)
    train(model, optimizer)
    plan_of(model).save(tmp_path / "plan.json")
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "state.pt")
    script = """
import torch, mupkit
from zoo.builtin import neox
from tests.helpers import train
model = mupkit.apply_plan(neox()(64), "plan.json")
optimizer = mupkit.make_optimizer(model, "adamw", 1e-2)
weights, state = torch.load("state.pt")
model.load_state_dict(weights), optimizer.load_state_dict(state)
torch.save(train(model, optimizer).state_dict(), "next.pt")
"""
    python("-c", script, cwd=tmp_path, check=True)
    assert distance(train(model, optimizer), torch.load(tmp_path / "next.pt")) == 0


def test_patching_twice_is_refused():
    model = parametrize(mlp, 64, 32)
    with pytest.raises(MupkitError, match="already in muP"):
        parametrize(lambda width: parametrize(mlp, width, 32), 64, 32)
    with pytest.raises(MupkitError, match="already in muP"):
        mupkit.apply_plan(model, plan_of(model))
    with pytest.raises(MupkitError, match="does not fit"):
        mupkit.apply_plan(mlp(128), plan_of(model))


def test_plan_says_which_dimension_stayed_fixed():
    plan = plan_of(parametrize(partial(mlp, inner=48), 128, 32))
    up = plan.tensors["2.weight"]
    assert (up.role, up.m_in, up.m_out) == ("latent", 4, 1)
    assert "The output dimension of 2.weight stays fixed." in plan.notes
    assert [m.module for m in plan.multipliers] == ["6", "2"]


def test_base_of_another_depth():
    with pytest.warns(mupkit.MupkitWarning, match="blocks in layers change with the width"):
        model = hooked(lambda width: neox()(width, width // 32), 96, 32)
    assert [layer.attention.scaling for layer in model.layers] == pytest.approx([8**0.5 / 24] * 3)


def test_attention_that_cannot_be_scaled_is_an_error():
    build = partial(NanoGPT, style="linear")
    with pytest.raises(MupkitError, match=r"attn 1/d attention.*keep_attention=\['attn'\]"):
        parametrize(build, 64, 32)
    plan = plan_of(parametrize(build, 64, 32, keep_attention=["attn"]))
    assert [m.reason for m in plan.multipliers] == ["readout"]


def test_tensor_that_cannot_be_classified_is_an_error():
    def build(width):
        model = mlp(width)
        model.spare = nn.Parameter(torch.randn(7, width))
        return model

    with pytest.raises(MupkitError, match=r"spare.*roles=\{'spare'"):
        parametrize(build, 64, 32)
    assert plan_of(parametrize(build, 64, 32, roles={"spare": "input"})).tensors["spare"].m_out == 2
    with pytest.raises(MupkitError, match="matches nothing"):
        parametrize(build, 64, 32, roles={"sparre": "input"})


def test_model_with_an_unusual_input_asks_for_an_example():
    class Keyed(NanoGPT):
        def forward(self, *, text):
            return super().forward(text)

    with pytest.raises(MupkitError, match="example="):
        parametrize(Keyed, 64, 32)
    assert len(plan_of(parametrize(Keyed, 64, 32, example={"text": TOKENS})).multipliers) == 2


@pytest.mark.parametrize(
    "options", [{"width": -4}, {"base_width": 0}, {"output_mult": math.nan}, {"depth": 2}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(MupkitError, match=next(iter(options))):
        parametrize(mlp, **{"width": 64, "base_width": 32} | options)


@pytest.mark.parametrize("width", [32, 128])
@pytest.mark.parametrize(("build", "options"), [(mlp, {}), (NanoGPT, {"zero_query": True})])
def test_second_rescale_changes_nothing(build, options, width):
    model = parametrize(build, width, 32, init_scale=3.0, **options)
    once = copy.deepcopy(model)
    mupkit.rescale_init(model)
    assert distance(model, once) == 0


def test_layer_that_was_initialized_again_is_rescaled_again():
    model = parametrize(mlp, 32, 32, init_scale=3.0)
    first, hidden = (model[layer].weight.detach().clone() for layer in (0, 2))
    model[2].reset_parameters()
    mupkit.rescale_init(model)
    assert torch.equal(model[0].weight, first)
    assert model[2].weight.std().item() == pytest.approx(hidden.std().item(), rel=0.1)


def test_one_pattern_may_be_a_string():
    plan = plan_of(parametrize(partial(NanoGPT, style="linear"), 64, 32, keep_attention="attn"))
    assert [m.reason for m in plan.multipliers] == ["readout"]


def test_python_and_numpy_streams_advance_as_for_one_plain_build():
    def build(width):
        random.random(), np.random.rand()
        return mlp(width)

    def draws_after(make):
        random.seed(0), np.random.seed(0)
        make()
        return random.random(), np.random.rand()

    assert draws_after(lambda: parametrize(build, 128, 32)) == draws_after(lambda: build(128))


def test_export_folds_the_right_layer_of_an_expert_that_the_example_missed():
    class Experts(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.choice = 0
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
                for _ in range(2)
            )

        def forward(self, x):
            return self.experts[self.choice](x)

    def build(width):
        return nn.Sequential(
            OrderedDict(
                first=nn.Linear(12, width), mixture=Experts(width), last=nn.Linear(width, 5)
            )
        )

    model, plain, x = (
        hooked(build, 64, 32, multipliers={"mixture": 3.0}),
        build(64),
        torch.randn(4, 12),
    )
    plain.load_state_dict(mupkit.export_state_dict(model))
    model[1].choice = plain[1].choice = 1
    torch.testing.assert_close(plain(x), model(x))


@pytest.mark.parametrize(
    ("constant", "roles"),
    [
        ("attention_mult", {}),
        ("embedding_mult", {"0.weight": "vector"}),
        ("output_mult", {"6.weight": "hidden"}),
    ],
)
def test_constant_with_nothing_to_scale_is_refused(constant, roles):
    with pytest.raises(MupkitError, match=rf"^{constant} .* none was found\.$"):
        parametrize(mlp, 64, 32, roles=roles, **{constant: 2.0})
