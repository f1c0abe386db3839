"""Run a sweep in a terminal: its progress, its failures and its results."""

from argparse import Namespace
from collections.abc import Callable, Sequence

from mupkit.cli import fit_output, terminal
from mupkit.jobs.pools import Failure
from mupkit.tuning.design import Grid
from mupkit.tuning.display.page import Display
from mupkit.tuning.places import Place
from mupkit.tuning.runner import Listener
from mupkit.tuning.session import Sweep
from mupkit.tuning.stages import Findings
from mupkit.tuning.sweep_folder import FAILURES, PAGE, TABLE
from mupkit.tuning.trials import FailedTrial, Trial, TrialResult


class _Progress(Listener):
    def __init__(self, bar: terminal.Bar) -> None:
        self._bar = bar

    def expect(self, count: int) -> None:
        self._bar.expect(count)

    def retrying(self, trial: Trial, failure: Failure) -> None:
        self._bar.tell(f"Trying again: {trial.describe()}. {failure.problem}")

    def ended(self, outcome: TrialResult | FailedTrial) -> None:
        if isinstance(outcome, FailedTrial):
            self._bar.tell(outcome.describe())
            self._bar(f"{outcome.trial.describe()}: failed")
        else:
            loss = "pruned" if outcome.pruned else f"loss {outcome.loss:.3f}"
            self._bar(f"{outcome.describe()}: {loss}")


def dry_run(grid: Grid, describe: Callable[[Trial], str], notes: Sequence[str]) -> int:
    """Print the trials that depend on no result, and say which others follow."""
    trials = grid.trials()
    terminal.notes(notes)
    terminal.say(*map(describe, trials), f"These are {len(trials)} trials. None was run.")
    later = {
        f"up to {grid.trial_budget - len(trials)} more in and around the ranges": grid.spans,
        f"{grid.search} of the search": grid.search,
        "the best settings on fresh seeds": grid.confirm,
        "other batch sizes or lengths": grid.vary_batch or grid.vary_steps,
    }
    if stages := [text for text, is_planned in later.items() if is_planned]:
        terminal.say(f"Their results would lead to: {'; '.join(stages)}.")
    return 0


def run(sweep: Sweep, place: Place, args: Namespace, notes: Sequence[str]) -> Findings:
    terminal.notes([*notes, *sweep.notes])
    terminal.say(f"Trials go to {sweep.folder.path}")
    if place.is_cluster:
        terminal.say("Ctrl-C cancels their jobs. After any other end, --resume picks them up.")
    with terminal.progress(sweep.pending, 0) as bar:
        return sweep.run(place, args.retries, _Progress(bar))


def show(sweep: Sweep, found: Findings, shown: Display, warnings: Sequence[str] = ()) -> None:
    folder = sweep.folder.path
    fit_output.show_findings(shown)
    terminal.say(*(f"warning: {text}" for text in warnings), style="yellow")
    terminal.say(f"The table of runs: {folder / TABLE}")
    if found.failures:
        terminal.say(f"The trials with no result: {folder / FAILURES}")
    terminal.say(f"Open in a browser: {folder / PAGE}")
    terminal.say(*(f"{purpose}: {command}" for purpose, command in shown.commands.items()))
    fit_output.show_verdict(shown)
