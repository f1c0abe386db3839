"""Run a sweep: hold its folder, train the trials that it lacks, and write the results."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from mupkit.engines import world
from mupkit.errors import MupkitError
from mupkit.tuning.display.page import Display
from mupkit.tuning.display.picture import as_png
from mupkit.tuning.display.sweep_display import display_sweep
from mupkit.tuning.search import is_hopeless
from mupkit.tuning.source import Measurement, ReportLoss, TrialSource
from mupkit.tuning.stages import Findings, Proposal, run_stages
from mupkit.tuning.sweep_folder import PAGE, SweepFolder
from mupkit.tuning.trials import Trial, TrialResult, search_key
from mupkit.tuning.workers import forked_pool
from mupkit.util import files, runs
from mupkit.util.ranks import gather

Train = Callable[[Trial, ReportLoss], Measurement]


def _run_trial(
    train: Train, trial: Trial, rank: int, together: bool, rivals: Sequence[TrialResult] = ()
) -> TrialResult:
    """Train and time one trial. A search's is pruned if it falls far behind its rivals."""
    began = time.perf_counter()
    pruned = False
    reports = {}

    def agreed(loss: float) -> float:
        return float(gather(loss)[0]) if together else loss

    def report(step: int, loss: float) -> bool:
        nonlocal pruned
        if trial.search is not None and math.isfinite(loss := agreed(loss)):
            reports[step] = loss
            pruned = pruned or is_hopeless(step, loss, rivals)
        return not pruned

    measured = train(trial, report)
    loss = agreed(measured.loss)
    return TrialResult(
        **dict(trial),
        loss=math.nan if pruned else loss,
        diverged=not (pruned or math.isfinite(loss)),
        pruned=pruned,
        reports=reports,
        flops=measured.flops,
        seconds=round(time.perf_counter() - began, 2),
        rank=rank,
    )


@dataclass(frozen=True)
class FolderRunner:
    """Trains the trials that a folder lacks. Every rank makes the same calls."""

    folder: SweepFolder
    train: Train
    on_result: Callable[[TrialResult], None] = lambda result: None
    rank: int = 0
    ranks: int = 1
    together: bool = False
    twin: Callable[[Trial], Trial] = lambda trial: trial
    """Gives a trial with the same result. `TrialSource` describes this and `together`."""
    executor: Executor | None = None
    """Runs the trials that wait for no other's result. Only this process writes files."""

    def _run_all(self, trials: Sequence[Trial]) -> Iterator[TrialResult]:
        """Yield the trials' results as they finish."""
        calls = [(self.train, trial, self.rank, self.together) for trial in trials]
        if self.executor is None:
            return (_run_trial(*call) for call in calls)
        # A lone trial is submitted too: a worker's number of threads changes how sums are rounded.
        futures = [self.executor.submit(_run_trial, *call) for call in calls]
        return (future.result() for future in as_completed(futures))

    def _keep(self, result: TrialResult) -> None:
        if self.rank == 0 or not self.together:
            self.folder.add(result)
        if self.together:
            gather(None)  # the next proposal reads this result
        self.on_result(result)

    def _pending_here(self, keys: Sequence[str]) -> list[str]:
        """Return the keys that have no result, and that this rank is to train."""
        pending = gather([key for key in keys if not self.folder.has(key)])[0]
        return [*pending] if self.together else [*pending[self.rank :: self.ranks]]

    def _results(self, keys: Sequence[str]) -> list[TrialResult]:
        results = self.folder.results(keys)
        if any(gather(len(results) < len(keys))):
            raise MupkitError(
                f"Trials are missing from {self.folder.path}: every rank must see that folder."
            )
        return results

    def measure(self, trials: Sequence[Trial]) -> list[TrialResult]:
        """Return the trials' results. A trial that diverges is a result too."""
        by_key = {trial.key: trial for trial in trials}
        with world.working_apart():
            by_twin = defaultdict(list)
            for key in self._pending_here([*by_key]):
                by_twin[self.twin(by_key[key]).key].append(by_key[key])
            by_first = {group[0].key: group for group in by_twin.values()}
            for result in self._run_all([by_key[key] for key in by_first]):
                for trial in by_first[result.key]:
                    self._keep(result.model_copy(update=dict(trial)))
        return self._results([*by_key])

    def search(self, count: int, proposal: Proposal) -> list[TrialResult]:
        """Return a search's results. Each trial is proposed from those that are in by then."""
        numbers = {search_key(number): number for number in range(count)}
        rivals: list[TrialResult] = []
        unread = {*numbers}
        with world.working_apart():
            for key in self._pending_here([*numbers]):
                # Only other ranks' trials arrive unseen, so one process looks for none but its own.
                new = self.folder.results(sorted(unread, key=numbers.__getitem__))
                rivals += new
                unread -= {result.key for result in new}
                if self.ranks == 1 or self.together:
                    unread = {key}
                trial = proposal(numbers[key], rivals)
                self._keep(_run_trial(self.train, trial, self.rank, self.together, rivals))
        return self._results([*numbers])


def _no_progress(total: int, done: int) -> nullcontext[Callable[[str], None]]:
    return nullcontext(lambda text: None)


@dataclass(frozen=True)
class Sweep:
    """A sweep whose folder is held. Every rank calls `run`, and rank 0 then `write_results`."""

    source: TrialSource
    folder: SweepFolder
    rank: int
    ranks: int
    notes: list[str]
    """What to tell the user of the stored trials that it takes over."""

    def run(self, progress: runs.Progress = _no_progress, workers: int = 1) -> Findings:
        """Run every stage, and train this rank's part of the trials that have no result yet."""
        source, grid = self.source, self.source.grid
        design, train = source.design(), source.train
        pending = sum(not self.folder.has(key) for key in grid.all_keys())
        with ExitStack() as stack:
            advance = stack.enter_context(progress(math.ceil(pending / self.ranks), 0))
            stack.enter_context(source.training())
            executor = stack.enter_context(forked_pool(workers, train)) if workers > 1 else None

            def show(result: TrialResult) -> None:
                loss = "pruned" if result.pruned else f"loss {result.loss:.3f}"
                size = f"{grid.axis} {getattr(result, grid.axis)}"
                advance(f"{result.parametrization}, {size}, {loss}")

            runner = FolderRunner(
                self.folder,
                train,
                on_result=show,
                rank=self.rank,
                ranks=self.ranks,
                together=source.together,
                twin=source.twin,
                executor=executor,
            )
            return run_stages(design, runner)

    def write_results(self, found: Findings) -> Display:
        """Write the table, the picture, the page, the source's own files and the best settings."""
        source = self.source
        shown = display_sweep(found, source.forecast(found), source.next_commands(self.folder.path))
        contents = {
            "trials.csv": files.to_csv(source.table(found)),
            "sweep.png": as_png(shown.panels),
            PAGE: shown.as_page(),
            **source.extra_files(found),
        }
        if found.best:
            contents["tuned.json"] = source.tuned(found).to_json()
        self.folder.write_results(contents)
        return shown


@contextmanager
def open_sweep(
    source: TrialSource, path: Path, rank: int, ranks: int, *, resume: bool, borrow: bool = False
) -> Iterator[Sweep]:
    """Hold a sweep's folder for the length of the block. Raise if it holds another sweep.

    `resume` keeps the trials of the user's own code, and `borrow` takes over those of smaller
    grids in the default folders.
    """
    with runs.holding(path, rank, gather):
        folder = SweepFolder(path)
        source.go_on_from(folder.stored.identity if folder.stored else None)
        notes = folder.claim(source.identity, source.grid, rank, resume=resume, borrow=borrow)
        yield Sweep(source, folder, rank, ranks, notes)
