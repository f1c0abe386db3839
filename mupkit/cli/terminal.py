"""What the commands show. Only rank 0 speaks, and users' text is never read as markup."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from mupkit.check.records import Axis
from mupkit.check.render.along_axis import axes_in, steepest_slopes
from mupkit.check.render.projection_table import projection_table
from mupkit.check.report import PAGE, Report
from mupkit.check.report_data import caveats, reasons

STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_LOG_SECONDS = 600


def _console(*, stderr: bool = False) -> Console:
    quiet = os.environ.get("RANK", "0") != "0"
    console = Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def say(*lines: str, style: str | None = None) -> None:
    for line in lines:
        _console().print(line, style=style, soft_wrap=True)


def notes(lines: Iterable[str]) -> None:
    say(*(f"note: {line}" for line in lines), style="dim")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    grid = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", pad_edge=False)
    for index, name in enumerate(header):
        grid.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    _console().print(grid)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Bar:
    """Call it, with a description, after each piece of work."""

    def __init__(self, shown: Progress, total: int, done: int) -> None:
        self._shown, self._total = shown, total
        self._done = self._done_before = done
        self._began = self._printed_at = time.monotonic()
        self._task = shown.add_task("starting", total=total, completed=done, left="")

    def expect(self, count: int) -> None:
        """Make room for so many more pieces, if the total has less."""
        self._total = max(self._total, self._done + count)
        self._shown.update(self._task, total=self._total)

    def tell(self, line: str) -> None:
        self._shown.console.print(line, style="yellow", soft_wrap=True)

    def __call__(self, text: str) -> None:
        self.expect(1)
        self._done += 1
        # rich judges the pace by the last 30 seconds, in which a slow trial shows none.
        now = time.monotonic()
        pace = (now - self._began) / (self._done - self._done_before)
        left = f"about {_duration(pace * (self._total - self._done))} left"
        self._shown.update(self._task, completed=self._done, description=text, left=left)
        is_due = (
            self._done % max(1, self._total // 10) == 0 or now > self._printed_at + _LOG_SECONDS
        )
        if is_due and not self._shown.console.is_terminal:
            self._shown.console.print(f"{self._done}/{self._total} {text} ({left})", soft_wrap=True)
            self._printed_at = now


@contextmanager
def progress(total: int, done: int) -> Iterator[Bar]:
    """Show a bar on a terminal, or in a log a line for each tenth, with the time left."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    times = TimeElapsedColumn(), TextColumn("{task.fields[left]}")
    with Progress(*columns, *times, console=_console(stderr=True), transient=True) as shown:
        yield Bar(shown, total, done)


def show_verdict(report: Report) -> None:
    notes(report.notes)
    say(*(f"- {reason}" for reason in reasons(report)))
    say(f"Verdict: {report.verdict}", style=STYLES[report.verdict])
    say(*caveats(report), style="yellow")


def _show_slopes(report: Report, axis: Axis) -> None:
    steps = report.settings["steps"]
    reports = {"muP": report, "control": report.control} if report.control else {"model": report}
    steepest = {name: steepest_slopes(shown, axis) for name, shown in reports.items()}
    columns = [(name, t) for name in reports for t in sorted({1, steps})]
    rows = []
    for kind in report.frame["kind"].unique():
        slopes = (steepest[name].get((kind, t)) for name, t in columns)
        rows.append([kind, *("-" if slope is None else f"{slope:+.2f}" for slope in slopes)])
    header = ["layers", *(f"{name}, t={t}" for name, t in columns)]
    table(header, rows, f"Steepest slope of mean |activation| against {axis}")


def show_check(report: Report) -> None:
    for axis in axes_in(report):
        _show_slopes(report, axis)
    if (wider := projection_table(report)).rows:
        table(wider.header, wider.rows, wider.caption)
    if report.skipped:
        why = ", ".join(sorted(set(report.skipped.values())))
        notes([f"Skipped {len(report.skipped)} outputs ({why}); see report.json."])
    if report.control:
        causes = ", ".join(finding.cause for finding in report.control.findings)
        say(f"Control: {report.control.verdict}" + (f" ({causes})" if causes else ""))
    show_verdict(report)


def show_saved(folder: Path) -> None:
    """Say where a report was saved."""
    say(f"Results: {folder}", f"Open in a browser: {folder / PAGE}")
