"""Add seeds and steps while the evidence is thin, where the user left them alone."""

from collections.abc import Callable

from mupkit.check.defaults import MOST_SEEDS, MOST_STEPS, SEEDS, Default
from mupkit.check.judge import Judgement
from mupkit.check.report import Report


def until_clear(check: Callable[[int, int], Judgement], seeds: int, steps: int) -> Report:
    """`check` takes the numbers of seeds and of steps. Only a `Default` is ever raised."""
    most_seeds = MOST_SEEDS if isinstance(seeds, Default) else seeds
    most_steps = MOST_STEPS if isinstance(steps, Default) else steps
    first = effort = int(seeds), int(steps)
    report, remedies = check(*effort)
    while True:
        seeds, steps = effort
        if "steps" in remedies and steps < most_steps:
            more = seeds, most_steps
        elif "seeds" in remedies and seeds < most_seeds:
            more = seeds + SEEDS, steps
        else:
            break
        try:
            later = check(*more)
        except KeyboardInterrupt:
            later = None
        if later is None or later.report.settings["interrupted"]:
            report.settings["interrupted"] = True
            break
        (report, remedies), effort = later, more
    if effort != first:
        report.notes.insert(
            0,
            f"The evidence was thin, so the check went on to {effort[0]} seeds and {effort[1]} "
            f"steps, of a budget of {most_seeds} and {most_steps}.",
        )
    return report
