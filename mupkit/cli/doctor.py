"""`mupkit doctor`."""

from argparse import Namespace
from pathlib import Path

from mupkit.check.report import require_room
from mupkit.cli import options, terminal
from mupkit.cli.status import STATUS
from mupkit.proxy.check import run_doctor


def run(args: Namespace) -> int:
    if args.out:
        require_room(args.out)
    report = run_doctor(options.run_config(args), options.own_code(args), args.width, args.steps)
    terminal.show_verdict(report)
    if args.out:
        report.save(args.out)
        terminal.show_saved(Path(args.out))
    return STATUS[report.verdict]
