"""What a report is of, and the command that repeats it."""

import shlex

from mupkit.check.report_data import ReportData
from mupkit.jobs.masking import program_of, shown_command
from mupkit.util.redaction import MASK
from mupkit.view.heading import Heading


def _command(report: ReportData) -> list[str]:
    """Return the user's command, masked: reports before version 3 hold all of it."""
    return shown_command(report.settings.get("command", []))


def heading_of(report: ReportData) -> Heading:
    settings = report.settings
    command = _command(report)
    kind = "Coordinate check" if "axis" in settings else "Doctor's check"
    subject = program_of(command) if command else settings.get("model")
    return Heading(
        "Fix" if settings.get("fixed") else kind, subject, report.verdict, report.verdict
    )


def repeat_command(report: ReportData) -> str | None:
    """Return the shell command that repeats the check or the fix of a user's command."""
    settings, command = report.settings, _command(report)
    if not command:
        return None
    flags = {
        "--widths": [width for width in settings["widths"] if width],
        "--depths": settings["depths"],
        "--base-width": settings.get("base_width"),
        "--seeds": len(settings["seeds"]),
        "--steps": settings["steps"],
        "--schedule-steps": settings.get("schedule_steps"),
        "--target-width": settings.get("target_width"),
        "--embedding-lr-exponent": settings["embedding_lr_exponent"],
    }
    words = ["mupkit", "fix" if settings.get("fixed") else "check"]
    for flag, value in flags.items():
        if value:
            words += [flag, *map(str, value if isinstance(value, list) else [value])]
    words += ["--template", MASK] * settings.get("templates", 0)
    return shlex.join([*words, "--", *command])
