"""An assertion for users' own test suites."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from mupkit.check.api import coord_check
from mupkit.check.report import Report


def assert_mup(build: Callable[..., nn.Module], widths: Sequence[int], **options: Any) -> Report:
    """Run `coord_check`, and fail with its diagnosis unless it passes."""
    __tracebackhide__ = True
    report = coord_check(build, widths, **options)
    if report.verdict != "pass":
        raise AssertionError(str(report))
    return report
