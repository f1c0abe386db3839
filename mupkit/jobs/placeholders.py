"""The placeholders of a user's command."""

import re
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from functools import cache

from mupkit.errors import MupkitError

NAMES = ("width", "depth", "seed", "out")
"""Those of any command. A sweep adds its settings."""
Values = Mapping[str, int | str]
_PLACEHOLDER = r"""
    (?<!\$)                          # ${width} is a shell's
    (?!(?<=\{)\{[^{}]*\}\})          # {{ width }} is Jinja's
    \{[ ]*(NAME)[ ]*
    ((?:[+*/%^]|-[ ]*\d)[^{}:\n]*)?  # {out-dir} is another name, and {width/2: x} is YAML
    \}
"""
_OPERATION = re.compile(r"([*/])\s*(\d+(?:\.\d+)?)\s*")


@cache
def pattern(*names: str) -> re.Pattern[str]:
    """Return what matches a placeholder. Its groups are the name and any arithmetic."""
    longest_first = sorted(names, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first))
    return re.compile(_PLACEHOLDER.replace("NAME", choices), re.VERBOSE)


def _value(match: re.Match[str], values: Values) -> str:
    given, operations = str(values[match[1]]), match[2]
    if not operations:
        return given
    if match[1] == "out":
        raise MupkitError(f"Cannot read {match[0]}. For a file in it, write {{out}}/name.")
    steps = [(sign, Fraction(number)) for sign, number in _OPERATION.findall(operations)]
    if _OPERATION.sub("", operations) or not all(number for _, number in steps):
        raise MupkitError(
            f"Cannot read {match[0]}. A placeholder may be multiplied or divided by numbers above "
            "zero, as in {width*4} and {width/64}."
        )
    try:
        value = Fraction(given)
    except (ValueError, ZeroDivisionError):
        raise MupkitError(f"Cannot work out {match[0]}: {match[1]} is not a number.") from None
    for sign, number in steps:
        value = value * number if sign == "*" else value / number
    is_whole = value.denominator == 1 and not re.search("[.eE]", given + operations)
    return str(value) if is_whole else repr(float(value))


def placeholders(texts: Sequence[str], names: Collection[str] = NAMES) -> set[str]:
    """Return those of the names that stand in the texts as placeholders."""
    return {match[1] for text in texts for match in pattern(*names).finditer(text)}


def fill(texts: Sequence[str], values: Values) -> list[str]:
    """Fill in these values, and leave other placeholders. A value is never filled in turn.

    A whole result has no point, unless the value or the placeholder has one.
    """
    return [pattern(*values).sub(lambda match: _value(match, values), text) for text in texts]
