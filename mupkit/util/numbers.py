"""Read a number or a range as it is typed on a command line."""

import math
from collections.abc import Callable

from mupkit.errors import MupkitError


def read_number(text: str) -> float | None:
    """Read 0.004, 4e-3 or 2^-8. Return None for text that is no finite number."""
    try:
        number = 2.0 ** float(text[2:]) if text.startswith("2^") else float(text)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def read_range(text: str, read_end: Callable[[str], float | None]) -> tuple[float, float] | None:
    """Read LOW..HIGH. Return None for other text."""
    first, dots, second = text.partition("..")
    if not dots:
        return None
    low, high = read_end(first.strip()), read_end(second.strip())
    if low is None or high is None:
        return None
    if low >= high:
        raise MupkitError(f"The range {text} must go from low to high.")
    return low, high
