"""Other parametrizations and published choices are named."""

import pytest
import torch

import mupkit
from mupkit import MupkitError
from tests.helpers import causes, every
from zoo import cases
from zoo.models import MLP, Dials, Transformer

SP = {"std": {"readout": -0.5}, "mult": {"readout": 0}}
EVERY_RATE = dict.fromkeys(["input", "hidden", "readout", "vector"], -1)


@pytest.mark.parametrize(
    ("dials", "name"),
    [
        (Dials(ignore_width=True), "the standard parametrization (SP)"),
        (Dials(**SP, rate={"hidden": 0}), "the standard parametrization (SP)"),
        (Dials(**SP, rate={"readout": -1}), "SP with per-layer learning rates"),
        (Dials(**SP, rate=EVERY_RATE), "SP with one learning rate of 1/width"),
        (Dials(rate={"hidden": 0}), None),
        (Dials(**SP | {"std": {"hidden": 0}}, rate={"readout": -1}, zero=("readout",)), None),
    ],
)
def test_standard_parametrizations_are_named_and_broken_mup_is_not(dials, name):
    report = cases.check(MLP, dials, seeds=1)
    assert report.verdict == "fail"
    named = [line.partition(",")[0] for line in report.notes if line.startswith("This is")]
    assert named == ([f"This is {name}"] if name else [])


def test_published_embedding_lr_is_named_and_can_be_accepted():
    chosen = Dials(rate={"input": -0.5})
    (finding,) = cases.check(Transformer, chosen, seeds=1).findings
    assert "a published choice, as in u-muP and nanochat" in finding.message
    for dials in (chosen, Dials()):
        accepted = cases.check(Transformer, dials, embedding_lr_exponent=-0.5)
        assert accepted.verdict == "pass", accepted
        assert any("width^-0.5 is accepted" in line for line in accepted.notes)


@pytest.mark.parametrize(
    ("architecture", "dials"),
    every(
        2,
        [
            (Transformer, Dials(rate={"input": -1})),
            (Transformer, Dials(rate={"input": -0.5}, tied=True)),
            (MLP, Dials(rate={"input": -0.5})),
        ],
    ),
)
def test_accepting_it_excuses_nothing_else(architecture, dials):
    report = cases.check(architecture, dials, embedding_lr_exponent=-0.5, seeds=1)
    assert causes(report) == ["learning-rate"]
    assert "published" not in report.findings[0].message


@pytest.mark.parametrize("value", [0.5, float("nan"), "-0.5", None])
def test_other_exponent_is_refused(value):
    with pytest.raises(MupkitError, match="embedding_lr_exponent must be a number from -1 to 0"):
        mupkit.coord_check(
            MLP, [32, 64], data=[], optimizer=torch.optim.Adam, embedding_lr_exponent=value
        )


def test_scheduler_that_reads_another_key_is_sound_and_the_key_is_named():
    scheduler = cases.writes(lambda t, group: cases.cosine(t) * group["factor"])
    (finding,) = cases.check(MLP, Dials(rate={"hidden": 0}, scheduler=scheduler)).findings
    assert finding.cause == "learning-rate"
    assert "takes each group's lr from its 'factor'" in finding.mend
    deaf = cases.writes(lambda t, group: cases.cosine(t))
    assert causes(cases.check(MLP, Dials(rate={"hidden": 0}, scheduler=deaf))) == ["scheduler"]
