"""Depth scaling written by hand, with faults, in three layouts. No model here uses mupkit."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import mupkit
from zoo.cases import Case, warm_up
from zoo.plain import labelled

BASE_DEPTH = 2
DEPTHS = [2, 4, 8, 16]


def _one(m, block, layer):
    return 1.0


@dataclass(frozen=True)
class DepthDials:
    """Functions give a factor from depth / BASE_DEPTH, the block's index and its layer's.

    Layer 1 widens and layer 3 narrows. Outside the blocks, both indices are -1.
    """

    alpha: float = 1.0
    branch: float | None = None
    """The exponent of the branches' multiplier, in place of -alpha."""
    std: Callable = _one
    lr: Callable = _one
    decay: Callable = _one
    optimizer: str = "adamw"
    scheduler: object = None


class Block(nn.Sequential):
    def __init__(self, width, multiplier=1.0):
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        super().__init__(nn.LayerNorm(width), up, nn.ReLU(), down)
        self.multiplier = multiplier

    def forward(self, x):
        return x + super().forward(x) * self.multiplier


class Listed(nn.Module):
    def __init__(self, first, blocks, last):
        super().__init__()
        self.first, self.blocks, self.last = first, nn.ModuleList(blocks), last

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def flat(first, blocks, last):
    """The readout's name changes with the depth."""
    return nn.Sequential(first, *blocks, last)


def named(first, blocks, last):
    """No block's name is a number."""
    model = nn.Sequential()
    for letter, module in zip("abcdefghijklmnopqr", [first, *blocks], strict=False):
        model.add_module(letter, module)
    model.add_module("last", last)
    return model


LAYOUTS = [Listed, flat, named]


def plain(layout, width, depth):
    return layout(nn.Linear(12, width), [Block(width) for _ in range(depth)], nn.Linear(width, 5))


def blocks_of(model):
    return [module for module in model.modules() if isinstance(module, Block)]


def build(layout, dials, width, depth):
    model, m = plain(layout, width, depth), depth / BASE_DEPTH
    for index, block in enumerate(blocks_of(model)):
        block.multiplier = m ** (-dials.alpha if dials.branch is None else dials.branch)
        for layer in (1, 3):
            block[layer].weight.data *= dials.std(m, index, layer)
    return model


def optimizer_for(dials, model):
    blocks, sgd = blocks_of(model), dials.optimizer == "sgd"
    m = len(blocks) / BASE_DEPTH
    places = {
        id(parameter): (index, layer)
        for index, block in enumerate(blocks)
        for layer, module in enumerate(block)
        for parameter in module.parameters()
    }
    groups = {}
    for parameter in model.parameters():
        index, layer = places.get(id(parameter), (-1, -1))
        rule = 1.0 if index < 0 else m ** ((2 if sgd else 1) * dials.alpha - 1)
        lr = (0.02 if sgd else 2e-3) * rule * dials.lr(m, index, layer)
        decay = 0.01 / rule * dials.decay(m, index, layer)
        group = groups.setdefault((lr, decay), {"params": [], "lr": lr, "weight_decay": decay})
        group["params"].append(parameter)
    if sgd:
        return torch.optim.SGD(groups.values(), momentum=0.9)
    return torch.optim.AdamW(groups.values(), eps=1e-12)


def _case(cause=None, blamed=None, **dials):
    """`blamed` is a block's index and the path in it."""
    return Case(DepthDials(**dials), cause, blamed)


LR = "learning-rate"
FAULTS = {
    "no branch multiplier": _case("multiplier", (0, ".3"), branch=0.0),
    "no branch multiplier under SGD": _case("multiplier", (0, ".3"), branch=0.0, optimizer="sgd"),
    "no branch multiplier, and Depth-muP's lr": _case(
        "multiplier", (0, ".3"), alpha=0.5, branch=0.0
    ),
    "an init that shrinks as well": _case(
        "init", (0, ".3"), std=lambda m, block, layer: m**-0.5 if layer == 3 else 1
    ),
    "added blocks start at half the std": _case(
        "init", (-1, ".1"), std=lambda m, block, layer: 0.5 if block >= 2 and layer == 1 else 1
    ),
    "added blocks start at twice the std": _case(
        "init", (-1, ".3"), std=lambda m, block, layer: 2 if block >= 2 and layer == 3 else 1
    ),
    "lr divided by the depth as well": _case(
        LR, (0, ".1"), lr=lambda m, block, layer: 1 / m if block >= 0 else 1
    ),
    "opposite lrs in one block": _case(
        LR, (0, ".1"), lr=lambda m, block, layer: m ** {1: 1, 3: -1}.get(layer, 0)
    ),
    "opposite lrs in two blocks": _case(
        LR, (0, ".1"), lr=lambda m, block, layer: m ** {0: 1, 1: -1}.get(block, 0)
    ),
    "added blocks miss the lr rule": _case(
        LR, (-1, ".1"), alpha=0.5, lr=lambda m, block, layer: m**0.5 if block >= 2 else 1
    ),
    "decay grows in the blocks": _case(
        "weight-decay", (0, ".1"), decay=lambda m, block, layer: m if block >= 0 else 1
    ),
    "a minimum lr that all groups share": _case(
        "scheduler",
        (0, ".1"),
        alpha=0.5,
        scheduler=lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 900, eta_min=1e-4),
    ),
}
CORRECT = {
    "CompleteP": _case(),
    "CompleteP under SGD": _case(optimizer="sgd"),
    "Depth-muP": _case(alpha=0.5),
    "Depth-muP with a warm-up": _case(alpha=0.5, scheduler=warm_up),
    "branches that start at zero": _case(std=lambda m, block, layer: 0 if layer == 3 else 1),
    "a first block with an init of its own": _case(std=lambda m, block, layer: 1 if block else 3),
}


def pairs(cases):
    return [(name, layout) for name in cases for layout in LAYOUTS]


def check(layout, dials, **options):
    return mupkit.coord_check(
        lambda width, depth: build(layout, dials, width, depth),
        [32],
        depths=DEPTHS,
        data=labelled(64, 12),
        optimizer=lambda model: optimizer_for(dials, model),
        scheduler=dials.scheduler,
        **options,
    )


def leads_rightly(report, case, layout):
    (index, path), model = case.module, plain(layout, 4, report.settings["depths"][-1])
    names = [name for name, module in model.named_modules() if isinstance(module, Block)]
    lead = report.findings[0] if report.findings else None
    return bool(lead) and lead.cause == case.cause and names[index] + path in lead.modules
