"""What happens to a patched model afterwards either works or raises."""

import copy
import gc
import warnings
import weakref
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mupkit
from mupkit import MupkitError, parametrize
from tests.helpers import (
    TOKENS,
    change_exponent,
    check_patched,
    differ,
    every,
    hf,
    perturb,
    seeded,
    train,
)
from zoo.builtin import neox
from zoo.plain import NanoGPT, StockEncoder, labelled, mlp

pytestmark = pytest.mark.filterwarnings("error::mupkit.MupkitWarning")
both_forms = pytest.mark.parametrize("fold", [False, True])
hooked = partial(parametrize, fold=False)
X = labelled(8, 12)[0][0]


class FusedLoss(nn.Module):
    """Given targets, or else whenever it trains, it reads its readout's weight directly."""

    def __init__(self, width):
        super().__init__()
        self.table, self.body = nn.Embedding(256, width), nn.Linear(width, width)
        self.norm, self.out = nn.RMSNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, tokens, targets=None):
        hidden = self.norm(self.body(self.table(tokens)).relu())
        if targets is not None:
            return F.cross_entropy((hidden @ self.out.weight.T).mT, targets)
        return hidden @ self.out.weight.T if self.training else self.out(hidden)


@both_forms
def test_every_path_of_the_forward_pass_has_the_multiplier(fold):
    model, unscaled = (
        seeded(parametrize, FusedLoss, 128, 32, fold=fold, output_mult=m) for m in (1, 4)
    )
    logits = model.eval()(TOKENS)
    torch.testing.assert_close(4 * logits, unscaled.eval()(TOKENS))
    torch.testing.assert_close(model.train()(TOKENS), logits)
    torch.testing.assert_close(model(TOKENS, TOKENS), F.cross_entropy(logits.mT, TOKENS))
    plain = FusedLoss(128)
    plain.load_state_dict(mupkit.export_state_dict(model))
    torch.testing.assert_close(plain(TOKENS, TOKENS), model(TOKENS, TOKENS))


def test_check_passes_a_fused_loss():
    assert check_patched(FusedLoss, loss=lambda model, batch: model(*batch)).verdict == "pass"


@pytest.mark.parametrize("tied", [False, True])
def test_loss_outside_the_model_that_skips_the_readout_raises(tied):
    def step(fold):
        model = parametrize(hf("llama", tie_word_embeddings=tied), 64, 32, fold=fold)
        optimizer = mupkit.make_optimizer(model)
        logits = F.linear(model.model(TOKENS).last_hidden_state, model.lm_head.weight)
        F.cross_entropy(logits.mT, TOKENS).backward()
        optimizer.step()
        return model.lm_head.weight.grad

    with pytest.raises(MupkitError, match=r"weight of lm_head without calling.*Fold it"):
        step(fold=False)
    assert step(fold=True).any()


def test_forward_that_is_swapped_for_a_fused_one_raises():
    model = hooked(mlp, 64, 32)
    model.forward = lambda x: F.linear(model[:-1](x), model[-1].weight)
    with pytest.raises(MupkitError, match="skips its readout multiplier"):
        train(model, mupkit.make_optimizer(model), labelled(8, 12))


@pytest.mark.parametrize(
    ("build", "inputs", "options"),
    every(
        3,
        [
            (mlp, X, {"embedding_mult": 2.0}),
            (mlp, X, {"multipliers": {"1": 2.0}}),
            (NanoGPT, TOKENS, {"attention_mult": 8.0}),
            (NanoGPT, TOKENS, {"multipliers": {"mlp": 2.0}}),
            (StockEncoder, TOKENS, {"attention_mult": 8.0}),
        ],
    ),
)
def test_compiled_code_of_a_model_with_fewer_hooks_is_not_reused(build, inputs, options):
    with warnings.catch_warnings(action="ignore"):  # no weight absorbs a factor on a ReLU
        models = [build(32), hooked(build, 32, 32, **options)]
    if "multipliers" not in options:
        models.insert(1, hooked(build, 32, 32, output_mult=2.0))
    torch.compiler.reset()
    for model in models:
        compiled = torch.compile(copy.deepcopy(perturb(model)), fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(inputs), model(inputs))


@pytest.mark.parametrize("compiled_first", every(2, [False, True]))
def test_compiled_model_keeps_the_multiplier_of_a_resized_readout(compiled_first):
    model = hooked(hf("llama"), 128, 32, embedding_mult=2.0).eval()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        before = (compiled if compiled_first else model)(TOKENS).logits
        model.resize_token_embeddings(300)
        torch.testing.assert_close(compiled(TOKENS).logits[..., :256], before)


def test_compiled_loss_that_skips_the_readout_raises():
    model = hooked(hf("llama"), 64, 32, embedding_mult=3.0)
    optimizer = mupkit.make_optimizer(model)

    @torch.compile(backend="aot_eager")
    def loss(tokens):
        logits = F.linear(model.model(tokens).last_hidden_state, model.lm_head.weight)
        return F.cross_entropy(logits.mT, tokens)

    loss(TOKENS).backward()
    with pytest.raises(MupkitError, match="skips its readout multiplier"):
        optimizer.step()


def test_penalty_beside_the_loss_is_no_skipped_multiplier():
    model = hooked(mlp, 64, 32)
    optimizer, before = mupkit.make_optimizer(model), model(X)
    (model(X).square().mean() + model[-1].weight.square().sum()).backward()
    optimizer.step()
    assert differ(model(X), before)


@both_forms
@pytest.mark.parametrize("tied", [False, True])
def test_resized_vocabulary_keeps_the_logits_and_trains(tied, fold):
    build = hf("llama", tie_word_embeddings=tied)
    model = parametrize(build, 128, 32, embedding_mult=2.0, fold=fold).eval()
    before = model(TOKENS).logits.detach()
    model.resize_token_embeddings(300)
    torch.testing.assert_close(model(TOKENS).logits[..., :256], before)
    train(model, mupkit.make_optimizer(model))
    plain = hf("llama", tie_word_embeddings=tied, vocab_size=300)(128).eval()
    plain.load_state_dict(mupkit.export_state_dict(model))
    torch.testing.assert_close(plain(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_replaced_readout_gets_the_multiplier():
    model = hooked(mlp, 128, 32)
    model[-1] = nn.Linear(128, 7, bias=False)
    torch.testing.assert_close(model(X), F.linear(model[:-1](X), model[-1].weight) / 4)


def test_replaced_attention_is_scaled_once_whatever_scale_it_comes_with():
    model, plain = hooked(neox(), 128, 32), neox()(128).layers[0].attention
    scaled = model.layers[0].attention.scaling
    for scaling in (plain.scaling, scaled):
        model.layers[0].attention = copy.deepcopy(plain)
        model.layers[0].attention.scaling = scaling
        model(TOKENS)
        assert model.layers[0].attention.scaling == pytest.approx(scaled)
    model.layers[0].attention.scaling = 1.0  # the user's own change, to a layer that stays
    model(TOKENS)
    assert model.layers[0].attention.scaling == 1.0
    model.layers[0].attention = copy.deepcopy(plain)
    model.layers[0].attention.scaling = 1.0
    with pytest.raises(MupkitError, match="cannot take its attention multiplier"):
        model(TOKENS)


def test_readout_replaced_by_another_kind_of_layer_raises():
    model = hooked(mlp, 128, 32)
    model[-1] = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 5))
    with pytest.raises(MupkitError, match="6 was replaced by another kind of layer"):
        model(X)


@both_forms
def test_layer_that_is_added_or_widened_later_is_refused(fold):
    added, widened = (parametrize(mlp, 128, 32, fold=fold) for _ in range(2))
    added.extra = nn.Linear(128, 128)
    with pytest.raises(MupkitError, match=r"extra.weight.* came after the model was parametrized"):
        mupkit.make_optimizer(added)
    widened[2], widened[4] = nn.Linear(128, 512), nn.Linear(512, 128)
    with pytest.raises(MupkitError, match=r"2.weight was planned with shape \(128, 128\)"):
        mupkit.make_optimizer(widened)


def with_lora(model, targets):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets))


@both_forms
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["down_proj", "lm_head"]])
def test_lora_trains_merges_and_exports(targets, fold):
    model = parametrize(hf("llama"), 128, 32, depth=2, base_depth=1, fold=fold)
    start = model(TOKENS).logits
    tuned = with_lora(model, targets)
    torch.testing.assert_close(tuned(TOKENS).logits, start)
    logits = train(tuned, mupkit.make_optimizer(tuned, lr=1e-2))(TOKENS).logits
    assert (logits - start).abs().max() > 0.01
    merged, plain = tuned.merge_and_unload(), hf("llama")(128)
    plain.load_state_dict(mupkit.export_state_dict(merged))
    for result in (merged, plain):
        torch.testing.assert_close(result(TOKENS).logits, logits, atol=1e-5, rtol=1e-4)


def test_loras_effect_does_not_grow_with_the_width():
    def exponent(base_width):
        def build(width):
            model = parametrize(mlp, width, base_width or width)
            tuned = with_lora(model, ["2"])
            nn.init.normal_(tuned.base_model.model[2].lora_B["default"].weight, std=0.1)
            return tuned

        def hidden(tuned):
            return tuned.base_model.model[:3](X)

        return change_exponent(build, hidden, labelled(8, 12)[0])

    assert abs(exponent(32)) < 0.25 < 0.5 < exponent(None)


def test_export_that_differs_from_the_live_model_is_refused():
    model = hooked(mlp, 128, 32)
    assert mupkit.export_state_dict(model).keys() == model.state_dict().keys()
    model[-1].register_forward_pre_hook(lambda module, args: (F.normalize(args[0], dim=-1),))
    with pytest.raises(MupkitError, match="exported weights give other outputs"):
        mupkit.export_state_dict(model)


def test_copy_repairs_itself_and_not_the_original():
    model = hooked(hf("llama"), 64, 32).eval()
    before, twin = model(TOKENS).logits, copy.deepcopy(model)
    twin.resize_token_embeddings(300)
    torch.testing.assert_close(twin.forward(TOKENS).logits[..., :256], before)
    torch.testing.assert_close(model(TOKENS).logits, before)


@pytest.mark.parametrize(("build", "fold"), [(neox(), False), (neox(), True), (hf("llama"), True)])
def test_deleted_model_is_freed_without_the_garbage_collector(build, fold):
    gc.disable()
    try:
        reference = weakref.ref(parametrize(build, 64, 32, fold=fold))
        assert reference() is None
    finally:
        gc.enable()
