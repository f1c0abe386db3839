"""Weights of the other form are refused, by whichever way they come, and a model's own are not."""

import io
from functools import cache

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import mupkit
from mupkit import MupkitError, parametrize
from tests.helpers import distance, every, hf, one_each, train
from zoo.builtin import neox, text_batches
from zoo.plain import labelled, mlp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MODELS = {
    "mlp": (mlp, labelled(64, 12)),
    "llama": (hf("llama"), text_batches()),
    "gemma": (hf("gemma"), text_batches()),
    "tied": (neox(no_weight_tying=False), text_batches()),
}


@cache
def trained(name, fold, kind="adamw", lr=2e-3, rounds=1):
    build, batches = MODELS[name]
    torch.manual_seed(0)
    model = parametrize(build, 128, 32, fold=fold)
    return train(model, mupkit.make_optimizer(model, kind, lr, weight_decay=0.1), batches * rounds)


def by_torch(source, target, folder):
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def by_safetensors(source, target, folder):
    safetensors.torch.save_model(source, folder / "model.safetensors")
    safetensors.torch.load_model(target, folder / "model.safetensors")


def by_assignment(source, target, folder):
    target.to("meta").load_state_dict(dict(source.state_dict()), assign=True)


def by_distributed_checkpoint(source, target, folder):
    dcp.save(source.state_dict(), checkpoint_id=folder)
    dcp.load(state := target.state_dict(), checkpoint_id=folder)
    target.load_state_dict(state)


LOADS = [by_torch, by_safetensors, by_assignment, by_distributed_checkpoint]


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize(
    ("name", "load"), every(3, one_each((n, load) for n in MODELS for load in LOADS))
)
def test_other_form_is_refused_and_the_same_one_loads(name, load, fold, tmp_path):
    source, build = trained(name, fold), MODELS[name][0]
    with pytest.raises(MupkitError, match="leave out fold=False" if fold else "Pass fold=False"):
        load(source, parametrize(build, 128, 32, fold=not fold), tmp_path)
    load(source, target := parametrize(build, 128, 32, fold=fold), tmp_path)
    assert distance(source, target) == 0


@pytest.mark.parametrize("name", ["llama", "tied"])
def test_plain_model_under_a_folded_plan_refuses_hooked_weights(name):
    model = mupkit.apply_plan(MODELS[name][0](128), mupkit.plan_of(trained(name, True)))
    with pytest.raises(MupkitError, match="Pass fold=False"):
        model.load_state_dict(dict(trained(name, False).state_dict()))


def test_other_form_that_is_copied_in_is_refused_at_the_first_step():
    model = parametrize(hf("llama"), 128, 32)
    for ours, theirs in zip(model.parameters(), trained("llama", False).parameters(), strict=True):
        ours.data.copy_(theirs)
    with pytest.raises(MupkitError, match=r"hooked form.*lm_head\.weight"):
        train(model, mupkit.make_optimizer(model))


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize(("kind", "lr"), [("adamw", 0.05), ("sgd", 0.3)])
def test_weights_that_have_moved_far_are_still_the_models_own(kind, lr, fold):
    source, model = trained("mlp", fold, kind, lr, 25), parametrize(mlp, 128, 32, fold=fold)
    ratio = source[6].weight.std() / model[6].weight.std()
    assert ratio < 0.7 or ratio > 1.4
    model.load_state_dict(dict(source.state_dict()))
    assert distance(model, source) == 0


def test_readout_that_was_trained_alone_is_still_the_models_own():
    source, model = (parametrize(mlp, 128, 32) for _ in range(2))
    source[:6].requires_grad_(False)
    train(source, mupkit.make_optimizer(source, lr=0.05), labelled(64, 12) * 4)
    assert source[6].weight.std() > 3 * model[6].weight.std()
    model.load_state_dict(dict(source.state_dict()))


def test_other_multipliers_are_refused_before_any_weight_changes():
    source = trained("mlp", False)
    for options in ({"base_width": 64}, {"output_mult": 2.0}):
        model = parametrize(mlp, 128, **{"base_width": 32, "fold": False} | options)
        before = {name: weight.clone() for name, weight in model.state_dict().items()}
        with pytest.raises(MupkitError, match="under their own plan"):
            model.load_state_dict(source.state_dict())
        assert distance(model, before) == 0


def test_export_is_of_the_folded_form():
    source, x = trained("mlp", False), labelled(8, 12)[0][0]
    for export in (mupkit.export_state_dict(source), dict(mupkit.export_state_dict(source))):
        with pytest.raises(MupkitError, match="Load them into the plain model"):
            parametrize(mlp, 128, 32, fold=False).load_state_dict(export)
        (folded := parametrize(mlp, 128, 32)).load_state_dict(export)
        torch.testing.assert_close(folded(x), source(x))


def test_unguarded_model_takes_weights_of_any_size():
    model = parametrize(mlp, 128, 32, guard=False)
    model.load_state_dict(dict(trained("mlp", False).state_dict()))
    assert distance(model, trained("mlp", False)) == 0
