"""An init that the trainer runs after the build gives muP's sizes, or an error."""

import copy
import math

import pytest
import torch
from lightning.fabric.utilities.init import _EmptyInit
from torch import nn

import mupkit
from mupkit import MupkitError, parametrize, rescale_init
from tests.helpers import distance, seeded, train
from zoo.builtin import neox
from zoo.plain import labelled, mlp

both_forms = pytest.mark.parametrize("fold", [False, True])


def build(width):
    layers = nn.Linear(width, width, bias=False), nn.LayerNorm(width)
    return nn.Sequential(nn.Embedding(256, width), *layers, nn.Linear(width, 256, bias=False))


def small_init(model):
    """It depends on the width, so its value at the base cannot be read off a wide model."""
    for matrix in (p for p in model.parameters() if p.ndim > 1):
        nn.init.normal_(matrix, std=model[1].in_features ** -0.5 / 2)
    model[2].reset_parameters()


class Late(nn.Sequential):
    def __init__(self, width):
        super().__init__(*build(width))

    init_weights = small_init


def sizes(model):
    """Those that muP keeps as they are at the base width of 32, over what they are there."""
    m, hidden = model[1].in_features / 32, torch.randn(512, model[1].in_features)
    found = model[0].weight.std(), model[1].weight.std() * m**0.5, model[3](hidden).std() * m**0.5
    std = 32**-0.5 / 2
    return [size.item() / base for size, base in zip(found, (std, std, 0.5), strict=True)]


RIGHT = pytest.approx([1, 1, 1], rel=0.05)


@both_forms
def test_init_function_is_scaled_whenever_it_runs(fold):
    model = parametrize(build, 256, 32, init=small_init, fold=fold)
    assert sizes(model) == RIGHT
    small_init(model)
    assert sizes(model) != RIGHT
    rescale_init(model)
    assert sizes(model) == RIGHT
    train(model, mupkit.make_optimizer(model))


def test_init_function_at_the_base_width_is_the_trainers_own():
    small_init(plain := seeded(build, 32))
    assert distance(plain, seeded(parametrize, build, 32, 32, init=small_init)) == 0


@pytest.mark.parametrize(("kind", "options"), [(build, {"init": small_init}), (Late, {})])
def test_meta_build_is_initialized_afterwards(kind, options):
    with torch.device("meta"):
        model = parametrize(kind, 256, 32, **options)
    small_init(model.to_empty(device="cpu"))
    forgotten = copy.deepcopy(model)
    rescale_init(model)
    assert sizes(model) == RIGHT
    train(model, mupkit.make_optimizer(model))
    with pytest.raises(MupkitError, match=r"never been rescaled.*rescale_init"):
        train(forgotten, torch.optim.AdamW(forgotten.parameters()))


@both_forms
def test_init_that_parametrize_never_saw_is_refused_with_nothing_changed(fold):
    small_init(model := parametrize(build, 256, 32, fold=fold))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(MupkitError, match=r"0\.weight.* another init .*init="):
        rescale_init(model)
    with pytest.raises(MupkitError, match=r"The init of 0\.weight.*init="):
        train(model, mupkit.make_optimizer(model))
    assert distance(model, before) == 0


def test_xaviers_init_is_known_though_it_follows_no_power():
    make = neox(init_method="xavier_normal", num_layers=1)
    model = parametrize(make, 512, 32)
    first = model.embed_in.weight.std().item()
    model.init_weights()
    assert model.embed_in.weight.std().item() < 0.7 * first
    rescale_init(model)
    assert model.embed_in.weight.std().item() == pytest.approx(first, rel=0.05)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("lr", [1e-3, 5e-3, 5e-2])
@pytest.mark.parametrize("width", [48, 256])
def test_trained_weights_are_never_rescaled(width, lr, guard):
    trained, loaded, copied = (parametrize(mlp, width, 32, guard=guard) for _ in range(3))
    train(trained, mupkit.make_optimizer(trained, lr=lr), labelled(64, 12) * 2)
    before = copy.deepcopy(trained.state_dict())
    loaded.load_state_dict(before)
    for name, parameter in copied.named_parameters():
        parameter.data.copy_(before[name])
    for model in (trained, loaded, copied):
        try:
            rescale_init(model)
        except MupkitError as error:
            assert "Nothing was changed" in str(error)
        assert distance(model, before) == 0


@pytest.mark.parametrize("allocate", [torch.empty_like, lambda like: torch.empty(like.shape)])
def test_empty_weight_is_refused_whatever_its_memory_held(allocate):
    def recycled(width):
        model = mlp(width)
        earlier = [model[2].weight.detach().clone() for _ in range(16)]
        del earlier  # the allocator is likely to hand one of these out again
        model[2].weight = nn.Parameter(allocate(model[2].weight.detach()))
        return model

    for base_width in range(8, 40, 4):
        with pytest.raises(MupkitError, match=r"leaves 2\.weight without an init"):
            parametrize(recycled, 2 * base_width, base_width)


def test_build_that_leaves_its_weights_empty_is_refused():
    def unset(width):
        model = mlp(width)
        model[2].weight.data[0, 0] = math.nan
        return model

    with pytest.raises(MupkitError, match=r"leaves 2\.weight without an init.*init="):
        parametrize(unset, 128, 32)
    with _EmptyInit(), pytest.raises(MupkitError, match="skips inits"):
        parametrize(mlp, 128, 32)
