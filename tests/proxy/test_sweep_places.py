"""The trials of mupkit's trainer, side by side in processes of their own."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

from mupkit.proxy.sweep_places import cpu_workers
from tests.helpers import ROOT
from tests.jobs.helpers import assert_end
from tests.proxy.helpers import sweep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")

GRID = "--widths 16 32 --lrs 0.003 0.01 1e9 --steps 6 --layers 1"


def trials(out):
    return pd.read_csv(f"{out}/trials.csv").drop(columns="seconds")


def test_losses_are_those_of_one_process(here, capsys):
    for jobs in (1, 2):
        status, said = sweep(capsys, f"{GRID} --search 5 --confirm 0 --jobs {jobs}", f"o{jobs}")
        assert status == 0, said
    pd.testing.assert_frame_equal(trials("o1"), trials("o2"), check_exact=True)
    assert trials("o1")["loss"].nunique() > 8


@pytest.mark.slow
def test_workers_that_cannot_be_forked_load_the_trials_anew(here, capsys, monkeypatch):
    """As they do beside a GPU."""
    assert sweep(capsys, f"{GRID} --jobs 1", "alone")[0] == 0
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    status, said = sweep(capsys, f"{GRID} --jobs 2")
    assert status == 0, said
    pd.testing.assert_frame_equal(trials("alone"), trials("o"), check_exact=True)


def test_each_thread_has_a_worker_if_memory_holds_them():
    torch.set_num_threads(2)
    try:
        assert (cpu_workers(1e6), cpu_workers(1e15)) == (2, 1)
    finally:
        torch.set_num_threads(1)


def test_jobs_are_refused_under_a_launcher(here, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    status, said = sweep(capsys, "--jobs 2")
    assert (status, "each rank takes trials of its own" in said) == (2, True)


def test_range_of_rates_is_explored_under_mup_and_its_control(here, capsys):
    flags = "--widths 16 32 --lrs 2^-10..2^-2 --steps 6 --layers 1 --budget 24"
    status, said = sweep(capsys, f"{flags} --dry-run")
    assert (status, "These are 6 trials" in said, Path("o").exists()) == (0, True, False)
    status, said = sweep(capsys, flags)
    assert status == 0, said
    counts = trials("o").groupby(["parametrization", "width"]).size()
    assert (len(counts), counts.min() >= 3, counts.sum() <= 24) == (4, True, True)
    assert Path("o/target.yml").exists()


@pytest.mark.slow
def test_workers_end_with_a_killed_sweep_and_it_resumes(here, capsys):
    """With two threads in the parent, as a user has: a fork after OpenMP has run must not hang."""
    flags = "--widths 16 32 --lrs 0.001 0.003 0.01 --steps 60 --seq-length 8 --batch-size 2"
    command = [sys.executable, "-m", "mupkit", "sweep", *flags.split(), "--jobs", "2", "--out", "o"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 200
            while not list(Path("o/trials").glob("*.json")):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.02)
            workers = psutil.Process(process.pid).children()
        finally:
            process.kill()
    assert len(workers) == 2
    assert_end(workers)
    assert sweep(capsys, flags)[0] == 0
    assert len(pd.read_csv("o/trials.csv")) == 12
