import copy
import pickle
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mupkit
from mupkit import MupkitError, MupkitWarning, parametrize, plan_of
from mupkit.engines.batches import default_loss, logits_of
from tests.helpers import (
    FAMILIES,
    TOKENS,
    causes,
    check_patched,
    every,
    hf,
    one_each,
    seeded,
    train,
)
from zoo.builtin import neox, text_batches
from zoo.megatron import Megatron
from zoo.plain import NanoGPT, StockEncoder

pytestmark = pytest.mark.filterwarnings("error::mupkit.MupkitWarning")

CONSTANTS = {"init_scale": 0.7, "embedding_mult": 2.5, "attention_mult": 1.5, "output_mult": 3.0}
DEEP = {"depth": 3, "base_depth": 1}
SETTINGS = {
    "adamw": {"lr": 1e-2, "weight_decay": 0.5, "eps": 1e-4},
    "sgd": {"lr": 0.05, "weight_decay": 0.1, "momentum": 0.9},
    "muon": {"lr": 1e-2, "weight_decay": 0.5, "eps": 1e-4},
}
# Of the distance that the logits move. Muon orthogonalizes in bf16, which rounds by scale.
TOLERANCES = {"adamw": 1e-3, "sgd": 1e-3, "muon": 0.05}
BATCHES = text_batches(2, 16)[:3]


def logits(model):
    return logits_of(model.eval()(TOKENS)).detach()


def both_forms(build, width=64, **options):
    return [seeded(parametrize, build, width, 32, fold=fold, **options) for fold in (False, True)]


def trained(model, kind):
    model = copy.deepcopy(model).train()
    return train(model, mupkit.make_optimizer(model, kind, **SETTINGS[kind]), BATCHES)


def gap(model, reference, start):
    expected = logits(reference)
    return float((logits(model) - expected).norm() / (logits(start) - expected).norm())


def without_absorbed_factors(folded, plain):
    """The broken control: folded weights, under the hooked form's optimizer settings."""
    plan = plan_of(folded)
    tensors = {name: t.model_copy(update={"absorbed": 1.0}) for name, t in plan.tensors.items()}
    plain.load_state_dict(folded.state_dict())
    return mupkit.apply_plan(plain, plan.model_copy(update={"tensors": tensors}), guard=False)


def assert_same_steps(build, kinds, **options):
    hooked, folded = both_forms(build, **options)
    size = (64, options["depth"]) if "depth" in options else (64,)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in folded.modules())
    for kind in kinds:
        reference, plain = trained(hooked, kind), build(*size)
        plain.load_state_dict(trained(folded, kind).state_dict())
        assert gap(plain, reference, hooked) < TOLERANCES[kind], kind
        broken = trained(without_absorbed_factors(folded, build(*size)), kind)
        assert gap(broken, reference, hooked) > 0.1, kind


@pytest.mark.parametrize(("family", "tied"), every(4, one_each(product(FAMILIES, [False, True]))))
def test_family_takes_the_hooked_forms_steps(family, tied):
    assert_same_steps(hf(family, tie_word_embeddings=tied), SETTINGS, **CONSTANTS, **DEEP)


@pytest.mark.parametrize(
    ("build", "options"),
    every(
        3,
        [
            (neox(), DEEP | {"depth_alpha": 0.5}),
            (neox(no_weight_tying=False, pos_emb="learned"), {"zero_query": True}),
            (neox(head_size=8, num_kv_heads=2), {"zero_readout": True}),
            (NanoGPT, {"multipliers": {"mlp": 0.3}}),
            (partial(NanoGPT, style="literal"), {}),
            (Megatron, DEEP),
            (StockEncoder, {}),
        ],
    ),
)
def test_other_models_take_the_hooked_forms_steps(build, options):
    assert_same_steps(build, SETTINGS, **CONSTANTS, **options)


def test_fused_loss_needs_no_call_of_the_readout():
    hooked, folded = both_forms(hf("llama"), 128)
    for model, right in ((folded, True), (hooked, False)):
        fused = F.linear(model.model(TOKENS).last_hidden_state, model.lm_head.weight)
        assert torch.allclose(fused, logits(hooked), atol=1e-5) == right


def test_own_clipping_is_that_of_the_hooked_form():
    def clipped(model, clip):
        model = copy.deepcopy(model)
        optimizer = mupkit.make_optimizer(model, "sgd", 1.0)
        default_loss(model, BATCHES[0]).backward()
        clip(model, 0.01)
        optimizer.step()
        return model

    def plainly(model, limit):
        nn.utils.clip_grad_norm_(model.parameters(), limit)

    hooked, folded = both_forms(neox(), 128)
    assert gap(clipped(folded, mupkit.clip_grad_norm_), clipped(hooked, plainly), hooked) < 1e-3
    assert gap(clipped(folded, plainly), clipped(hooked, plainly), hooked) > 0.1


def test_plan_and_model_survive_storage_and_meta(tmp_path):
    model = parametrize(hf("gemma"), 64, 32, fold=True)
    plan_of(model).save(tmp_path / "plan.json")
    resumed = mupkit.apply_plan(hf("gemma")(64), tmp_path / "plan.json")
    resumed.load_state_dict(model.state_dict())
    expected = logits(trained(model, "adamw"))
    for twin in (resumed, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(logits(trained(twin, "adamw")), expected)

    with torch.device("meta"):
        hollow = parametrize(neox(no_weight_tying=False), 128, 32, fold=True)
    hollow.to_empty(device="cpu")
    hollow.embed_out.weight = hollow.embed_in.weight
    hollow.init_weights()
    for _ in range(2):
        mupkit.rescale_init(hollow)
        assert torch.equal(hollow.final_layer_norm.weight, torch.full((128,), 0.25))


def test_groups_for_another_optimizer_do_not_decay_a_folded_offset_gain():
    model = parametrize(hf("gemma"), 64, 32)
    with pytest.warns(MupkitWarning, match="1 \\+ w"):
        groups = mupkit.param_groups(model, weight_decay=0.1)
    undecayed = [p for group in groups if not group["weight_decay"] for p in group["params"]]
    assert list(map(id, undecayed)) == [id(model.model.norm.weight)]
    assert mupkit.param_groups(model, weight_decay=0.1, no_decay="*norm.weight")


class TiedWithoutGain(nn.Module):
    def __init__(self, width, gain=False):
        super().__init__()
        self.table, self.mix = nn.Embedding(256, width), nn.Linear(width, width)
        self.norm = nn.RMSNorm(width, elementwise_affine=gain)

    def forward(self, tokens):
        return F.linear(self.norm(self.mix(self.table(tokens))), self.table.weight)


def test_what_cannot_fold_stays_a_hook_beside_what_can(tmp_path):
    with pytest.warns(MupkitWarning, match="will not export"):
        hooked, mixed = both_forms(TiedWithoutGain, multipliers={"mix": 0.5})
    plan = plan_of(mixed)
    assert [[m.reason for m in ms] for ms in (plan.in_forward, plan.in_weights)] == [
        ["readout"],
        ["custom"],
    ]
    assert any("readout multiplier of norm stays a forward hook" in note for note in plan.notes)
    assert gap(trained(mixed, "adamw"), trained(hooked, "adamw"), hooked) < 1e-3
    plan.save(tmp_path / "plan.json")
    resumed = mupkit.apply_plan(TiedWithoutGain(64), tmp_path / "plan.json")
    resumed.load_state_dict(mixed.state_dict())
    assert torch.equal(logits(resumed), logits(mixed))
    assert_same_steps(partial(TiedWithoutGain, gain=True), ["adamw"], output_mult=0.1)


class ReturnsStates(TiedWithoutGain):
    def __init__(self, width):
        super().__init__(width, gain=True)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        states = self.norm(self.mix(self.table(tokens)))
        return self.head(states), states


def test_fold_that_would_scale_returned_states_stays_a_hook():
    hooked, default = both_forms(ReturnsStates, 128)
    torch.testing.assert_close(default(TOKENS), hooked(TOKENS))
    assert default(TOKENS)[1].square().mean().item() == pytest.approx(1, rel=0.01)
    assert any("hidden states" in note for note in plan_of(default).notes)


def test_plan_that_will_not_export_says_so_when_it_is_made():
    with pytest.warns(MupkitWarning, match="will not export"):
        model = parametrize(TiedWithoutGain, 64, 32)
    assert any("will not export" in note for note in plan_of(model).notes)
    with pytest.raises(MupkitError, match="No plain model has these logits"):
        mupkit.export_state_dict(model)


@pytest.mark.parametrize(
    "build", every(5, [neox(no_weight_tying=False), NanoGPT, *map(hf, ["gemma", "qwen2", "qwen3"])])
)
def test_check_passes_a_folded_model_and_blames_only_a_planted_fault(build):
    options = {"widths": [32, 64, 128], "steps": 2}
    assert check_patched(build, options={"fold": True}, **options).verdict == "pass"

    def one_group_unscaled(model):
        optimizer = mupkit.make_optimizer(model, "adamw", 2e-3)
        for group in optimizer.param_groups:
            if any(p is planted(model)[1] for p in group["params"]):
                group["params"] = [p for p in group["params"] if p is not planted(model)[1]]
        torch.optim.AdamW.add_param_group(optimizer, {"params": [planted(model)[1]]})
        return optimizer

    def planted(model):
        return next(
            item for item in model.named_parameters() if "mlp" in item[0] and item[1].ndim == 2
        )

    folded = partial(parametrize, build, base_width=32, fold=True)
    report = mupkit.coord_check(
        folded, data=text_batches(), optimizer=one_group_unscaled, seeds=1, **options
    )
    assert causes(report) == ["learning-rate"]
    assert report.findings[0].tensors == (planted(build(32))[0],)


@pytest.mark.slow
def test_check_reads_a_branch_factor_that_is_folded_into_a_norm():
    build = hf("gemma2")

    def check(**options):
        return mupkit.coord_check(
            lambda w, d: parametrize(
                build, w, 32, depth=d, fold=True, **{"base_depth": d} | options
            ),
            [32],
            depths=[2, 4, 8],
            data=text_batches(),
            optimizer=mupkit.make_optimizer,
            seeds=2,
            steps=2,
        )

    assert check(base_depth=2).verdict == "pass"
    assert causes(check()) == ["multiplier"]
