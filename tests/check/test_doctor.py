import math

import pytest
from torch import nn

import mupkit
from tests.helpers import causes, every, hf
from zoo import cases
from zoo.builtin import neox, text_batches
from zoo.models import MLP, Dials
from zoo.plain import labelled, mlp

DATA = labelled(32, 12)


@pytest.mark.parametrize(
    "build", every(3, [hf("llama"), hf("mixtral"), neox(norm="rmsnorm", init_method_std=1e-3)])
)
def test_doctor_raises_no_false_alarm(build):
    report = mupkit.doctor(build, 32, data=text_batches(2, 16))
    assert report.verdict == "pass", report


def test_doctor_finds_a_multiplier_that_backward_misses():
    report = mupkit.doctor(
        lambda w: MLP(w, Dials(hidden_from_backward=1.1)), 32, data=cases.batches(MLP)
    )
    assert (causes(report), report.findings[0].modules) == (["gradient"], ("first",))


def test_doctor_finds_softmax_before_cross_entropy():
    assert mupkit.doctor(mlp, 32, data=DATA).verdict == "pass"
    (finding,) = mupkit.doctor(lambda w: mlp(w).append(nn.Softmax(-1)), 32, data=DATA).findings
    assert (finding.cause, finding.modules) == ("not-learning", ("7",))
    assert f"guessing gives {math.log(5):.3f}" in finding.message
