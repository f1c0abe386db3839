import pytest
import torch
from torch import nn

from mupkit.trace.half import fp32_matmul_on_cpu
from mupkit.trace.tape import Tape


@pytest.mark.parametrize(
    ("kind", "precision", "rerouted"),
    [
        (torch.optim.Muon, "fp32", True),
        (torch.optim.AdamW, "bf16", True),
        (torch.optim.AdamW, "fp32", False),
    ],
)
def test_half_matmuls_go_through_float32_and_keep_their_result(kind, precision, rerouted):
    a, b, c = torch.randn(3, 48, 48).bfloat16()
    optimizer = kind([torch.zeros(2, 2, requires_grad=True)])
    with Tape(nn.Module()) as tape, fp32_matmul_on_cpu(optimizer, precision):
        found = torch.addmm(a, b, c, beta=3, alpha=-2)
    (matmul,) = (op for op in tape.ops if op.name == "addmm")
    assert (matmul.args[0].dtype == torch.float32) == rerouted
    torch.testing.assert_close(found, torch.addmm(a, b, c, beta=3, alpha=-2), atol=0.1, rtol=0.02)
