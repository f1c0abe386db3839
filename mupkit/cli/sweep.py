"""`mupkit sweep`."""

import math
from argparse import Namespace

from mupkit.cli import options, terminal
from mupkit.proxy.sweep import open_sweep
from mupkit.proxy.sweep_files import Outcome
from mupkit.tuning.stages import Findings
from mupkit.tuning.sweep_folder import PAGE

_FLAGS = (
    "widths", "depths", "lrs", "seeds", "steps", "search", "confirm", "vary_batch", "vary_steps",
    "precision", "target_width", "target_depth", "out", "jobs", "resume",
)  # fmt: skip


def _show_grid(outcome: Outcome, title: str, axis: str) -> None:
    if math.isnan(outcome.drift):
        terminal.say(f"warning: {title}: every trial diverged; lower --lrs.", style="yellow")
        return
    rows = []
    for size, best in outcome.optima.items():
        interval = " to ".join(f"2^{octave:.2f}" for octave in best.interval or ())
        losses = f"{best.loss:.3f}", f"{outcome.carried[size]:.3f}"
        rows.append([str(size), f"2^{best.octave:.2f}", interval, *losses])
    header = [axis, "best lr", "interval", "best loss", "loss at the carried lr"]
    terminal.table(header, rows, title)
    bigger = "Wider" if axis == "width" else "Deeper"
    if len(outcome.optima) > 1:
        terminal.say(
            f"{title}: the optimum drifts {outcome.drift:.2f} octaves. {bigger} is "
            f"{'' if outcome.bigger_is_better else 'not always '}better at the carried lr."
        )
    terminal.say(*(f"warning: {title}: {text}" for text in outcome.warnings), style="yellow")


def _show_tuned(found: Findings) -> None:
    if found.search:
        pruned = sum(result.pruned for result in found.search)
        terminal.say(f"The search pruned {pruned} of its {len(found.search)} trials.")
    if found.candidates:
        sizes = [f"{found.design.grid.axis} {size}" for size in found.candidates[0].losses]
        rows = [[c.name, *(f"{loss:.3f}" for loss in c.losses.values())] for c in found.candidates]
        terminal.table(["candidate", *sizes], rows, "Loss on fresh seeds")
    if found.best:
        rows = [
            [
                name,
                f"{b.value:.4g}",
                "not tuned" if b.low is None else f"{b.low:.3g} to {b.high:.3g}",
            ]
            for name, b in sorted(found.best.items())
        ]
        terminal.table(["setting", "value", "interval"], rows, "Carried settings")
    for name, exponents in found.exponents.items():
        for ratio, fit in exponents.items():
            terminal.say(
                f"The best {name} goes as {ratio}^({fit.value:+.2f} +- {fit.error:.2f}), measured "
                f"from {fit.measured[0]:g} to {fit.measured[1]:g} times the trials' own."
            )
    terminal.say(*(f"warning: {text}" for text in found.later_warnings), style="yellow")


def run(args: Namespace) -> int:
    flags = {key: getattr(args, key) for key in _FLAGS}
    with open_sweep(options.run_config(args), **flags) as sweep:
        terminal.notes(sweep.notes)
        terminal.say(f"Trials go to {sweep.folder.path}")
        found = sweep.run(terminal.progress)
        if sweep.rank:
            return 0
        summary, target = sweep.conclude(found)
    for name, outcome in (("sp", summary.sp), ("mup", summary.mup)):
        _show_grid(outcome, sweep.grid.label(name), sweep.grid.axis)
    _show_tuned(found)
    terminal.say(f"Open in a browser: {sweep.folder.path / PAGE}")
    if not target:
        terminal.say("There is no target.yml: under muP, no settings trained without diverging.")
        return 0
    commands = sweep.folder.next_commands(sweep.target.width)
    terminal.say(*(f"{purpose}: {command}" for purpose, command in commands.items()))
    return 0
