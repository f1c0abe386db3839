import json
import math
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch

from mupkit.cli.main import main
from tests.engines import worker
from tests.engines.launch import launch
from tests.helpers import distance
from zoo.plain import NanoGPT

TIED = "{no_weight_tying: false, checkpoint_activations: true, pipe_parallel_size: 2}"


def dies_on_one_rank(width):
    if width == 64 and torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
        raise RuntimeError("rank one is broken")
    return NanoGPT(width)


def killed_on_one_rank(width):
    if width == 64 and torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
        signal.raise_signal(signal.SIGKILL)
    return NanoGPT(width)


class Within:
    """Equals any number in a range, and never NaN."""

    def __init__(self, low=0.0, high=math.inf):
        self.low, self.high = low, high

    def __eq__(self, value):
        return isinstance(value, int | float) and self.low <= value <= self.high

    def __repr__(self):
        return f"<from {self.low} to {self.high}>"


class Says:
    """Equals any text that holds this one."""

    def __init__(self, part):
        self.part = part

    def __eq__(self, text):
        return self.part in text

    def __repr__(self):
        return f"<a text with {self.part!r}>"


EXPECTED = {
    "check": 0,
    "train": 0,
    "sweep": 0,
    "exact": Within(high=1e-3),
    "pipeline": Within(high=1e-6),
    "bf16": Within(high=0.05),
    "fp16": ["pass", Within(high=0.01)],
    # Newton-Schulz runs in bf16, and magnifies the rounding of a gradient's mean over ranks.
    "muon": Within(high=0.1),
    "naive": Within(low=1),
    "guard": ["INFO", "goes on", "The step of", "The init of"],
    "planted": [["learning-rate"], ["probe"]],
    "moved whole": [True, False],
    "streamed": [Within(high=1e-4), True],
    "clipped sgd": [Says("fold=False")],
    "foreign optimizers": [Says("own, AdamW"), Says("own, SGD"), Says("without the optimizer's")],
    # Bytes a weight, of 4 + 4 + 10: each stage halves one more part on two ranks.
    "memory": [[18, 4], [13, 4], [11, 4], [9, 4], [2, 7]],
    "folded zero.Init": Within(high=0.05),
    # Megabytes and descriptors. 50 engines that stayed alive would hold over 200 MB.
    "growth": [Within(-math.inf, 60), Within(-math.inf, 4)],
    "early rank": [2, "timed out"],
    "function sweep": [Within(0.015, 0.025), Within(low=1)],
}
"""The result of each of the worker's cases, by its name up to the colon."""


def _run_cases(launcher, out):
    """Return the names of the cases, once each has had its result on both ranks."""
    (out / "tied.yml").write_text(TIED)
    status, output = launch(launcher, worker.__file__, launcher, out)
    assert status == 0, output[-4000:]
    for rank in range(2):
        results = json.loads((out / f"rank{rank}.json").read_text())
        assert results == {name: EXPECTED[name.partition(":")[0]] for name in results}
        assert results.keys() >= set(worker.QUICK[launcher])
    return results.keys()


def _assert_matches_one_process(launcher, out, names):
    assert main([*worker.CHECK, "--out", f"{out}/alone"]) == 0
    assert main([*worker.TRAIN, "--out", f"{out}/train-alone"]) == 0
    key = ["parametrization", "width", "seed", "t", "module"]
    for name, flags in worker.checks(out, launcher).items():
        if f"train: {name}" in names:
            weights = (torch.load(out / f"train-{n}/model.pt") for n in (name, "alone"))
            assert distance(*weights) < 1e-5, name
        if f"check: {name}" not in names:
            continue
        reference = "alone-tied" if name == "pipe-tied" else "alone"
        if name == "pipe-tied":
            assert main([*worker.CHECK, *flags, "--out", f"{out}/{reference}"]) == 0
        ours, alone = (
            pd.read_csv(out / n / "coords.csv").set_index(key)["l1"] for n in (name, reference)
        )
        if "pipe" in name:  # no one module holds both stages
            alone = alone.drop("(model)", level="module")
        assert ours.notna().all()
        pd.testing.assert_series_equal(ours.sort_index(), alone.sort_index(), rtol=1e-3, obj=name)


def test_no_range_takes_nan():
    assert Within(-math.inf, math.inf) == 1.0
    assert Within(-math.inf, math.inf) != math.nan


def test_deepspeed(tmp_path):
    before = set(Path("/dev/shm").glob("deepspeed*"))
    _assert_matches_one_process("deepspeed", tmp_path, _run_cases("deepspeed", tmp_path))
    assert set(Path("/dev/shm").glob("deepspeed*")) == before


def test_torchrun(tmp_path):
    _assert_matches_one_process("torchrun", tmp_path, _run_cases("torchrun", tmp_path))
    trials = pd.read_csv(tmp_path / "sweep" / "trials.csv")
    assert trials["rank"].value_counts().to_dict() == {0: 4, 1: 4}


@pytest.mark.slow
def test_script_gives_one_report_and_the_verdicts_status(tmp_path):
    flags = ["--model", "zoo.plain:NanoGPT", "--as-is", "--zero-stage", 3, "--out", tmp_path]
    status, output = launch("deepspeed", "scripts/coord_check.py", *worker.CHECK[1:], *flags)
    assert (status, output.count("Verdict: fail")) == (1, 1), output


@pytest.mark.slow
def test_job_ends_with_the_error_of_the_rank_that_raised(tmp_path):
    model = f"{__name__}:dies_on_one_rank"
    flags = ["--model", model, "--as-is", "--out", tmp_path]
    status, output = launch("deepspeed", "--module", "mupkit", *worker.CHECK, *flags)
    assert status == 2
    assert "rank 1: RuntimeError: rank one is broken" in output


@pytest.mark.slow
def test_job_ends_when_a_rank_is_killed(tmp_path):
    flags = ["--model", f"{__name__}:killed_on_one_rank", "--as-is", "--out", tmp_path]
    status, output = launch("deepspeed", "--module", "mupkit", *worker.CHECK, *flags)
    assert status != 0
    assert "Verdict" not in output
