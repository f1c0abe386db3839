import pytest
import torch

import mupkit
from zoo.builtin import neox


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("plain", {}, "make_optimizer"),
        ("muon", {"zero_optimization": {"stage": 1}}, "flat shards"),
        ("adamw", {"fp16": {"enabled": True}}, "loss scale that it never applied"),
        (None, {"optimizer": {"type": "Lamb"}}, "no muP rule"),
        ("adamw", {"optimizer": {"type": "Adam"}}, "not both"),
        (
            "adamw",
            {"zero_optimization": {"stage": 3, "offload_optimizer": {"ratio": 0.5}}},
            "offload",
        ),
    ],
)
def test_set_up_that_would_lose_the_scaling_is_refused(kind, config, reason):
    model = mupkit.parametrize(neox(), 64, 32)
    optimizer = (
        torch.optim.AdamW(model.parameters())
        if kind == "plain"
        else kind and mupkit.make_optimizer(model, kind)
    )
    with pytest.raises(mupkit.MupkitError, match=reason):
        mupkit.deepspeed_initialize(model, config, optimizer=optimizer)
