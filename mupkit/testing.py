"""An assertion for users' own test suites."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from mupkit.check.api import coord_check
from mupkit.check.report import Report


def assert_mup(
    build: Callable[..., nn.Module], widths: Sequence[int], *, quick: bool = False, **options: Any
) -> Report:
    """Run `coord_check`, and fail the test unless it passes.

    Args:
        build, widths, **options: As for `coord_check`.
        quick: Stop adding widths, seeds and steps once the verdict is clear.

    Returns:
        The report of the pass.

    Raises:
        AssertionError: With the diagnosis, if the check fails or is inconclusive.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(4, 64, 8)]
        >>> adamw = lambda model: torch.optim.AdamW(model.parameters())
        >>> assert_mup(build, [32, 128], data=batches, optimizer=adamw)
        Traceback (most recent call last):
        AssertionError: Verdict: fail...
    """
    __tracebackhide__ = True
    report = coord_check(build, widths, quick=quick, **options)
    if report.verdict != "pass":
        raise AssertionError(str(report))
    return report
