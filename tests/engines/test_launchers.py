import json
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


def _run_cases(launcher, out):
    (out / "tied.yml").write_text(TIED)
    status, output = launch(launcher, worker.__file__, launcher, out)
    assert status == 0, output[-4000:]
    ranks = [json.loads((out / f"rank{rank}.json").read_text()) for rank in range(2)]
    for results in ranks:
        assert not {name: text for name, text in results.items() if isinstance(text, str)}
        assert {v for k, v in results.items() if k.startswith(("check", "train"))} == {0}
        assert not {k: v for k, v in results.items() if k.startswith("exact") and v > 1e-3}
        for scaled, grouped, *faults in (v for k, v in results.items() if k.startswith("guard")):
            assert (scaled, faults) == ("INFO", ["The step of", "The init of"])
            assert grouped in ("INFO", "WARNING")  # ZeRO hides which group holds a small tensor
        assert results["planted"] == [["learning-rate"], ["probe"]]
        assert results["moved whole"] == [True, False]
        assert results["streamed"] == [pytest.approx(0, abs=1e-4), True]
    return ranks


def _assert_matches_one_process(launcher, out, trained):
    assert main([*worker.CHECK, "--out", f"{out}/alone"]) == 0
    assert main([*worker.TRAIN, "--out", f"{out}/train-alone"]) == 0
    key = ["parametrization", "width", "seed", "t", "module"]
    for name, flags in worker.checks(out, launcher).items():
        reference = "alone-tied" if name == "pipe-tied" else "alone"
        if name == "pipe-tied":
            assert main([*worker.CHECK, *flags, "--out", f"{out}/{reference}"]) == 0
        ours, alone = (
            pd.read_csv(out / n / "coords.csv").set_index(key)["l1"] for n in (name, reference)
        )
        if "pipe" in name:  # no one module holds both stages
            alone = alone.drop("(model)", level="module")
        pd.testing.assert_series_equal(ours.sort_index(), alone.sort_index(), rtol=1e-3, obj=name)
    for name in trained:
        assert (
            distance(*(torch.load(out / f"train-{n}" / "model.pt") for n in (name, "alone"))) < 1e-5
        ), name


def test_deepspeed(tmp_path):
    before = set(Path("/dev/shm").glob("deepspeed*"))
    for results in _run_cases("deepspeed", tmp_path):
        assert not {k: v for k, v in results.items() if k.startswith("bf16") and v > 0.05}
        assert not {k: v for k, v in results.items() if "pipeline " in k and v > 1e-6}
        for name in ("zero0", "zero1", "zero2", "zero3", "two stages"):
            assert results[f"fp16: {name}"] == ["pass", pytest.approx(0, abs=0.01)]
        assert results["naive"] > 1
        assert "fold=False" in results["clipped sgd"][0]
        rebuilt, second, bypassed = results["foreign optimizers"]
        assert ("own, AdamW" in rebuilt, "own, SGD" in second) == (True, True)
        assert "without the optimizer's step" in bypassed
        # Bytes a weight, of 4 + 4 + 10: each stage halves one more part on two ranks.
        assert results["memory"] == [[18, 4], [13, 4], [11, 4], [9, 4], [2, 7]]
        assert results["folded zero.Init"] < 0.05
        for megabytes, descriptors in (results["growth: zero"], results["growth: pipeline"]):
            assert megabytes < 60  # 50 engines that stayed alive would hold over 200
            assert descriptors < 5
    _assert_matches_one_process("deepspeed", tmp_path, ["zero3", "pipe"])
    assert set(Path("/dev/shm").glob("deepspeed*")) == before


def test_torchrun(tmp_path):
    for results in _run_cases("torchrun", tmp_path):
        # Newton-Schulz runs in bf16, and magnifies the rounding of a gradient's mean over ranks.
        assert not {k: v for k, v in results.items() if k.startswith("muon") and v > 0.1}
        assert results["early rank"] == [2, "timed out"]
        lr, pruned = results["function sweep"]
        assert (0.015 < lr < 0.025, pruned > 0) == (True, True)
    _assert_matches_one_process("torchrun", tmp_path, ["ddp", "fsdp2"])
    trials = pd.read_csv(tmp_path / "sweep" / "trials.csv")
    assert trials["rank"].value_counts().to_dict() == {0: 4, 1: 4}


def test_script_gives_one_report_and_the_verdicts_status(tmp_path):
    flags = ["--model", "zoo.plain:NanoGPT", "--as-is", "--zero-stage", 3, "--out", tmp_path]
    status, output = launch("deepspeed", "scripts/coord_check.py", *worker.CHECK[1:], *flags)
    assert (status, output.count("Verdict: fail")) == (1, 1), output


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
