"""Steps in one process. The launchers' are in `distributed`."""

import pytest
import torch

from mupkit.engines.half import quick_products


@pytest.mark.parametrize(
    ("kind", "precision", "rerouted"),
    [
        (torch.optim.Muon, "fp32", True),
        (torch.optim.AdamW, "bf16", True),
        (torch.optim.AdamW, "fp32", False),
    ],
)
def test_half_products_go_through_float32_and_keep_their_result(kind, precision, rerouted):
    a, b, c = torch.randn(3, 48, 48).bfloat16()
    optimizer = kind([torch.zeros(2, 2, requires_grad=True)])
    with torch.profiler.profile(record_shapes=True) as run, quick_products(optimizer, precision):
        found = torch.addmm(a, b, c, beta=3, alpha=-2)
    dtypes = {event.input_dtypes[0] for event in run.events() if event.name == "aten::addmm"}
    assert ("float" in dtypes) == rerouted
    torch.testing.assert_close(found, torch.addmm(a, b, c, beta=3, alpha=-2), atol=0.1, rtol=0.02)
