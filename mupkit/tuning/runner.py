"""Train the trials that a sweep's folder lacks, on any pool."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from mupkit.errors import MupkitError
from mupkit.jobs.pools import Failure, Pool
from mupkit.jobs.retries import run_all
from mupkit.tuning.search import is_hopeless
from mupkit.tuning.source import Train, TrialSource
from mupkit.tuning.sweep_folder import SweepFolder
from mupkit.tuning.trials import FailedTrial, Size, Trial, TrialResult
from mupkit.util.limits import RETRIES
from mupkit.util.runs import ALONE, Ranks

_FIRST_TRIALS = 3
"""If so many fail before any has a result, the fault is in the set-up."""


def run_trial(
    train: Train, together: Ranks, trial: Trial, inputs: Any, rivals: Sequence[TrialResult]
) -> TrialResult | Failure:
    """Train and time one trial. A search's is pruned if it falls far behind its rivals.

    The ranks that train it `together` all take the first one's losses.
    """
    began = time.perf_counter()
    pruned = False
    reports = {}

    def report(step: int, loss: float) -> bool:
        nonlocal pruned
        if trial.search is not None and math.isfinite(loss := together.gather(loss)[0]):
            reports[step] = loss
            pruned = pruned or is_hopeless(step, loss, rivals)
        return not pruned

    measured = train(inputs, report)
    if isinstance(measured, Failure):
        return measured
    loss = together.gather(measured.loss)[0]
    return TrialResult(
        **dict(trial),
        loss=math.nan if pruned else loss,
        diverged=not (pruned or math.isfinite(loss)),
        pruned=pruned,
        reports=reports,
        flops=measured.flops,
        losses_given=measured.losses_given,
        seconds=round(time.perf_counter() - began, 2),
        rank=0,
    )


def _sizes_in_turn(trials: Sequence[Trial]) -> list[Trial]:
    """Mix the sizes, so that the pace so far tells the time left, and a size that fails shows."""
    by_size: dict[Size, deque[Trial]] = defaultdict(deque)
    for trial in trials:
        by_size[trial.size].append(trial)
    # Each starts at another point, so that the first trials have only the set-up in common.
    for index, row in enumerate(by_size.values()):
        row.rotate(-index * len(row) // len(by_size))
    return [trial for row in zip_longest(*by_size.values()) for trial in row if trial]


class Listener:
    """Is told how a sweep goes. This one shows nothing."""

    def expect(self, count: int) -> None:
        """So many trials are about to run."""

    def retrying(self, trial: Trial, failure: Failure) -> None:
        pass

    def ended(self, outcome: TrialResult | FailedTrial) -> None:
        pass


@dataclass(kw_only=True)
class FolderRunner:
    """Only this process writes to the folder. Every rank makes the same calls."""

    source: TrialSource
    folder: SweepFolder
    pool: Pool[TrialResult]
    """Its function is `run_trial`, with the first two arguments given."""
    ranks: Ranks = ALONE
    retries: int = RETRIES
    listener: Listener = field(default_factory=Listener)
    failures: dict[str, FailedTrial] = field(default_factory=dict)
    """By key, the trials that were given up. A resumed sweep tries them again."""

    def _pending_here(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return the trials that have no outcome, and that this rank is to train."""
        by_key = {trial.key: trial for trial in trials}
        keys = [key for key in by_key if key not in self.failures and not self.folder.has(key)]
        keys = self.ranks.gather(keys)[0]
        if not self.source.together:
            keys = keys[self.ranks.rank :: self.ranks.count]
        return _sizes_in_turn([by_key[key] for key in keys])

    def _keep(self, trial: Trial, outcome: TrialResult | Failure) -> None:
        kept: TrialResult | FailedTrial
        if isinstance(outcome, Failure):
            log = self.source.log(trial)
            kept = self.failures[trial.key] = FailedTrial(trial, outcome, log)
        else:
            # A job that was picked up from a killed search has the settings that it got then.
            update = {"parametrization": trial.parametrization, "rank": self.ranks.rank}
            kept = outcome.model_copy(update=update)
            if self.ranks.rank == 0 or not self.source.together:
                self.folder.add(kept)
        self.listener.ended(kept)

    def _require_a_start(self, first: Sequence[str]) -> None:
        if self.folder.has_trials or any(key not in self.failures for key in first):
            return
        failed = self.failures[first[0]]
        which = f"The first {len(first)} trials all" if len(first) > 1 else "The first trial"
        lines = f"{which} failed, so the sweep stops.", failed.describe(), failed.failure.details
        raise MupkitError("\n".join(lines).rstrip()) from failed.failure.error

    def _train(self, trials: Sequence[Trial], rivals: Sequence[TrialResult]) -> None:
        by_twin = defaultdict(list)
        for trial in trials:
            by_twin[self.source.twin(trial).key].append(trial)
        twins = {group[0].key: group for group in by_twin.values()}
        calls = {
            key: (trial, self.source.inputs(trial), rivals) for key, (trial, *_) in twins.items()
        }
        first = [] if self.folder.has_trials else [*twins][:_FIRST_TRIALS]

        def on_retry(key: str, failure: Failure) -> None:
            self.listener.retrying(twins[key][0], failure)

        for key, outcome in run_all(self.pool, calls, self.retries, on_retry, first):
            for trial in twins[key]:
                self._keep(trial, outcome)
            if isinstance(outcome, Failure) and key in first:
                self._require_a_start(first)

    def measure(
        self, trials: Sequence[Trial], rivals: Sequence[TrialResult] = ()
    ) -> list[TrialResult]:
        """Return the trials' results. One that diverged has a result, and one that failed none."""
        with self.ranks.working_apart():
            pending = self._pending_here(trials)
            self.listener.expect(len(pending))
            self._train(pending, rivals)
        keys = [key for key in dict.fromkeys(t.key for t in trials) if key not in self.failures]
        results = self.folder.results(keys)
        if any(self.ranks.gather(len(results) < len(keys))):
            raise MupkitError(
                f"Trials are missing from {self.folder.path}: every rank must see that folder."
            )
        return results
