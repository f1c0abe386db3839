"""`mupkit sweep -- COMMAND`. It imports no torch."""

from argparse import Namespace

from mupkit.cli import sweep_output
from mupkit.cli.flag_use import refuse_other_flags
from mupkit.errors import MupkitError
from mupkit.fix.setup_file import SetupFile
from mupkit.jobs import machine
from mupkit.jobs.templates import Invocation
from mupkit.tuning import places
from mupkit.tuning.arguments import as_design, read_arguments
from mupkit.tuning.command.metric import read_metric
from mupkit.tuning.command.settings import GivenSettings, as_number
from mupkit.tuning.command.source import UserCommand, placeholder_names
from mupkit.tuning.session import open_sweep

_ARGUMENTS = (
    "widths", "depths", "seeds", "budget", "retries", "search", "confirm", "vary_batch",
    "vary_steps", "batch_size", "steps", "base_width",
)  # fmt: skip
"""The flags that `mupkit.sweep` has as keywords."""
_FLAGS = (
    *_ARGUMENTS, "set", "start", "metric", "metric_file", "fix", "template", "encoding", "timeout",
    "out", "resume", "jobs", "slurm", "dry_run",
)  # fmt: skip


def _read_command(args: Namespace) -> UserCommand:
    if not args.widths:
        raise MupkitError("Give --widths. Settings are tuned at the narrowest.")
    given = GivenSettings.read(args.set)
    start = {
        name: text if as_number(text) is None else as_number(text) for name, text in args.start
    }
    flags = {name: vars(args)[name] for name in _ARGUMENTS}
    arguments = read_arguments(space=given.space, ranges=given.ranges, start=start, **flags)
    texts = given.texts
    design = as_design(arguments, texts, lambda name: f"--set {name}")
    return UserCommand(
        Invocation.read(args.script, args.template, args.encoding, placeholder_names(design)),
        design,
        texts,
        read_metric(args.metric, args.metric_file),
        setup=SetupFile.read(args.fix, design.setting_names) if args.fix else None,
        base_width=args.base_width,
        timeout=args.timeout,
        out=args.out,
    )


def run(args: Namespace) -> int:
    refuse_other_flags(args, _FLAGS, "on a training command, which has its own settings")
    command = _read_command(args)
    if args.dry_run:
        return sweep_output.dry_run(command.grid, command.shown, command.notes)
    if args.slurm is None:
        place = places.in_workers(machine.shares(args.jobs))
    else:
        place = places.on_slurm(args.slurm, args.jobs)
    with open_sweep(command, command.folder, resume=args.resume) as sweep:
        found = sweep_output.run(sweep, place, args, command.notes)
        shown = sweep.write_results(found)
    sweep_output.show(sweep, found, shown)
    return 0
