from functools import partial
from itertools import product

import pytest
import torch

import mupkit
from mupkit import MupkitError, parametrize, plan_of
from mupkit.engines.batches import logits_of
from tests.helpers import ALL_TESTS, TOKENS, causes, distance, every, hf, perturb, seeded
from zoo import deep
from zoo.builtin import neox, text_batches
from zoo.megatron import Megatron
from zoo.plain import labelled, mlp

WANG = neox(init_method="small_init", output_layer_init_method="wang_init", gpt_j_residual=True)


def check(build, kind="adamw", lr=2e-3):
    return mupkit.coord_check(
        build,
        [32],
        depths=[2, 4, 8, 16],
        data=text_batches(),
        optimizer=lambda model: mupkit.make_optimizer(model, kind, lr),
        seeds=2,
        quick=not ALL_TESTS,
    )


@pytest.mark.parametrize(
    ("build", "alpha", "kind", "lr"),
    every(
        5,
        [
            (neox(), 1, "adamw", 2e-3),
            (WANG, 1, "adamw", 2e-3),
            (WANG, 0.5, "adamw", 2e-3),
            (neox(), 1, "sgd", 0.05),
            (hf("llama"), 1, "adamw", 2e-3),
        ],
    ),
)
def test_depth_rule_passes_and_its_absence_is_named(build, alpha, kind, lr):
    report = check(
        lambda w, d: parametrize(build, w, 32, depth=d, base_depth=2, depth_alpha=alpha), kind, lr
    )
    assert report.verdict == "pass", report
    control = check(lambda w, d: parametrize(lambda w: build(w, d), w, 32), kind, lr)
    assert causes(control) == ["multiplier"]


def test_init_that_counts_twice_is_named():
    def build(width, depth):
        model = parametrize(neox(), width, 32, depth=depth, base_depth=2, fold=False)
        for layer in model.layers:
            layer.mlp.dense_4h_to_h.weight.data *= (2 / depth) ** 0.5
        return model

    assert causes(check(build)) == ["init"]


def test_init_that_shrinks_with_depth_is_undone():
    def std(model):
        return float(model.layers[-1].mlp.dense_4h_to_h.weight.detach().std())

    assert std(parametrize(WANG, 64, 64, depth=8, base_depth=2, fold=False)) == pytest.approx(
        std(WANG(64, 2)), rel=0.03
    )
    assert std(WANG(64, 8)) == pytest.approx(std(WANG(64, 2)) / 4, rel=0.03)


def test_base_depth_changes_nothing():
    deep = seeded(parametrize, WANG, 64, 32, depth=2, base_depth=2)
    assert (
        plan_of(deep).multipliers == plan_of(flat := seeded(parametrize, WANG, 64, 32)).multipliers
    )
    assert distance(deep, flat) == 0


def test_factors_inside_and_outside_blocks():
    plan = plan_of(parametrize(neox(), 32, 32, depth=8, base_depth=2, depth_alpha=0.5))
    inside = "layers.7.input_layernorm.weight"
    assert [plan.factor(inside, q) for q in ("adam", "eps", "sgd")] == [0.5, 0.5, 1]
    assert [plan.factor("final_layer_norm.weight", q) for q in ("adam", "eps", "sgd")] == [1, 1, 1]
    assert [m.factor for m in plan.multipliers] == [0.5] * 16


@pytest.mark.parametrize(
    "build",
    every(3, [WANG, Megatron, *map(hf, ["gpt2", "gemma2", "mixtral", "falcon", "bloom", "opt"])]),
)
def test_export_folds_the_branches(build):
    model, plain = perturb(parametrize(build, 64, 32, depth=3, base_depth=1)), build(64, 3)
    assert sum(m.reason == "branch" for m in plan_of(model).multipliers) == 6
    plain.load_state_dict(mupkit.export_state_dict(model))
    torch.testing.assert_close(
        *(logits_of(m.eval()(TOKENS)) for m in (plain, model)), atol=2e-5, rtol=1e-4
    )


def test_branches_are_asked_for_when_none_is_found():
    def build(width, depth):
        blocks = [torch.nn.Linear(width, width) for _ in range(depth)]
        return torch.nn.Sequential(mlp(width)[0], torch.nn.Sequential(*blocks), mlp(width)[-1])

    with pytest.raises(MupkitError, match="branches="):
        parametrize(build, 32, 32, depth=4, base_depth=2)
    plan = plan_of(parametrize(build, 32, 32, depth=4, base_depth=2, branches=["1.*"]))
    assert [m.factor for m in plan.multipliers] == [0.5] * 4


@pytest.mark.parametrize("layout", deep.LAYOUTS)
@pytest.mark.parametrize(("depth", "base_depth"), [(8, 2), (4, 1), (2, 4)])
def test_every_block_starts_as_the_base_blocks_do(layout, depth, base_depth):
    build = partial(deep.plain, layout)
    model = parametrize(build, 128, 32, depth=depth, base_depth=base_depth, fold=False)
    base = deep.blocks_of(build(32, base_depth))[0]
    for block, layer in product(deep.blocks_of(model), (1, 3)):
        expected = base[layer].weight.std().item() / 2
        assert block[layer].weight.std().item() == pytest.approx(expected, rel=0.04)
    inside = {name for name, t in plan_of(model).tensors.items() if t.m_depth != 1}
    assert len(inside) == 6 * depth

    plain, x = build(128, depth), torch.randn(4, 12)
    plain.load_state_dict(mupkit.export_state_dict(model))
    torch.testing.assert_close(plain(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("layout", deep.LAYOUTS)
def test_patch_passes_the_check_in_any_layout(layout):
    build, options = partial(deep.plain, layout), {"data": labelled(64, 12), "depths": [2, 4, 8]}

    def verdict(patched):
        return mupkit.coord_check(patched, [32], optimizer=mupkit.make_optimizer, **options).verdict

    assert verdict(lambda w, d: parametrize(build, w, 32, depth=d, base_depth=2)) == "pass"
    assert verdict(lambda w, d: parametrize(partial(build, depth=d), w, 32)) == "fail"
