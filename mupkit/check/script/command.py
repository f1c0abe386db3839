"""The user's command, and its placeholders."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from mupkit.errors import MupkitError

PLACEHOLDER = re.compile(
    r"""
    (?<!\$)                          # ${width} is a shell's
    (?!(?<=\{)\{[^{}]*\}\})          # {{ width }} is Jinja's
    \{[ ]*(width|depth|seed|out)[ ]*
    ((?:[+*/%^]|-[ ]*\d)[^{}:\n]*)?  # {out-dir} is another name, and {width/2: x} is YAML
    \}
    """,
    re.VERBOSE,
)
_OPERATION = re.compile(r"([*/])\s*(\d+(?:\.\d+)?)\s*")


def _value(match: re.Match[str], values: Mapping[str, int]) -> str:
    if match[1] == "out":
        if match[2]:
            raise MupkitError(f"Cannot read {match[0]}. For a file in it, write {{out}}/name.")
        return match[0]
    value, operations = Fraction(values[match[1]]), match[2] or ""
    steps = [(sign, Fraction(number)) for sign, number in _OPERATION.findall(operations)]
    if _OPERATION.sub("", operations) or not all(number for _, number in steps):
        raise MupkitError(
            f"Cannot read {match[0]}. A placeholder may be multiplied or divided by numbers above "
            "zero, as in {width*4} and {width/64}."
        )
    for sign, number in steps:
        value = value * number if sign == "*" else value / number
    return str(value) if value.denominator == 1 and "." not in operations else repr(float(value))


def placeholders(command: Sequence[str]) -> set[str]:
    return {match[1] for word in command for match in PLACEHOLDER.finditer(word)}


def fill(command: Sequence[str], values: Mapping[str, int]) -> list[str]:
    """Fill in the numbers. A whole one has no point, unless the placeholder has one."""
    return [PLACEHOLDER.sub(lambda match: _value(match, values), word) for word in command]


def fill_out(command: Sequence[str], folder: Path) -> list[str]:
    """Fill in `{out}`, the one placeholder that `fill` leaves."""
    return [PLACEHOLDER.sub(lambda match: str(folder), word) for word in command]
