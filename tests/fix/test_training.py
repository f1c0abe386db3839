"""Training under the file, measured without mupkit."""

import math
from dataclasses import replace

import pytest
import torch

from tests.fix import decoder
from tests.fix.decoder import Setup
from tests.fix.helpers import BASE, fixed, under
from tests.helpers import distance, every, largest, named

SETUPS = {
    "tied": Setup(tied=True),
    "clipped SGD": Setup(optimizer="sgd", clip=0.25),
    "Muon beside AdamW": Setup(optimizer="muon", fused=False),
    "normed queries": Setup(qk_norm="gain", clip=1.0),
    "tied, clipped SGD": Setup(optimizer="sgd", clip=0.25, tied=True, fused=False),
    "no gain or bias": Setup(norm="bare"),
}
CONSTANTS = {"init_scale": 1.5, "embedding_mult": 3.0, "attention_mult": 10.0, "output_mult": 0.4}
TOKENS = decoder.batch(99)[:, :-1]


@torch.no_grad()
def outputs(model):
    """The residual stream after each block, the loss, and the logits."""
    streams = [model.embed(TOKENS)]
    for block in model.blocks:
        streams.append(block(streams[-1]))
    return [*streams[1:], decoder.loss_on(model, decoder.batch(99)), model(TOKENS)]


def changes(width, setup, steps):
    model = decoder.build(width, setup)
    optimizers = decoder.make_optimizers(model, setup.optimizer)
    before = outputs(model)
    after = outputs(decoder.train(model, optimizers, range(steps), setup.clip))
    return [now - then for now, then in zip(after, before, strict=True)]


@pytest.mark.parametrize("setup", every(2, named(SETUPS)))
def test_changes_are_flat_to_16_times_the_base_width(setup):
    def octaves(folder):
        narrow, wide = (under(folder, changes, width, setup, 2) for width in (BASE, 16 * BASE))
        # The logits count by the loss, since their random part fades as the root of the width.
        pairs = zip(narrow[:-1], wide[:-1], strict=True)
        ratios = (after.abs().mean() / before.abs().mean() for before, after in pairs)
        return largest(abs(math.log2(ratio)) for ratio in ratios)

    # A missing root of the width would be two octaves.
    assert octaves(fixed(setup)) < 1
    assert octaves(None) > 2


def by_hand(width, setup, init_scale, embedding_mult, attention_mult, output_mult):
    """The change in the logits under Table 8 of Tensor Programs V, with hooks."""
    m, model = width / BASE, decoder.build(width, setup)
    model.embed.register_forward_hook(lambda module, args, output: output * embedding_mult)
    model.head.register_forward_hook(lambda module, args, output: output * output_mult / m)
    for block in model.blocks:
        block.attention.scale = attention_mult * (BASE / 4) ** 0.5 / (width / 4)
    hidden = {t for name, t in model.named_parameters() if decoder.is_hidden(name, t)}
    for tensor in (t for t in model.parameters() if t.ndim > 1):
        tensor.data *= init_scale * (m**-0.5 if tensor in hidden else 1)
    optimizers = decoder.make_optimizers(model, setup.optimizer)
    for optimizer in optimizers:
        on_hidden, on_others = {"AdamW": (1 / m, 1), "SGD": (1, m), "Muon": (m**-0.5, 1)}[
            type(optimizer).__name__
        ]
        pairs = [(group, t) for group in optimizer.param_groups for t in group["params"]]
        optimizer.param_groups = [group | {"params": [tensor]} for group, tensor in pairs]
        for group in optimizer.param_groups:
            factor = on_hidden if group["params"][0] in hidden else on_others
            group.update(lr=group["lr"] * factor, weight_decay=group["weight_decay"] / factor)
            if "betas" in group:
                group["eps"] /= m
    before = outputs(model)[-1]
    return outputs(decoder.train(model, optimizers, range(4), setup.clip))[-1] - before


def miss(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("setup", named(SETUPS))
def test_it_trains_as_mup_by_hand_does_with_all_four_constants(setup):
    width = 6 * BASE
    ours = under(fixed(setup), changes, width, setup, 4, **CONSTANTS)[-1]
    same = 0.05 if setup.optimizer == "muon" else 1e-3  # Muon orthogonalizes in bf16
    assert miss(ours, by_hand(width, setup, **CONSTANTS)) < same
    for name in CONSTANTS:
        assert miss(ours, by_hand(width, setup, **CONSTANTS | {name: 1.0})) > 2 * same, name


def trained(width, setup):
    model = decoder.build(width, setup)
    optimizers = decoder.make_optimizers(model, setup.optimizer)
    schedulers = [torch.optim.lr_scheduler.LinearLR(each) for each in optimizers]
    lrs = []
    for step in range(5):
        decoder.train(model, optimizers, [step], setup.clip)
        for scheduler in schedulers:
            scheduler.step()
            lrs.append(scheduler.get_last_lr())
    return model.state_dict(), [each.state_dict()["param_groups"] for each in optimizers], lrs


@pytest.mark.parametrize("setup", named(SETUPS)[:3])
def test_weights_are_the_scripts_own_at_the_base_width_and_groups_at_any(setup):
    for width in (BASE, 4 * BASE):
        (ours, *our_groups), (own, *own_groups) = (
            under(folder, trained, width, setup) for folder in (fixed(setup), None)
        )
        assert our_groups == own_groups
        assert distance(ours, own) == 0 if width == BASE else distance(ours, own) > 0.01


def test_the_scripts_own_std_may_change_even_to_the_one_that_mup_gives():
    setup = SETUPS["tied"]
    halved = replace(setup, std=setup.std / 2)
    ours = under(fixed(setup), changes, 4 * BASE, halved, 4)[-1]
    assert miss(ours, by_hand(4 * BASE, halved, 1, 1, 1, 1)) < 1e-3
