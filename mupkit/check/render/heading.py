"""What a report is of, and the command that repeats it."""

import shlex

from mupkit.check.report_data import ReportData
from mupkit.jobs.masking import program_of
from mupkit.util.redaction import MASK
from mupkit.view.heading import Heading


def heading_of(report: ReportData) -> Heading:
    settings = report.settings
    kind = "Coordinate check" if "axis" in settings else "Doctor's check"
    subject = program_of(settings["command"]) if "command" in settings else settings.get("model")
    return Heading(
        "Fix" if settings.get("fixed") else kind, subject, report.verdict, report.verdict
    )


def repeat_command(report: ReportData) -> str | None:
    """Return the shell command that repeats the check or the fix of a user's command."""
    settings = report.settings
    if "command" not in settings:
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
    return shlex.join([*words, "--", *settings["command"]])
