"""The kind of each layer, in a block that computes its attention itself."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mupkit


class Block(nn.Module):
    def __init__(self, width, projects):
        super().__init__()
        self.v, self.k, self.q, self.up, self.down = (nn.Linear(width, width) for _ in range(5))
        self.out = nn.Linear(width, width) if projects else nn.Identity()

    def forward(self, x):
        v, k, q = (layer(x)[:, None] for layer in (self.v, self.k, self.q))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v)[:, 0])
        return x + self.down(self.up(x).relu())


@pytest.mark.parametrize("projects", [True, False])
def test_only_the_projections_are_attention(projects):
    def build(width):
        return nn.Sequential(nn.Linear(4, width), Block(width, projects), nn.Linear(width, 3))

    report = mupkit.coord_check(
        build,
        [16, 32],
        data=[torch.randn(4, 5, 4)] * 2,
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=lambda model: torch.optim.Adam(model.parameters()),
        steps=2,
        seeds=1,
    )
    attention = set(report.frame.query("kind == 'attention'")["module"])
    assert attention == {"1.q", "1.k", "1.v"} | ({"1.out"} if projects else set())
    assert report.settings["model"] == "Sequential"
