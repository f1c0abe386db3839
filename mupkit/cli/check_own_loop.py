"""`mupkit check -- COMMAND` and `mupkit check --records`. Neither imports torch."""

import signal
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mupkit.check.defaults import STEPS, Default
from mupkit.check.judge import judge_watched
from mupkit.check.record_files import load_records
from mupkit.check.report import Report, require_room
from mupkit.check.script.check import ScriptCheck
from mupkit.check.sizes import axes_of
from mupkit.cli import terminal
from mupkit.cli.flag_use import refuse_other_flags
from mupkit.cli.status import INTERRUPTED, STATUS
from mupkit.util import files, folders

_SCRIPT_FLAGS = (
    "widths",
    "depths",
    "seeds",
    "steps",
    "timeout",
    "quick",
    "resume",
    "schedule_steps",
    "template",
    "encoding",
)
_COMMON_FLAGS = ("out", "embedding_lr_exponent", "target_width")


@contextmanager
def ending_as_on_ctrl_c() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C.

    Otherwise a closed terminal, or a queue's time limit, would leave the script running.
    """
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def script_check(args: Namespace, wrapper: Sequence[str] = ()) -> ScriptCheck:
    return ScriptCheck(
        args.script or [],
        args.widths,
        args.depths,
        args.seeds,
        args.steps or STEPS,
        args.timeout or 300,
        args.schedule_steps,
        args.target_width,
        args.template,
        args.encoding,
        wrapper,
    )


def run_script_check(check: ScriptCheck, args: Namespace, records: Path, *, resume: bool) -> Report:
    seeds = 1 if isinstance(args.seeds, Default) else args.seeds
    with terminal.progress(len(check.grid.sizes) * seeds, 0) as advance:
        accepted = args.embedding_lr_exponent
        return check.run(records, advance, accepted, quick=args.quick, resume=resume)


def _conclude(report: Report, folder: Path) -> int:
    """Show and save a report, and return the exit status."""
    terminal.show_check(report)
    report.save(folder)
    terminal.show_saved(folder)
    return INTERRUPTED if report.settings["interrupted"] else STATUS[report.verdict]


def run(args: Namespace) -> int:
    folder = Path(args.out or folders.RUNS / "check")
    accepted = args.embedding_lr_exponent
    if args.script is None:
        refuse_other_flags(
            args, ("records", *_COMMON_FLAGS), "with --records, which judges them all"
        )
        records = load_records(args.records)
        judged = judge_watched(records, axes_of(records), accepted, target_width=args.target_width)
        judged.report.settings["model"] = f"the records in {Path(args.records).resolve().name}"
        return _conclude(judged.report, folder)
    allowed = _SCRIPT_FLAGS + _COMMON_FLAGS
    refuse_other_flags(args, allowed, "on a training command, which has its own settings")
    check = script_check(args)
    with folders.locked(files.prepare_folder(folder)):
        require_room(folder)
        with ending_as_on_ctrl_c():
            report = run_script_check(check, args, folder / "records", resume=args.resume)
        return _conclude(report, folder)
