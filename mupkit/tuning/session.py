"""Run a sweep: hold its folder, go through its stages, and write the results."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mupkit.errors import MupkitError
from mupkit.jobs.cluster import JOBS, submitted
from mupkit.tuning.display.page import Display
from mupkit.tuning.display.sweep_display import display_sweep
from mupkit.tuning.places import Place
from mupkit.tuning.runner import FolderRunner, Listener, run_trial
from mupkit.tuning.source import TrialSource
from mupkit.tuning.stages import Findings, run_stages
from mupkit.tuning.sweep_folder import FAILURES, PAGE, TABLE, SweepFolder
from mupkit.tuning.table import failures_table
from mupkit.util import files, runs
from mupkit.util.limits import RETRIES
from mupkit.util.runs import ALONE, Ranks


@dataclass(frozen=True)
class Sweep:
    """A sweep whose folder is held. Every rank calls `run`, and rank 0 then `write_results`."""

    source: TrialSource
    folder: SweepFolder
    ranks: Ranks
    notes: list[str]
    """What to tell the user of the stored trials that it takes over."""

    @property
    def pending(self) -> int:
        """About how many trials of the grid and the search this rank has yet to train."""
        grid = self.source.grid
        missing = sum(not self.folder.has(key) for key in grid.all_keys())
        if grid.spans and missing:  # the least size takes a second look, and each other a first
            missing += grid.trials_to_start * len(grid.sizes)
        return math.ceil(missing / self.ranks.count)

    def run(
        self, place: Place, retries: int = RETRIES, listener: Listener | None = None
    ) -> Findings:
        """Run every stage, and train this rank's part of the trials that have no result yet."""
        source, jobs = self.source, self.folder.path / JOBS
        if not place.is_cluster and submitted(jobs):
            raise MupkitError(
                f"{jobs} lists jobs on Slurm. Resume on Slurm to pick them up, or else cancel them "
                "and delete that folder."
            )
        design = source.design()
        train = source.train if place.shares_memory else source.portable()
        function = partial(run_trial, train, self.ranks if source.together else ALONE)
        with source.training(), closing(place.open(function, jobs)) as pool:
            runner = FolderRunner(
                source=source,
                folder=self.folder,
                pool=pool,
                ranks=self.ranks,
                retries=retries,
                listener=listener or Listener(),
            )
            found = run_stages(design, runner.measure, self.ranks.count)
        found.failures = [*runner.failures.values()]
        return found

    def write_results(self, found: Findings) -> Display:
        """Write the tables, the picture, the page, the source's own files and the best settings."""
        source = self.source
        commands = source.next_commands(found, self.folder.path)
        shown = display_sweep(found, source.forecast(found), commands, source.subject)
        contents = {
            TABLE: files.to_csv(source.table(found)),
            "sweep.png": shown.as_png(),
            PAGE: shown.as_page(),
            **source.extra_files(found),
        }
        if found.failures:
            contents[FAILURES] = files.to_csv(failures_table(found))
        if found.best:
            contents["tuned.json"] = source.tuned(found).to_json()
        self.folder.write_results(contents)
        return shown


@contextmanager
def open_sweep(
    source: TrialSource, path: Path, ranks: Ranks = ALONE, *, resume: bool, borrow: bool = False
) -> Iterator[Sweep]:
    """Hold a sweep's folder for the length of the block. Raise if it holds another sweep.

    `resume` keeps the trials of the user's own code, and `borrow` takes over those of smaller
    grids in the default folders.
    """
    with runs.holding(path, ranks.rank, ranks.gather):
        folder = SweepFolder(path)
        source.go_on_from(folder.stored.identity if folder.has_work and folder.stored else None)
        notes = folder.claim(source.identity, source.grid, ranks, resume=resume, borrow=borrow)
        yield Sweep(source, folder, ranks, notes)
