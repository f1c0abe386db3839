"""How much evidence a check gathers: less while the verdict is clear, more while it is thin."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from mupkit.check.defaults import MOST_SEEDS, MOST_STEPS, QUICK_SIZES, QUICK_STEPS, SEEDS, Default
from mupkit.check.diagnose.verdict import is_clear
from mupkit.check.judge import Judgement
from mupkit.check.report import Report
from mupkit.check.sizes import Grid, ladders


class Effort(NamedTuple):
    grid: Grid
    seeds: int
    steps: int


RunCheck = Callable[[Effort], Judgement]


def _leading_grids(grid: Grid) -> Iterator[Grid]:
    """Yield the smallest sizes, and then one more along each axis at a time."""
    most = max(len(grid.widths), len(grid.depths))
    for count in range(min(QUICK_SIZES, most), most + 1):
        yield Grid(grid.widths[:count], grid.depths[:count])


def _holds_for(full: Grid, judgement: Judgement) -> bool:
    """Whether the full check can be expected to give the same verdict and first cause."""
    report = judgement.report
    if report.verdict == "inconclusive" or judgement.remedies:
        return False
    if report.settings["target_width"] and report.settings["widths"] != list(full.widths):
        return False  # a projection is only as good as the span that it rests on
    sizes = {"width": full.widths, "depth": full.depths}
    series = {axis: (ladders(judgement.records, axis)[0], sizes[axis]) for axis in full.axes}
    return is_clear(series, report.findings, report.settings["embedding_lr_exponent"])


def _saved_note(effort: Effort, full: Effort) -> str:
    """Return the note that says what a quick check left out."""
    left_out = [size for size in full.grid.sizes if size not in effort.grid.sizes]
    sizes = "; ".join(size.describe(full.grid.axes) for size in left_out)
    note = (
        f"The verdict was clear, so the quick check stopped at 1 seed of {full.seeds} and "
        f"{effort.steps} steps of {full.steps}."
    )
    if sizes:
        note += f" Not run, so a fault that shows only there is missed: {sizes}."
    return note


def _quickly(check: RunCheck, full: Effort) -> Report | None:
    """Return the first clear report from one seed, if there is one short of the full check."""
    steps = min(QUICK_STEPS, full.steps)
    for grid in _leading_grids(full.grid):
        effort = Effort(grid, 1, steps)
        judgement = check(effort)
        if "steps" in judgement.remedies and steps < full.steps:
            steps = int(full.steps)
            effort = Effort(grid, 1, steps)
            judgement = check(effort)
        if judgement.report.settings["interrupted"]:
            return judgement.report
        if effort != full and _holds_for(full.grid, judgement):
            judgement.report.notes.insert(0, _saved_note(effort, full))
            return judgement.report
    return None


def _thoroughly(check: RunCheck, full: Effort) -> Report:
    """Return the full check's report, with more steps or seeds while its evidence is thin.

    Only a `Default` is ever raised.
    """
    most_seeds = MOST_SEEDS if isinstance(full.seeds, Default) else full.seeds
    most_steps = MOST_STEPS if isinstance(full.steps, Default) else full.steps
    effort = Effort(full.grid, int(full.seeds), int(full.steps))
    judgement = check(effort)
    while True:
        if "steps" in judgement.remedies and effort.steps < most_steps:
            more = effort._replace(steps=most_steps)
        elif "seeds" in judgement.remedies and effort.seeds < most_seeds:
            more = effort._replace(seeds=effort.seeds + SEEDS)
        else:
            break
        try:
            later = check(more)
        except KeyboardInterrupt:
            later = None
        if later is None or later.report.settings["interrupted"]:
            judgement.report.settings["interrupted"] = True
            break
        judgement, effort = later, more
    if effort != full:
        judgement.report.notes.insert(
            0,
            f"The evidence was thin, so the check went on to {effort.seeds} seeds and "
            f"{effort.steps} steps, of a budget of {most_seeds} and {most_steps}.",
        )
    return judgement.report


def _with_one_seed(check: RunCheck, full: Effort) -> Report | None:
    """Return the report of one seed at all sizes, if more would not change it."""
    judgement = check(full._replace(seeds=1))
    if judgement.report.settings["interrupted"]:
        return judgement.report
    if not _holds_for(full.grid, judgement):
        return None
    note = "The verdict was clear from one seed, so no more were run. --seeds sets their number."
    judgement.report.notes.insert(0, note)
    return judgement.report


def until_clear(
    check: RunCheck, full: Effort, *, quick: bool = False, one_seed_first: bool = False
) -> Report:
    """Run `check` with the effort that was asked for, or with less or more.

    `one_seed_first` is for runs that are costly. It applies only if the seeds are a `Default`.
    """
    report = None
    if quick:
        report = _quickly(check, full)
    elif one_seed_first and isinstance(full.seeds, Default):
        report = _with_one_seed(check, full)
    return report or _thoroughly(check, full)
