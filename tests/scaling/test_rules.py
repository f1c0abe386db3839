"""The rules, against a measurement that uses neither the check nor its trace."""

import math
from dataclasses import replace

import pytest
import torch

import mupkit
from mupkit.cli.main import main
from mupkit.scaling.plan.rules import OPTIMIZERS, Factors
from tests.helpers import seeded, train
from zoo.plain import labelled, mlp

BATCH = labelled(256, 12)[0]


def growth(optimizer, layer):
    """The exponent in width of what one step on a layer's weight alone does to its output."""
    changes = []
    for width in (64, 1024):
        model = seeded(mupkit.parametrize, mlp, width, 64)
        model.requires_grad_(False)[layer].weight.requires_grad_()
        before = model[: layer + 1](BATCH[0]).detach()
        train(model, mupkit.make_optimizer(model, optimizer, 1e-2, weight_decay=0.0), [BATCH])
        changes.append((model[: layer + 1](BATCH[0]) - before).abs().mean().item())
    return math.log(changes[1] / changes[0], 16)


@pytest.mark.parametrize(("role", "layer"), [("input", 0), ("hidden", 2), ("readout", 6)])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_step_moves_each_layer_alike_at_every_width(optimizer, role, layer, monkeypatch):
    assert abs(growth(optimizer, layer)) < 0.25
    rule = OPTIMIZERS[optimizer]

    def off_by_a_root(tensor_role, scale):
        wrong = max(scale.fan_in, scale.fan_out) ** 0.5 if tensor_role == role else 1
        return Factors(lr=rule.factors(tensor_role, scale).lr * wrong)

    monkeypatch.setitem(OPTIMIZERS, "wrong", replace(rule, family="wrong", factors=off_by_a_root))
    assert growth("wrong", layer) > 0.25


def test_new_optimizer_is_one_entry(monkeypatch, tmp_path):
    rule = replace(OPTIMIZERS["adamw"], class_path="torch.optim:Adamax", config_options=())
    monkeypatch.setitem(OPTIMIZERS, "adamax", rule)
    optimizer = mupkit.make_optimizer(mupkit.parametrize(mlp, 128, 32), "adamax")
    assert type(optimizer) is torch.optim.Adamax
    assert {group["width_mult"] for group in optimizer.param_groups} == {1, 4}
    (config := tmp_path / "my.yml").write_text("weight_decay: 0")
    flags = ["--widths", "64,256", "--seeds", "1", "--config", str(config), "--out", str(tmp_path)]
    assert main(["check", "--optimizer", "adamax", *flags]) == 0


def test_saved_plan_keeps_its_factors_when_a_rule_changes(monkeypatch, tmp_path):
    def width_mults(model):
        return {group["width_mult"] for group in mupkit.param_groups(model, "sgd")}

    mupkit.plan_of(mupkit.parametrize(mlp, 128, 32, fold=False)).save(tmp_path / "plan.json")
    changed = replace(OPTIMIZERS["sgd"], factors=lambda role, scale: Factors(lr=0.5))
    monkeypatch.setitem(OPTIMIZERS, "sgd", changed)
    assert width_mults(mupkit.parametrize(mlp, 128, 32, fold=False)) == {2}
    assert width_mults(mupkit.apply_plan(mlp(128), tmp_path / "plan.json")) == {0.25, 1}
