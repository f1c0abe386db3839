"""Train the trials that a sweep's folder lacks, on one rank or several."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from mupkit.engines import world
from mupkit.errors import MupkitError
from mupkit.tuning.search import is_hopeless
from mupkit.tuning.stages import Proposal
from mupkit.tuning.sweep_folder import SweepFolder
from mupkit.tuning.trials import Trial, TrialResult, search_key
from mupkit.tuning.workers import in_workers


class Measurement(NamedTuple):
    loss: float
    flops: float = 0.0


Report = Callable[[int, float], bool]
"""(step, loss) -> whether the trial is to go on."""


@dataclass(frozen=True)
class FolderRunner:
    """Every rank makes the same calls. A trial that diverges is a result too."""

    folder: SweepFolder
    train: Callable[[Trial, Report], Measurement]
    on_result: Callable[[TrialResult], None] = lambda result: None
    rank: int = 0
    ranks: int = 1
    together: bool = False
    """Whether all ranks train each trial, and rank 0's losses count. Otherwise they share them."""
    workers: int = 1
    """Processes for the trials that wait for no other's result. Only this one writes files."""
    twin: Callable[[Trial], Trial] = lambda trial: trial
    """Trials that have the same twin give the same result, so only one of them is trained."""

    def _agreed(self, loss: float) -> float:
        return float(world.gather(loss)[0]) if self.together else loss

    def _train(self, trial: Trial, rivals: Sequence[TrialResult] = ()) -> TrialResult:
        began, pruned, reports = time.perf_counter(), False, {}

        def report(step: int, loss: float) -> bool:
            nonlocal pruned
            if trial.search is not None and math.isfinite(loss := self._agreed(loss)):
                reports[step] = loss
                pruned = pruned or is_hopeless(step, loss, rivals)
            return not pruned

        measured = self.train(trial, report)
        loss = self._agreed(measured.loss)
        return TrialResult(
            **dict(trial),
            loss=math.nan if pruned else loss,
            diverged=not (pruned or math.isfinite(loss)),
            pruned=pruned,
            reports=reports,
            flops=measured.flops,
            seconds=round(time.perf_counter() - began, 2),
            rank=self.rank,
        )

    def _keep(self, result: TrialResult) -> None:
        if not (self.together and self.rank):
            self.folder.add(result)
        if self.together:
            world.gather(None)  # the next proposal reads this result
        self.on_result(result)

    def _mine(self, keys: Sequence[str]) -> list[str]:
        pending = world.gather([key for key in dict.fromkeys(keys) if not self.folder.has(key)])[0]
        return [*pending] if self.together else [*pending[self.rank :: self.ranks]]

    def _results(self, keys: Sequence[str]) -> list[TrialResult]:
        results = self.folder.results(keys)
        if any(world.gather(len(results) < len(keys))):
            raise MupkitError(
                f"Trials are missing from {self.folder.path}: every rank must see that folder."
            )
        return results

    def measure(self, trials: Sequence[Trial]) -> list[TrialResult]:
        by_key = {trial.key: trial for trial in trials}
        with world.working_apart():
            groups = defaultdict(list)
            for key in self._mine([*by_key]):
                groups[self.twin(by_key[key]).key].append(by_key[key])
            alike = {group[0].key: group for group in groups.values()}
            firsts = [by_key[key] for key in alike]
            with closing(in_workers(self._train, firsts, self.workers)) as results:
                for result in results:
                    for trial in alike[result.key]:
                        self._keep(result.model_copy(update=dict(trial)))
        return self._results([*by_key])

    def search(self, count: int, proposal: Proposal) -> list[TrialResult]:
        """Each trial is proposed from the results that have come in by then."""
        numbers = {search_key(number): number for number in range(count)}
        with world.working_apart():
            for key in self._mine([*numbers]):
                rivals = self.folder.results(numbers)
                self._keep(self._train(proposal(numbers[key], rivals), rivals))
        return self._results([*numbers])
