"""`mupkit fix -- COMMAND`. It imports no torch."""

import math
import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from mupkit.check.report import Report
from mupkit.check.report_data import reasons
from mupkit.cli import terminal
from mupkit.cli.check_own_loop import ending_as_on_ctrl_c, run_script_check, script_check
from mupkit.cli.status import STATUS
from mupkit.errors import MupkitError
from mupkit.fix.command_fix import Fix, check_before, fix_command, require_room_for_fix
from mupkit.fix.kinds import Kind
from mupkit.fix.plan_text import plan_notes, power
from mupkit.standalone.rule import Rule
from mupkit.standalone.writer import SETUP
from mupkit.util import files, folders, names

_COLUMNS = {"init": "init", "lr": "lr", "decay": "decay", "eps": "eps", "fold": "absorbed"}


def _row(kind: Kind, everything: Sequence[str]) -> list[str]:
    """Return the whole factors of one kind, with the multiplier that it absorbs in them."""
    factors = {key: 2**exponent for key, exponent in vars(kind.correction).items()}
    fold = factors.pop("fold")
    at_twice = Rule([], (), step=kind.step)._replace(**factors).absorbs(fold)
    cells = [power("m", math.log2(getattr(at_twice, key))).replace("**", "^") for key in _COLUMNS]
    if kind.step in ("sgd", "muon"):
        cells[list(_COLUMNS).index("eps")] = ""
    return [names.summarize(kind.tensors, everything), *(cell or "-" for cell in cells)]


def _show_changes(fix: Fix) -> None:
    if not any(kind.correction for kind in fix.kinds):
        terminal.say("No tensor was changed.")
        return
    everything = [name for kind in fix.kinds for name in kind.tensors]
    terminal.table(
        ["tensor", *_COLUMNS.values()],
        [_row(kind, everything) for kind in fix.kinds],
        f"Factors on the script's own settings, for m = width / {fix.base_width}",
    )


def _show_outcome(fix: Fix, folder: Path) -> None:
    _show_changes(fix)
    terminal.notes(plan_notes(fix.kinds, fix.heads))
    if fix.after.findings:
        terminal.say("This cannot be fixed from outside. Make these edits, and run fix again:")
    terminal.show_verdict(fix.after)
    terminal.show_saved(folder)
    if fix.after.verdict == "pass":
        terminal.say(
            f"Train at any width: python {shlex.quote(str(folder / SETUP))} -- COMMAND",
            f"Tune at width {fix.base_width}, and not the rate alone: mupkit sweep --fix "
            f"{shlex.quote(str(folder))} also varies init_scale, embedding_mult, attention_mult "
            "and output_mult.",
        )


def run(args: Namespace) -> int:
    folder = Path(args.out or folders.RUNS / "fix")
    script_check(args)  # bad input is refused before anything is written

    def run_check(records: Path, wrapper: Sequence[str]) -> Report:
        resume = args.resume and not wrapper
        return run_script_check(script_check(args, wrapper), args, records, resume=resume)

    with folders.locked(files.prepare_folder(folder)), ending_as_on_ctrl_c():
        require_room_for_fix(folder)
        before = check_before(run_check, folder)
        terminal.say(f"Before: {before.verdict}", style=terminal.STYLES[before.verdict])
        terminal.say(*(f"- {reason}" for reason in reasons(before)))
        try:
            fix = fix_command(run_check, before, args.base_width or min(args.widths), folder)
        except MupkitError as error:
            terminal.say(f"No {SETUP} was written. {error}", style=terminal.STYLES["fail"])
            return STATUS["fail"]
        fix.save(folder)
    _show_outcome(fix, folder)
    return STATUS[fix.after.verdict]
