"""`mupkit sweep`, on mupkit's own trainer."""

from argparse import Namespace

from mupkit.cli import options, sweep_output
from mupkit.cli.flag_use import require_no_command_flags
from mupkit.proxy.sweep import load_trials, open_config_sweep
from mupkit.proxy.sweep_places import choose_place
from mupkit.tuning.trials import Trial

_FLAGS = (
    "widths", "depths", "lrs", "budget", "seeds", "steps", "search", "confirm", "vary_batch",
    "vary_steps", "precision", "target_width", "target_depth", "out",
)  # fmt: skip
_COMMAND_FLAGS = "set", "start", "metric", "metric_file", "fix", "template", "timeout"


def run(args: Namespace) -> int:
    require_no_command_flags(args, _COMMAND_FLAGS)
    flags = {key: getattr(args, key) for key in _FLAGS}
    trials = load_trials(options.run_config(args), **flags)
    if args.dry_run:
        return sweep_output.dry_run(trials.grid, Trial.describe, trials.notes)
    place = choose_place(trials, args.jobs, args.slurm)
    with open_config_sweep(trials, args.out, resume=args.resume) as sweep:
        found = sweep_output.run(sweep, place, args, trials.notes)
        if sweep.ranks.rank:
            return 0
        shown = sweep.write_results(found)
    if found.best:
        warnings = [f"In target.yml, {text}" for text in trials.for_target(found).warnings]
    else:
        warnings = ["There is no target.yml: under muP, no settings trained without diverging."]
    sweep_output.show(sweep, found, shown, warnings)
    return 0
