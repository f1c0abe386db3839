"""`mupkit check`."""

from argparse import Namespace

from mupkit.check.report import require_room
from mupkit.cli import options, terminal
from mupkit.cli.flag_use import require_no_command_flags
from mupkit.cli.status import INTERRUPTED, STATUS
from mupkit.proxy.check import Check
from mupkit.util.runs import holding


def run(args: Namespace) -> int:
    require_no_command_flags(args, ("timeout", "resume", "template"))
    config = options.run_config(args)
    code = options.own_code(args)
    check = Check(
        config, code, args.widths, args.depths, args.steps, options.engine_options(args), args.out
    )
    with holding(check.folder, check.engine.rank, check.engine.gather):
        require_room(check.folder)
        report, interrupted = check.run(
            args.seeds,
            args.schedule_steps,
            args.embedding_lr_exponent,
            terminal.progress,
            quick=args.quick,
            target_width=args.target_width,
        )
        if check.engine.rank == 0:
            terminal.show_check(report)
            report.save(check.folder)
            terminal.show_saved(check.folder)
    # A launcher kills the other ranks as soon as one exits with a failure.
    status: int = check.engine.gather(INTERRUPTED if interrupted else STATUS[report.verdict])[0]
    return status
