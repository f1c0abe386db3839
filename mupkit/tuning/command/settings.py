"""Read `--set`: a list of values, which the command gets as they were typed, or a range."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from mupkit.errors import MupkitError
from mupkit.tuning.arguments import Objects, read_objects
from mupkit.tuning.fitting import vocabulary
from mupkit.util.numbers import read_number, read_range

_NAME = re.compile(r"[A-Za-z_][\w./-]*")
_WHOLE = re.compile(r"-?(0|[1-9]\d*)")
_PLAIN = re.compile(r"(2\^)?[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_COMMA = re.compile(r"(?<!\\),")


def as_number(text: str) -> float | None:
    """Read a number. Return None for what may as well be a label, such as 007 or 1_0."""
    return read_number(text) if _PLAIN.fullmatch(text) else None


def _read_list(name: str, text: str) -> dict[int | float | str, str]:
    """Return what the command gets, by the value that stands for it in tables and fits."""
    items = [item.replace("\\,", ",") for item in _COMMA.split(text)]
    if not all(item.strip() for item in items):
        raise MupkitError(f"--set {name} has an empty value. Write a comma in a value as \\,.")
    numbers = {item.strip(): as_number(item.strip()) for item in items}
    if None in numbers.values():
        return {item: item for item in items}
    are_counts = all(map(_WHOLE.fullmatch, numbers)) and not vocabulary.is_factor(name)
    values: dict[int | float | str, str] = {}
    for item, number in numbers.items():
        assert number is not None
        if number in values:
            raise MupkitError(f"--set {name} has one number twice: {values[number]} and {item}.")
        if item.startswith("2^"):
            is_whole = number.is_integer() and not vocabulary.is_factor(name)
            item = str(int(number)) if is_whole else repr(number)
        values[int(item) if are_counts else number] = item
    return values


@dataclass
class GivenSettings:
    lists: dict[str, dict[int | float | str, str]] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def read(cls, assignments: Sequence[tuple[str, str]]) -> "GivenSettings":
        if not assignments:
            raise MupkitError("Say what to tune, as in --set 'lr=2^-9,2^-8' or 'lr=2^-12..2^-4'.")
        given = cls()
        for name, text in assignments:
            if not _NAME.fullmatch(name):
                raise MupkitError(f"{name!r} cannot be a setting's name. Choose another.")
            if name in given.lists | given.ranges:
                raise MupkitError(f"--set has {name} twice. Give its values together, by commas.")
            if ends := read_range(text, as_number):
                given.ranges[name] = ends
            else:
                given.lists[name] = _read_list(name, text)
        return given

    @property
    def space(self) -> dict[str, list[int | float | str]]:
        return {name: [*values] for name, values in self.lists.items()}

    @property
    def texts(self) -> Objects:
        """By setting and by a value's stored form, what the command gets."""
        return {
            name: {form: self.lists[name][value] for form, value in by_form.items()}
            for name, by_form in read_objects(self.space).items()
        }
