import dataclasses
import math
from collections import namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mupkit.check.observe.activations import OutputMeter, why_skipped
from mupkit.trace.tensor_utils import leaves
from tests.helpers import TOKENS, seeded
from zoo.plain import NanoGPT


@dataclasses.dataclass
class Box:
    value: object


class Noisy(nn.Module):
    def forward(self, x):
        mask = torch.full((3, 3), -math.inf).triu(1)
        junk = [None, x > 0, x.long(), x[:0], mask, object(), "text"]
        return {"a": (x, Box(2 * x.half())), "b": namedtuple("Pair", "p q")(3 * x, junk)}


def record(model, *inputs, attention=()):
    meter = OutputMeter()
    with meter.attached(model, attention):
        model(*inputs)
    return {k: total / count for k, (total, count) in meter.collect().items()}, meter.skipped


def test_any_output_is_recorded_or_listed():
    l1, skipped = record(Noisy(), torch.full((400, 400), -2.0))
    assert l1 == {"(model)[a][0]": 2, "(model)[a][1][value]": 4, "(model)[b][p]": 6}
    assert set(skipped.values()) == {
        "None",
        "bool tensor",
        "int64 tensor",
        "empty tensor",
        "additive mask",
        "object object",
        "str object",
    }


def test_module_called_twice_gets_two_rows():
    double = nn.Linear(1, 1, bias=False)
    nn.init.constant_(double.weight, 2)
    assert record(nn.Sequential(double, double), torch.ones(1))[0] == {
        "0": 2,
        "0#2": 4,
        "(model)": 4,
    }


_LEAVES = st.sampled_from([1.0, None, "x", torch.ones(2), torch.ones(2).bool(), torch.ones(0)])


@settings(derandomize=True, database=None)
@given(
    st.lists(_LEAVES), st.lists(st.sampled_from([list, tuple, Box, lambda x: dict(enumerate(x))]))
)
def test_walker_finds_each_float_tensor_once(items, wrappers):
    tree = list(items)
    for wrap in wrappers[:6]:
        tree = [tree[:1], wrap(tree[1:])] if len(tree) > 1 else [wrap(tree)]
    tree.append(tree)
    paths = [path for path, leaf in leaves(tree) if why_skipped(leaf) is None]
    floats = sum(torch.is_tensor(i) and i.is_floating_point() and i.numel() > 0 for i in items)
    assert len(set(paths)) == len(paths) == floats


def test_attention_logits_are_the_same_for_eager_and_fused():
    eager, fused = (
        record(seeded(NanoGPT, 32, s), TOKENS, attention={"attn": "_softmax"})[0]
        for s in ("literal", "sdpa")
    )
    assert eager["attn:logits"] == pytest.approx(fused["attn:logits"], rel=1e-5)
