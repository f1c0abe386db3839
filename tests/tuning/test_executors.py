"""`mupkit.sweep` on an executor."""

import math
import os
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pandas as pd
import pytest
import submitit

import mupkit

pytestmark = pytest.mark.filterwarnings("ignore::mupkit.MupkitWarning")

SPACE = {"lr": [0.001, 0.002, 0.004, 0.008, 0.016]}


def valley(width, lr, seed=0):
    return math.nan if lr > 0.01 else 2 + 8 / width + math.log2(lr / 0.003) ** 2 / 30 + seed / 1e6


def frame(executor, train=valley, **options):
    result = mupkit.sweep(train, [64, 256], SPACE, executor=executor, **options)
    return result.frame.drop(columns="seconds")


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_every_stage_gives_what_it_does_in_this_process(kind):
    with kind(2) as executor:
        pd.testing.assert_frame_equal(frame(executor, search=9), frame(None, search=9))


def test_trials_leave_this_thread_only_for_an_executor():
    def train(width, lr):
        return float(threading.current_thread() is threading.main_thread())

    with ThreadPoolExecutor(2) as threads:
        assert ({*frame(threads, train)["loss"]}, {*frame(None, train)["loss"]}) == ({0}, {1})


def test_submitits_executor_takes_a_closure(tmp_path):
    executor, parent = submitit.AutoExecutor(tmp_path / "%j", cluster="debug"), os.getpid()
    found = frame(executor, lambda width, lr: valley(width, lr) + os.getpid() - parent)
    assert [*found["loss"]] == pytest.approx([*frame(None)["loss"]])
    assert [*tmp_path.glob("function*")] == []


def test_error_is_retried_and_is_never_a_loss():
    attempts = Counter()

    def train(width, lr):
        attempts[width, lr] += 1
        if attempts[width, lr] == 1 or (width, lr) == (256, 0.002):
            raise OSError("the node is gone")
        return valley(width, lr)

    with ThreadPoolExecutor(2) as threads:
        result = mupkit.sweep(train, [64, 256], SPACE, executor=threads, retries=3)
    assert (len(result.frame), attempts[256, 0.002], attempts[64, 0.002]) == (9, 4, 2)
    assert result.failures[["width", "lr"]].values.tolist() == [[256, 0.002]]
    assert "the node is gone" in result.failures["problem"][0]
    assert any("1 at width 256" in text for text in result.warnings)


@pytest.mark.parametrize("fails", ["search", "fresh seeds", "other lengths"])
def test_later_stage_whose_trials_all_fail_leaves_the_grids_optimum(fails):
    def train(width, lr, seed, steps):
        is_search = seed == 0 and lr not in SPACE["lr"]
        if {"search": is_search, "fresh seeds": seed > 0, "other lengths": steps > 10}[fails]:
            raise OSError
        return valley(width, lr, seed)

    with ThreadPoolExecutor(2) as threads:
        options = {"search": 4, "steps": 10, "vary_steps": [20], "executor": threads}
        result = mupkit.sweep(train, [64, 256], SPACE, **options)
    assert (len(result.failures) > 0, result.best["lr"]) == (True, pytest.approx(0.003, rel=0.2))
    assert result.plot().axes


def test_broken_function_is_not_tried_on_all_that_is_queued():
    tried = []

    def train(width, lr, seed):
        tried.append(time.sleep(0.02))
        raise OSError("no corpus")

    with ThreadPoolExecutor(2) as threads, pytest.raises(mupkit.MupkitError, match="no corpus"):
        frame(threads, train, seeds=50)
    assert len(tried) < 250


def test_function_that_cannot_reach_the_executor_stops_the_sweep():
    with ProcessPoolExecutor(1) as pool, pytest.raises(mupkit.MupkitError, match="pickle"):
        frame(pool, lambda width, lr: 1.0)
    with pytest.raises(mupkit.MupkitError, match="executor must be"):
        frame(ThreadPoolExecutor)
