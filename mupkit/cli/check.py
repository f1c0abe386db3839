"""`mupkit check`."""

from argparse import Namespace

from mupkit.check.render.table import steepest_slope
from mupkit.check.report import Report, require_room
from mupkit.cli import options, terminal
from mupkit.cli.status import INTERRUPTED, STATUS
from mupkit.experiment.check import Check
from mupkit.experiment.runs import holding


def _show(report: Report) -> None:
    axis, steps = report.settings["axis"], report.settings["steps"]
    reports = {"muP": report, "control": report.control} if report.control else {"model": report}
    columns = [(name, shown, t) for name, shown in reports.items() for t in sorted({1, steps})]
    rows = []
    for kind in report.frame["kind"].unique():
        slopes = (steepest_slope(shown.frame, axis, kind, t) for _, shown, t in columns)
        rows.append([kind, *("-" if slope is None else f"{slope:+.2f}" for slope in slopes)])
    header = ["layers", *(f"{name}, t={t}" for name, _, t in columns)]
    terminal.table(header, rows, f"Steepest slope of mean |activation| against {axis}")
    if report.skipped:
        reasons = ", ".join(sorted(set(report.skipped.values())))
        terminal.notes([f"Skipped {len(report.skipped)} outputs ({reasons}); see report.json."])
    if report.control:
        causes = ", ".join(finding.cause for finding in report.control.findings)
        terminal.say(f"Control: {report.control.verdict}" + (f" ({causes})" if causes else ""))
    terminal.show_verdict(report)


def run(args: Namespace) -> int:
    config, code = options.run_config(args), options.own_code(args)
    check = Check(
        config, code, args.widths, args.depths, args.steps, options.engine_options(args), args.out
    )
    with holding(check.folder, check.engine.rank):
        require_room(check.folder)
        report, interrupted = check.run(args.seeds, args.schedule_steps, terminal.progress)
        if check.engine.rank == 0:
            _show(report)
            report.save(check.folder)
            terminal.say(f"Results: {check.folder}")
    # A launcher kills the other ranks as soon as one exits with a failure.
    status: int = check.engine.gather(INTERRUPTED if interrupted else STATUS[report.verdict])[0]
    return status
