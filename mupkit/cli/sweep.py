"""`mupkit sweep`."""

from argparse import Namespace

from mupkit.cli import fit_output, options, terminal
from mupkit.proxy.sweep import load_trials, open_config_sweep
from mupkit.tuning.sweep_folder import PAGE

_FLAGS = (
    "widths", "depths", "lrs", "seeds", "steps", "search", "confirm", "vary_batch", "vary_steps",
    "precision", "target_width", "target_depth", "out", "jobs",
)  # fmt: skip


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
        shown = sweep.write_results(found)
    fit_output.show(shown)
    terminal.say(f"Open in a browser: {folder / PAGE}")
    if not found.best:
        terminal.say("There is no target.yml: under muP, no settings trained without diverging.")
        return 0
    warnings = trials.for_target(found).warnings
    terminal.say(*(f"warning: In target.yml, {text}" for text in warnings), style="yellow")
    terminal.say(*(f"{purpose}: {command}" for purpose, command in shown.commands.items()))
    return 0
