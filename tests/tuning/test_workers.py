"""A sweep's trials, side by side in processes of their own."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

from mupkit.errors import MupkitError
from mupkit.tuning.design import Grid
from mupkit.tuning.runner import FolderRunner
from mupkit.tuning.source import Measurement
from mupkit.tuning.sweep_folder import SweepFolder
from mupkit.tuning.workers import forked_pool, worker_count
from tests.helpers import ROOT
from tests.proxy.helpers import sweep, until_killed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")

GRID = "--widths 16 32 --lrs 0.003 0.01 1e9 --steps 6 --layers 1"


def test_losses_are_those_of_one_process(here, capsys):
    for jobs in (1, 2):
        status, said = sweep(capsys, f"{GRID} --jobs {jobs}", out=f"o{jobs}")
        assert status == 0, said
    alone, forked = (pd.read_csv(f"o{n}/trials.csv").drop(columns="seconds") for n in (1, 2))
    pd.testing.assert_frame_equal(alone, forked, check_exact=True)
    assert alone["loss"].nunique() > 4


def call(function, *args):
    return function(*args)


def in_workers(work, items):
    """`work` is a local function, and does not pickle."""
    with forked_pool(2, work) as pool:
        futures = [pool.submit(call, work, item) for item in items]
        return [future.result() for future in as_completed(futures)]


def test_work_leaves_this_process_and_takes_one_thread():
    def place(_):
        return os.getpid(), torch.get_num_threads()

    before = psutil.Process().children()
    torch.set_num_threads(2)
    try:
        assert (worker_count(None, 1e6), worker_count(None, 1e15), worker_count(3, 0)) == (2, 1, 3)
        places = in_workers(place, range(3))
    finally:
        torch.set_num_threads(1)
    assert [(pid == os.getpid(), threads) for pid, threads in places] == [(False, 1)] * 3
    assert psutil.Process().children() == before


def test_runner_takes_any_executor_and_without_one_trains_here(here):
    def train(trial, report):
        return Measurement(float(threading.current_thread() is threading.main_thread()))

    grid, folder = Grid(widths=[8], space={"lr": [0.1, 0.2]}), SweepFolder(here)
    folder.prepare({"base_width": 8}, grid)
    with ThreadPoolExecutor(2) as threads:
        FolderRunner(folder, train, executor=threads).measure(grid.trials()[:2])
    results = FolderRunner(folder, train).measure(grid.trials())
    assert [result.loss for result in results] == [0, 0, 1, 1]


def test_error_in_a_trial_is_raised_and_ends_the_others():
    def work(item):
        if item:
            raise MupkitError("bad trial")
        signal.pause()

    with pytest.raises(MupkitError, match="bad trial"):
        in_workers(work, [0, 1])


def test_ctrl_c_is_left_to_the_parent_which_then_ends_the_workers():
    def work(waits):
        signal.raise_signal(signal.SIGINT)
        return signal.pause() if waits else "went on"

    before = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt), forked_pool(2, work) as pool:
        pool.submit(call, work, True)
        assert pool.submit(call, work, False).exception() is None
        raise KeyboardInterrupt
    assert psutil.Process().children() == before


def test_killed_worker_is_explained():
    with pytest.raises(MupkitError, match=r"killed.*--jobs 1"):
        in_workers(lambda _: signal.raise_signal(signal.SIGKILL), [0, 1])


def test_jobs_are_refused_under_a_launcher(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert worker_count(None, 0) == 1
    with pytest.raises(MupkitError, match="no launcher"):
        worker_count(2, 0)


def assert_end(workers):
    _, left = psutil.wait_procs(workers, timeout=5)
    assert [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE] == []


def test_workers_end_with_a_killed_parent(here):
    def work(name):
        Path(name).touch()
        signal.pause()

    with until_killed(in_workers, work, "ab") as parent:
        while len(list(here.iterdir())) < 2:
            assert parent.is_alive()
            time.sleep(0.02)
        workers = psutil.Process(parent.pid).children()
    assert len(workers) == 2
    assert_end(workers)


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
