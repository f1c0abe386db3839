import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mupkit.trace import dry_run


def test_step_is_exact_wherever_it_is_taken_and_nothing_else_notices_it():
    stepped, stream = [], torch.get_rng_state()
    with (
        register_optimizer_step_pre_hook(lambda optimizer, *_: stepped.append(optimizer)),
        torch.inference_mode(),
        torch.autocast("cpu"),
        dry_run.isolated([torch.device("cpu")], seed=0),
    ):
        weight = nn.Parameter(torch.zeros(4, 4))
        gradient = torch.randn(4, 4) @ torch.eye(4)
        optimizer = torch.optim.SGD([weight], lr=torch.tensor(0.0))
        dry_run.prepare(optimizer, 0.5)
        dry_run.take_step(optimizer, {weight: gradient})
    assert (weight.is_inference(), gradient.dtype) == (False, torch.float32)
    assert torch.equal(weight, -0.5 * gradient)
    assert torch.is_tensor(optimizer.param_groups[0]["lr"])
    assert (stepped, torch.equal(torch.get_rng_state(), stream)) == ([], True)
