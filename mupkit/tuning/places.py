"""Where a sweep's trials run."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mupkit.errors import MupkitError
from mupkit.jobs import cluster, slurm
from mupkit.jobs.local import LocalPool
from mupkit.jobs.pools import InProcess, OnExecutor, Pool
from mupkit.tuning.trials import TrialResult


@dataclass(frozen=True)
class Place:
    open: Callable[[Callable[..., Any], Path], Pool[TrialResult]]
    """(the function, a folder for jobs) -> the pool."""
    shares_memory: bool = False
    """Whether the function gets there without being pickled."""
    is_cluster: bool = False


HERE = Place(lambda function, _: InProcess(function), shares_memory=True)


def in_workers(shares: Sequence[Mapping[str, str]], *, may_fork: bool = True) -> Place:
    """Return local processes, each with its share of the machine."""
    forks = may_fork and sys.platform == "linux"
    return Place(lambda function, _: LocalPool(function, shares, forks=forks), shares_memory=forks)


def on_slurm(options: Sequence[str], jobs: int | None) -> Place:
    """Return a queue, in which at most `jobs` stand at once. `options` are `--slurm`'s."""
    read, room = slurm.read_options(options), min(jobs or cluster.ROOM, cluster.ROOM)

    def open_pool(function: Callable[..., Any], folder: Path) -> Pool[TrialResult]:
        executor = slurm.executor_for(read, folder, room)
        return cluster.Cluster(function, executor, folder, TrialResult, room)

    return Place(open_pool, is_cluster=True)


def on_executor(executor: Any) -> Place:
    """Return the user's own executor: one of `concurrent.futures`, or of submitit."""
    if cluster.is_submitit(executor):
        return Place(
            lambda function, folder: cluster.Cluster(function, executor, folder, TrialResult),
            is_cluster=True,
        )
    if isinstance(executor, type) or not hasattr(executor, "submit"):
        raise MupkitError(
            f"executor must be a concurrent.futures.Executor or submitit's, not {executor!r:.80}."
        )
    return Place(lambda function, _: OnExecutor(function, executor))
