import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from mupkit.errors import MupkitError
from mupkit.jobs import machine
from mupkit.jobs.local import LocalPool
from mupkit.jobs.pools import Failure, InProcess, OnExecutor
from mupkit.jobs.retries import run_all
from tests.jobs.helpers import assert_end
from tests.jobs.one_node import until
from tests.proxy.helpers import until_killed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")

SHARES = [{"SHARE": "a"}, {"SHARE": "b"}]


def outcomes(pool, items, retries=0):
    with closing(pool):
        calls = {str(item): (item,) for item in items}
        return dict(run_all(pool, calls, retries, lambda name, failure: None))


def test_each_worker_has_its_own_share_and_none_is_left(here):
    def place(name):  # a local function does not pickle
        Path(name).touch()
        until(lambda: len(os.listdir()) == 2)
        return os.getpid(), os.environ["SHARE"]

    before = psutil.Process().children()
    pids, shares = zip(*outcomes(LocalPool(place, SHARES), "xy").values(), strict=True)
    assert (len({os.getpid(), *pids}), sorted(shares)) == (3, ["a", "b"])
    assert psutil.Process().children() == before


def test_bad_input_is_raised_and_ends_the_other_calls():
    def work(is_bad):
        if is_bad:
            raise MupkitError("bad trial")
        signal.pause()

    with pytest.raises(MupkitError, match="bad trial"):
        outcomes(LocalPool(work, SHARES), [False, True], retries=5)


def test_killed_worker_costs_an_attempt_and_the_pool_goes_on(here):
    def work(name):
        if name == "always" or not Path(name).exists():
            Path(name).touch()
            signal.raise_signal(signal.SIGKILL)
        return name

    found = outcomes(LocalPool(work, SHARES[:1]), ["once", "always"], retries=1)
    assert (found["once"], "want of memory" in found["always"].problem) == ("once", True)


def test_workers_end_with_a_killed_parent(here):
    def work(name):
        Path(name).touch()
        signal.pause()

    with until_killed(lambda: outcomes(LocalPool(work, SHARES), "ab")) as parent:
        until(lambda: len(os.listdir()) == 2)
        workers = psutil.Process(parent.pid).children()
    assert_end(workers)


@pytest.mark.parametrize(("failure", "count"), [(Failure("no"), 3), (Failure("no", "", True), 1)])
def test_retries_are_bounded_and_come_before_new_calls(failure, count):
    calls = []

    def work(name):
        calls.append(name)
        return failure if name == "bad" else name

    assert outcomes(InProcess(work), ["bad", "good"], retries=2) == {"bad": failure, "good": "good"}
    assert calls == ["bad"] * count + ["good"]


def test_users_executor_stays_open_and_its_errors_are_failures():
    with ThreadPoolExecutor(2) as threads:
        found = outcomes(OnExecutor(lambda x: 1 / x, threads), [0, 2])
        assert threads.submit(abs, -1).result() == 1
    assert (found["2"], "ZeroDivisionError" in found["0"].problem) == (0.5, True)


def test_broken_executor_is_named():
    with ProcessPoolExecutor(1) as pool, pytest.raises(MupkitError, match="takes no more work"):
        outcomes(OnExecutor(os._exit, pool), [1], retries=1)


@pytest.mark.parametrize(
    ("visible", "jobs", "expected"),
    [
        ("4,5,7", None, ["4", "5", "7"]),
        ("0,1,2,3", 2, ["0,1", "2,3"]),
        ("0,1", 1, ["0,1"]),
        ("0,1", 3, ["0", "1", "0"]),
        ("", 2, [None, None]),
    ],
)
def test_gpus_are_shared_out(visible, jobs, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [share.get("CUDA_VISIBLE_DEVICES") for share in machine.shares(jobs)] == expected


def test_without_a_gpu_each_core_has_a_process(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("OMP_NUM_THREADS")
    cores = len(os.sched_getaffinity(0))
    assert machine.shares(None) == [{"OMP_NUM_THREADS": "1"}] * cores
    assert machine.shares(1) == [{"OMP_NUM_THREADS": str(cores)}]
