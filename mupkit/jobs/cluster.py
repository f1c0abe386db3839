"""A pool whose calls are jobs of a submitit executor. Slurm's outlast this process."""

import pickle
import secrets
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from mupkit.errors import MupkitError, MupkitWarning, require
from mupkit.jobs import slurm
from mupkit.jobs.pools import Calls, Failure, Pool, Result, Stopped, stop
from mupkit.util import files
from mupkit.util.stored import Data, Versioned, validated

JOBS = "mupkit-jobs"
"""The folder for a command's jobs. It is cleared out, so its name must be no user's."""
ROOM = 1000
"""By default, Slurm takes no larger array."""
_INDEX = "submitted.json"
_POLL_SECONDS = 0.5, 30.0
_FILE_LAG_SECONDS = 60
"""A network's file system may take this long to show what another node wrote."""


class _Index(Versioned):
    FORMAT = "jobs"

    ids: dict[str, Annotated[str, Field(pattern=r"^\d+(_\d+)?$")]]
    """Slurm's, by the name of each call whose outcome has not been taken."""


class _Outcome(Data):
    """What a job leaves. submitit's own result is a pickle, which would be unsafe to pick up."""

    result: Any = None
    failure: tuple[str, str, bool] | None = None
    bad_input: str | None = None


def _outcome_file(function_file: Path, job_id: str) -> Path:
    return function_file.with_name(f"{job_id}.json")


def _outcome_of(function_file: Path, arguments: tuple[Any, ...]) -> _Outcome:
    try:
        result = pickle.loads(function_file.read_bytes())(*arguments)
    except MupkitError as error:
        return _Outcome(bad_input=str(error))
    except Stopped:
        result = Failure("It was cancelled, pre-empted or out of time.")
    except Exception as error:
        result = Failure.of(error, traceback.format_exc())
    if isinstance(result, Failure):
        return _Outcome(failure=(result.problem, result.details, result.is_final))
    return _Outcome(result=result)


def _run_job(function_file: Path, arguments: tuple[Any, ...]) -> None:
    """Make one call, inside a job."""
    # submitit ignores SIGTERM. A script that stops politely on it would then seem to have finished.
    before = signal.signal(signal.SIGTERM, stop)
    outcome = _outcome_of(function_file, arguments)
    signal.signal(signal.SIGTERM, before)
    job = require("submitit", "slurm").JobEnvironment()
    if job.global_rank == 0:
        outcome.save(_outcome_file(function_file, job.job_id))


def is_submitit(executor: object) -> bool:
    return hasattr(executor, "map_array")


def submitted(folder: Path) -> dict[str, str]:
    """Return the ids of the jobs that a killed process left in a folder, by their calls' names."""
    return dict(_Index.load(folder / _INDEX).ids) if (folder / _INDEX).exists() else {}


class Cluster(Pool[Result]):
    """Submits job arrays. A call with the name of a job that is on record in `folder` adopts it.

    Results are stored as JSON, and read as the type that the function `returns`.
    """

    def __init__(
        self,
        function: Callable[..., Result | Failure],
        executor: Any,
        folder: Path,
        returns: type[Result],
        room: int = ROOM,
    ) -> None:
        self.room = room
        self._submitit = require("submitit", "slurm")
        self._executor, self._returns = executor, returns
        self._folder = files.private_folder(folder)
        self._left = {
            name: self._submitit.SlurmJob(executor.folder, job_id)
            for name, job_id in submitted(folder).items()
        }
        self._jobs: dict[str, Any] = {}
        self._unsent: dict[str, tuple[Any, ...]] = {}
        self._ended_at: dict[str, float] = {}
        self._changed_at = time.monotonic()
        self._function_file = self._store(function)

    def _store(self, function: Callable[..., Any]) -> Path:
        """Pickle the function once, for its owner alone: it may hold a command's secrets."""
        paths = self._submitit.core.utils.JobPaths
        shared = files.prepare_folder(paths.get_first_id_independent_folder(self._executor.folder))
        path = shared / f"function-{secrets.token_hex(4)}.pkl"
        try:
            content = require("cloudpickle", "slurm").dumps(function)
        except (pickle.PicklingError, TypeError) as error:
            raise MupkitError(f"The function cannot be sent to a job: {error}.") from error
        with files.open_private(path, "xb") as file:
            file.write(content)
        return path

    def _slurm_ids(self) -> dict[str, str]:
        jobs = (self._left | self._jobs).items()
        return {name: job.job_id for name, job in jobs if isinstance(job, self._submitit.SlurmJob)}

    def _record(self) -> None:
        _Index(ids=self._slurm_ids()).save(self._folder / _INDEX)

    def cancel_left(self, but: Collection[str]) -> None:
        """Cancel the jobs that a killed process left, apart from those of these calls."""
        others = [self._left.pop(name).job_id for name in self._left.keys() - but]
        slurm.cancel(others)

    def start(self, calls: Calls) -> None:
        for name, arguments in calls.items():
            if name in self._left:
                self._jobs[name] = self._left.pop(name)
            else:
                self._unsent[name] = arguments

    def _submit(self) -> None:
        run = partial(_run_job, self._function_file)
        try:
            jobs = self._executor.map_array(run, [*self._unsent.values()])
        except self._submitit.core.utils.FailedJobError as error:
            if self._jobs:
                return  # the queue may be full, or its controller down for a while
            advice = "If it limits the jobs in its queue, lower --jobs."
            raise MupkitError(f"Slurm refused the jobs: {str(error).strip()}\n{advice}") from error
        self._jobs.update(zip(self._unsent, jobs, strict=True))
        self._unsent, self._changed_at = {}, time.monotonic()
        self._record()

    def _outcome(self, job: Any, state: str | None) -> Result | Failure | None:
        """Return how a job that has left the queue ended, or None if its file may yet appear."""
        file, log = _outcome_file(self._function_file, job.job_id), job.paths.stdout
        if state in slurm.STOPPED:
            return Failure(f"Slurm ended job {job.job_id}: {state}.")
        if not file.exists():
            waited = time.monotonic() - self._ended_at.setdefault(job.job_id, time.monotonic())
            if state != "FAILED" and waited < _FILE_LAG_SECONDS:
                return None
            return Failure(f"Job {job.job_id} left no result. Its log is {log}.", files.tail(log))
        outcome = _Outcome.load(file)
        if outcome.bad_input:
            raise MupkitError(outcome.bad_input)
        if outcome.failure:
            return Failure(*outcome.failure)
        return validated(self._returns, outcome.result, file)

    def _collect(self) -> dict[str, Result | Failure]:
        """Return the outcomes of the jobs that have ended."""
        on_slurm = self._slurm_ids()
        states = slurm.states() if on_slurm else {}
        outcomes = {}
        for name, job in self._jobs.items():
            state = (states or {}).get(job.job_id)
            if name not in on_slurm:
                has_ended = job.done()
            elif states is None:
                has_ended = _outcome_file(self._function_file, job.job_id).exists()
            else:
                has_ended = state is None or state in slurm.ENDED
            if has_ended and (outcome := self._outcome(job, state)) is not None:
                outcomes[name] = outcome
        return outcomes

    def wait(self) -> Mapping[str, Result | Failure]:
        # By now the caller has stored the last outcomes, so a kill before this loses none.
        self._record()
        while True:
            if self._unsent:
                # On a thread, Ctrl-C cannot come between a submission and its record.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(self._submit).result()
            if outcomes := self._collect():
                self._jobs = {name: job for name, job in self._jobs.items() if name not in outcomes}
                return outcomes
            # Short jobs are noticed soon, and long ones do not load the controller.
            least, most = _POLL_SECONDS
            time.sleep(min(most, max(least, (time.monotonic() - self._changed_at) / 20)))

    def withdraw(self) -> list[str]:
        states = slurm.states() if self._slurm_ids() else None
        ids = {name: job.job_id for name, job in self._jobs.items()}
        queued = [name for name in ids if states and states.get(ids[name]) == "PENDING"]
        if not slurm.cancel([ids[name] for name in queued]):
            return []
        for name in queued:
            del self._jobs[name]
        return queued

    def close(self) -> None:
        ids = self._slurm_ids()
        for name in self._jobs.keys() - ids.keys():
            self._jobs[name].cancel(check=False)
        if not slurm.cancel([*ids.values()]):
            message = f"Slurm did not cancel the jobs in {self._folder / _INDEX}. Use scancel."
            warnings.warn(message, MupkitWarning, stacklevel=1)
            return
        for path in (
            self._function_file,
            *self._folder.glob("*.pkl"),
            *self._folder.glob("*.json"),
        ):
            with suppress(OSError):
                path.unlink()
