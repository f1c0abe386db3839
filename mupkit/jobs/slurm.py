"""What mupkit asks of Slurm itself. submitit makes the jobs."""

import os
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mupkit.errors import MupkitError, require

STOPPED = {
    "BOOT_FAIL", "CANCELLED", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip
"""The states of a job that Slurm ended."""
ENDED = {"COMPLETED", "FAILED", *STOPPED}
_SUBMITITS_NAMES = {
    "timeout_min": ("time", ""),
    "mem_gb": ("mem", "G"),
    "tasks_per_node": ("ntasks_per_node", ""),
    "name": ("job_name", ""),
}
"""For each, sbatch's name and the unit."""
_RESERVED = {
    "array": "mupkit makes the arrays",
    "array_parallelism": "--jobs limits the number of jobs",
    "error": "the jobs' logs go to --out",
    "output": "the jobs' logs go to --out",
    "requeue": "mupkit submits a pre-empted job again itself",
}


def read_options(words: Sequence[str]) -> dict[str, Any]:
    """Return sbatch's options from `NAME=VALUE` or a bare `NAME`. Raise if Slurm cannot be used."""
    options: dict[str, Any] = {}
    for word in words:
        name, equals, value = word.partition("=")
        name = name.replace("-", "_").removeprefix("slurm_")
        if not (name.isidentifier() and value.isprintable()):
            raise MupkitError(f"--slurm takes sbatch's options, as partition=gpu, not {word!r}.")
        if name in _RESERVED:
            raise MupkitError(f"--slurm cannot take {name}: {_RESERVED[name]}.")
        name, unit = _SUBMITITS_NAMES.get(name, (name, ""))
        options[name] = value + unit if equals else True
    require("submitit", "slurm")
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(program):
            raise MupkitError(f"--slurm needs Slurm's {program}, which is not on the PATH.")
    return options


def executor_for(options: dict[str, Any], folder: Path, most_at_once: int) -> Any:
    """Return submitit's executor, for jobs with these options."""
    if "%" in str(folder.absolute()):
        raise MupkitError(
            f"Slurm would fill in the % of {folder.absolute()}. Choose another --out."
        )
    executor = require("submitit", "slurm").SlurmExecutor(folder)
    executor.update_parameters(
        job_name="mupkit",
        time=None,  # the partition's, where submitit would allow five minutes
        wckey=None,
        signal_delay_s=0,  # no call can save itself, so a warning would only cut it short
        stderr_to_stdout=True,
        use_srun=False,  # a call runs once, and its command may use srun
        array_parallelism=most_at_once,
        additional_parameters={"no_requeue": True, **options},
    )
    return executor


def _ask(*command: str) -> str | None:
    """Return what a command of Slurm's printed, or None if it failed."""
    # These variables are defaults for its flags, and could hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.stdout if done.returncode == 0 else None


def states() -> dict[str, str] | None:
    """Return the state of each of the user's jobs by its id, or None if Slurm does not answer.

    submitit asks sacct, which knows nothing on a cluster without accounting.
    """
    flags = "--all", "--array", "--noheader", "--states=all", "--format=%i %T"
    listed = _ask("squeue", f"--user={os.getuid()}", *flags)
    if listed is None:
        return None
    return {job: state for job, _, state in (line.partition(" ") for line in listed.splitlines())}


def cancel(ids: Collection[str]) -> bool:
    """Cancel jobs, and return whether Slurm took the order."""
    return not ids or _ask("scancel", "--quiet", *ids) is not None
