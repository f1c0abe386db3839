"""Where the trials of mupkit's trainer run. A narrow model cannot keep two threads busy."""

import math
import sys
from collections.abc import Sequence

import psutil
import torch

from mupkit.engines import world
from mupkit.errors import MupkitError
from mupkit.jobs import machine
from mupkit.proxy.sweep import ConfigTrials
from mupkit.tuning import places

_MEMORY_MARGIN = 3  # the estimate of a trial's memory errs low
_PROCESS_BYTES = 1 << 28


def cpu_workers(bytes_each: float) -> int:
    """Return one for each of torch's threads, if memory holds that many trials."""
    room = psutil.virtual_memory().available // (_MEMORY_MARGIN * bytes_each + _PROCESS_BYTES)
    # A worker has one thread, so with few workers most cores would stand idle.
    threads = torch.get_num_threads()
    return threads if room >= threads else 1


def choose_place(
    trials: ConfigTrials, jobs: int | None, slurm: Sequence[str] | None
) -> places.Place:
    """Return the place that `--jobs` and `--slurm` ask for. Raise if a trial cannot fit there."""
    if world.launched() and (slurm is not None or (jobs or 1) > 1):
        raise MupkitError(
            "Under a launcher each rank takes trials of its own, so give no --jobs or --slurm."
        )
    if slurm is not None:
        return places.on_slurm(slurm, jobs)  # each job tests its own node's memory
    needed = trials.require_memory()
    device = trials.engine.device.type if trials.engine.device else "cpu"
    # A forked process cannot use an accelerator, or macOS's libraries.
    may_fork = sys.platform == "linux" and not torch.accelerator.is_available()
    if not (jobs or world.launched()):
        if device == "cuda":
            jobs = torch.cuda.device_count()
        elif may_fork:
            jobs = cpu_workers(needed.host if needed else math.inf)
    if (jobs or 1) == 1:
        return places.HERE
    trials.one_thread = may_fork
    return places.in_workers(machine.shares(jobs), may_fork=may_fork)
