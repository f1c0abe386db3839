"""Turn a flag's text into its value, or tell argparse why it is none."""

import argparse
import codecs
import math
from collections.abc import Callable
from typing import Any

from mupkit.errors import MupkitError
from mupkit.util import limits
from mupkit.util.numbers import read_number, read_range


def _number(
    kind: Callable[[str], float | None],
    what: str,
    least: float,
    most: float = math.inf,
    limit: float = math.inf,
) -> Callable[[str], Any]:
    """Return an argparse type for `what`: a finite number from `least` to `most`.

    One over `limit` makes sense but is too much work, and has a message of its own.
    """

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except (ValueError, OverflowError):
            value = None
        if value is None or not least <= value <= most or value == math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
        if value > limit:
            raise argparse.ArgumentTypeError(f"{text} is over the limit of {limit:,}")
        return value

    return parse


def count_to(limit: float) -> Callable[[str], Any]:
    return _number(int, "a positive integer", 1, limit=limit)


def whole_to(limit: float) -> Callable[[str], Any]:
    return _number(int, "an integer from 0 up", 0, limit=limit)


count = count_to(math.inf)
depth = count_to(limits.LAYERS)
seed = whole_to(limits.LARGEST_SEED)
lr = _number(read_number, "a positive number", 1e-300)
seconds = _number(float, "a positive number", 1e-3)
exponent = _number(float, "a number from -1 to 0", -1, 0)


def list_of(parse: Callable[[str], Any]) -> type[argparse.Action]:
    """Return an action that stores values, given by spaces or commas, sorted and each once."""

    class SpacesOrCommas(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
            try:
                items = {parse(item) for item in " ".join(values).replace(",", " ").split()}
            except argparse.ArgumentTypeError as error:
                raise argparse.ArgumentError(self, str(error)) from error
            setattr(namespace, self.dest, sorted(items))

    return SpacesOrCommas


class RatesOrRange(list_of(lr)):  # type: ignore[misc]
    """Stores a list of learning rates, or the ends of LOW..HIGH as a tuple."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        try:
            ends = read_range(" ".join(values), lr)
        except (argparse.ArgumentTypeError, MupkitError) as error:
            raise argparse.ArgumentError(self, str(error)) from error
        if ends:
            setattr(namespace, self.dest, ends)
        else:
            super().__call__(parser, namespace, values, option)


def encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a text encoding") from error
    return codecs.lookup(text).name


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


# Keywords of `add_argument` that several commands share.
ASSIGNMENTS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "type": assignment}
TEMPLATES: dict[str, Any] = {
    "action": "append",
    "default": [],
    "metavar": "FILE",
    "help": "a config with placeholders, named in the command; each run gets a filled copy",
}
