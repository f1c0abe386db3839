"""Inside a check or a sweep, a plan is reused only while its build makes the same model."""

import gc

import pytest
from torch import nn
from torch.nn import functional as F

import mupkit
from mupkit.trace.speedups import caching_plans, current_cache
from tests.helpers import distance, every, hf, largest, named, seeded
from zoo.builtin import neox
from zoo.plain import labelled, mlp

BASE = 32
USUAL = {"heads": lambda w: 4, "std": lambda w: 0.02, "scale": lambda w, d: d**-0.5, "tied": False}


def attending(dials):
    """One build, whose models read `dials` when they are built and whenever they run."""

    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.embed, self.head = nn.Embedding(16, width), nn.Linear(width, 16, bias=False)
            self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
            for layer in (self.q, self.k, self.v):
                nn.init.normal_(layer.weight, std=dials["std"](width))
            if dials["tied"]:
                self.head.weight = self.embed.weight

        def forward(self, ids):
            x = self.embed(ids)
            width, heads = x.shape[-1], dials["heads"](x.shape[-1])
            q, k, v = (
                layer(x).unflatten(-1, (heads, -1)).transpose(1, 2)
                for layer in (self.q, self.k, self.v)
            )
            scale = dials["scale"](width, width // heads)
            mixed = F.scaled_dot_product_attention(q, k, v, scale=scale)
            return self.head(x + mixed.transpose(1, 2).flatten(2))

    return Model


def plan(build, width=128, **options):
    return mupkit.plan_of(mupkit.parametrize(build, width, BASE, **options))


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("build", every(2, named({"neox": neox(), "llama": hf("llama")})))
def test_reused_plans_give_the_same_models_at_every_width(build, fold):
    def models():
        return [seeded(mupkit.parametrize, build, w, BASE, fold=fold) for w in (64, 32, 128, 128)]

    fresh = models()
    with caching_plans():
        cached = models()
    assert list(map(mupkit.plan_of, cached)) == list(map(mupkit.plan_of, fresh))
    assert largest(map(distance, cached, fresh)) == 0
    assert mupkit.plan_of(cached[2]) is mupkit.plan_of(cached[3])
    assert mupkit.plan_of(fresh[2]) is not mupkit.plan_of(fresh[3])


# All but the last leave the model at the base width as it was.
CHANGES = {
    "the heads keep their size": {"heads": lambda w: w // 8},
    "the std shrinks": {"std": lambda w: 0.02 * (BASE / w) ** 0.5},
    "the model has 1/d itself": {"scale": lambda w, d: 8**-0.5 * (8 / d)},
    "only the target has other heads": {"heads": lambda w: 8 if w > 64 else 4},
    "the readout is tied": {"tied": True},
}


@pytest.mark.filterwarnings("ignore:This model will not export")
@pytest.mark.parametrize("width", [128, 256], ids=["the same width", "a new width"])
@pytest.mark.parametrize("change", CHANGES)
def test_build_that_has_changed_is_planned_again(change, width):
    dials = dict(USUAL)
    build = attending(dials)
    stale = plan(build, width)
    with caching_plans():
        plan(build)
        dials |= CHANGES[change]
        served = plan(build, width)
    assert served == plan(build, width)
    assert served != stale


def test_changed_options_are_heeded_even_in_the_same_dict():
    build, multipliers = attending(USUAL), {"v": 2.0}
    with caching_plans():
        plan(build, multipliers=multipliers)
        multipliers["v"] = 3.0
        served = plan(build, multipliers=multipliers), plan(build, roles={"v.weight": "input"})
    assert served == (plan(build, multipliers={"v": 3.0}), plan(build, roles={"v.weight": "input"}))


def test_reused_plan_warns_again():
    def build(width):
        return nn.Sequential(mlp(width), nn.LayerNorm(5))

    with caching_plans():
        for _ in range(2):
            with pytest.warns(mupkit.MupkitWarning, match="no sound rule"):
                plan(build)


def test_check_runs_the_narrow_models_once_a_size_and_keeps_two_parts_apart():
    widths, factors = [], []

    def part(width):
        widths.append(width)
        return mlp(width)

    def build(width):
        pair = [mupkit.parametrize(part, width, base, fold=False) for base in (BASE, 2 * BASE)]
        factors.append([width, *(mupkit.plan_of(model).multipliers[0].factor for model in pair)])
        return pair[0]

    counts = []
    for seeds in (1, 3):
        data = labelled(64, mlp(BASE)[0].in_features)
        mupkit.coord_check(
            build, [256, 512], data=data, optimizer=mupkit.make_optimizer, seeds=seeds
        )
        counts.append(sum(width < 256 for width in widths))
    assert counts[1] == 2 * counts[0] > 0
    assert all(row == [row[0], BASE / row[0], 2 * BASE / row[0]] for row in factors)


def test_check_reuses_plans_across_seeds_and_keeps_nothing():
    plans = []

    def build(width):
        model = mupkit.parametrize(mlp, width, BASE)
        plans.append(mupkit.plan_of(model))
        return model

    gc.unfreeze()
    try:
        data = labelled(64, mlp(BASE)[0].in_features)
        mupkit.coord_check(build, [32, 128], data=data, optimizer=mupkit.make_optimizer)
        assert (gc.get_freeze_count(), current_cache()) == (0, None)
    finally:
        gc.freeze()
    assert len(plans) >= 6
    assert len({id(plan) for plan in plans}) == 2
