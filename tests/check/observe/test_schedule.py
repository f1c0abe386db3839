import pytest
import torch

from tests.helpers import causes
from zoo import cases
from zoo.models import MLP, Dials


@pytest.mark.parametrize(("floor", "found"), [(0.0, []), (1e-4, ["scheduler"])])
def test_scheduler_that_takes_the_step_is_audited_to_its_end(floor, found):
    class ByStep:
        def __init__(self, optimizer):
            self.rates = [(group, group["lr"]) for group in optimizer.param_groups]

        def step(self, epoch):
            for group, rate in self.rates:
                group["lr"] = max(floor, rate * (1 - epoch / 3000))

    report = cases.check(MLP, Dials(scheduler=ByStep))
    assert (causes(report), report.doubts) == (found, [])


def test_schedule_that_outlasts_its_audit_is_inconclusive():
    dials = Dials(scheduler=lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 10**8, 1e-4))
    report = cases.check(MLP, dials)
    assert report.verdict == "inconclusive"
    assert "schedule_steps" in str(report)
    assert cases.check(MLP, dials, schedule_steps=100).verdict == "pass"
