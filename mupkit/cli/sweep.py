"""`mupkit sweep`."""

import math
from argparse import Namespace

from mupkit.cli import options, terminal
from mupkit.proxy.sweep import load_trials, open_config_sweep
from mupkit.proxy.sweep_files import GridSummary, summarize
from mupkit.tuning.stages import Findings
from mupkit.tuning.sweep_folder import PAGE

_FLAGS = (
    "widths", "depths", "lrs", "seeds", "steps", "search", "confirm", "vary_batch", "vary_steps",
    "precision", "target_width", "target_depth", "out", "jobs",
)  # fmt: skip


def _show_grid(summary: GridSummary, title: str, axis: str) -> None:
    if math.isnan(summary.drift):
        terminal.say(f"warning: {title}: every trial diverged; lower --lrs.", style="yellow")
        return
    rows = []
    for size, best in summary.optima.items():
        interval = " to ".join(f"2^{octave:.2f}" for octave in best.interval or ())
        losses = f"{best.loss:.3f}", f"{summary.carried[size]:.3f}"
        rows.append([str(size), f"2^{best.octave:.2f}", interval, *losses])
    header = [axis, "best lr", "interval", "best loss", "loss at the carried lr"]
    terminal.table(header, rows, title)
    bigger = "Wider" if axis == "width" else "Deeper"
    if len(summary.optima) > 1:
        terminal.say(
            f"{title}: the optimum drifts {summary.drift:.2f} octaves. {bigger} is "
            f"{'' if summary.bigger_is_better else 'not always '}better at the carried lr."
        )
    terminal.say(*(f"warning: {title}: {text}" for text in summary.warnings), style="yellow")


def _show_tuned(found: Findings) -> None:
    if found.search:
        pruned = sum(result.pruned for result in found.search)
        terminal.say(f"The search pruned {pruned} of its {len(found.search)} trials.")
    if found.candidates:
        sizes = [f"{found.design.grid.axis} {size}" for size in found.candidates[0].losses]
        rows = [[c.name, *(f"{loss:.3f}" for loss in c.losses.values())] for c in found.candidates]
        terminal.table(["candidate", *sizes], rows, "Loss on fresh seeds")
    if found.best:
        rows = []
        for name, best in sorted(found.best.items()):
            interval = "not tuned" if best.low is None else f"{best.low:.3g} to {best.high:.3g}"
            rows.append([name, f"{best.value:.4g}", interval])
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
    trials = load_trials(options.run_config(args), **flags)
    with open_config_sweep(trials, args.out, resume=args.resume) as sweep:
        folder = sweep.folder.path
        terminal.notes(trials.notes + sweep.notes)
        terminal.say(f"Trials go to {folder}")
        found = sweep.run(terminal.progress, trials.workers)
        if sweep.rank:
            return 0
        sweep.write_results(found)
    summary = summarize(found)
    _show_grid(summary.sp, trials.grid.label("sp"), trials.grid.axis)
    _show_grid(summary.mup, trials.grid.label("mup"), trials.grid.axis)
    _show_tuned(found)
    terminal.say(f"Open in a browser: {folder / PAGE}")
    if not found.best:
        terminal.say("There is no target.yml: under muP, no settings trained without diverging.")
        return 0
    commands = trials.next_commands(folder)
    terminal.say(*(f"{purpose}: {command}" for purpose, command in commands.items()))
    return 0
