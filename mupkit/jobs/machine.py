"""Share out this machine's GPUs or cores."""

import os
import shutil
import subprocess

import psutil

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_THREADS = "OMP_NUM_THREADS"


def gpus() -> list[str]:
    """Return the NVIDIA GPUs that this process may use, as CUDA's variable names them."""
    if _VISIBLE in os.environ:
        return [name for name in os.environ[_VISIBLE].split(",") if name.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    return listed.stdout.split() if listed.returncode == 0 else []


def _cores() -> int:
    # A queue or a container may allow only some of them.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return psutil.cpu_count() or 1


def shares(jobs: int | None) -> list[dict[str, str]]:
    """Return the variables of each of `jobs` processes. The default is one for each GPU or core."""
    devices, threads = gpus(), os.environ.get(_THREADS, "")
    cores_each = int(threads) if threads.isdecimal() and int(threads) else 1
    count = jobs or len(devices) or max(1, _cores() // cores_each)
    variables = [{_THREADS: threads or str(max(1, _cores() // count))} for _ in range(count)]
    if devices:
        each = max(1, len(devices) // count)
        for index, share in enumerate(variables):
            first = index * each % len(devices)
            share[_VISIBLE] = ",".join(devices[first : first + each])
    return variables
