"""benchmarks/study.py in small: 8 times the width, a quarter of the steps, and one seed."""

import pytest

from benchmarks import study
from mupkit.cli.main import main
from mupkit.proxy.sweep_files import SweepSummary, read_tuned

STEPS = 150


@pytest.mark.slow
def test_tuned_constants_carry_to_a_wide_model_and_beat_constants_of_one(here):
    study.write_corpus(here)
    sweep = f"sweep --config proxy.yml --widths 16 --steps {STEPS} --lrs 2^-7 2^-5.5 2^-4"
    assert main([*sweep.split(), "--search", "2", "--confirm", "0", "--out", "tuned"]) == 0

    def loss(kind, width, **settings):
        size = {"width": width, "steps": STEPS, "seed": study.SEEDS[0]}
        return study.train(study.WIDE | study.UNTUNED | size | settings | {"kind": kind})["loss"]

    tuned = {key: read_tuned(here / "tuned").settings[key] for key in ("lr", "weight_decay")}
    narrow, wide = (loss("muP, carried", width, **tuned) for width in (16, 128))
    summary = SweepSummary.load("tuned/summary.json")
    only_lr = loss("muP, only lr tuned", 128, lr=2 ** summary.mup.optima[16].octave)
    sp = loss("SP", 128, lr=2 ** summary.sp.optima[16].octave)
    assert wide < narrow
    assert wide < only_lr
    assert wide < sp
