"""Read a trial's loss from what its command prints, or from a file that it writes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from mupkit.errors import MupkitError
from mupkit.tuning.fitting.cells import as_value, decimal_mark
from mupkit.tuning.fitting.table_file import column_named, read_table
from mupkit.util import files

_NOT_FINITE = r"\b(?:nan|inf(?:inity)?)\b"
_NUMBER = re.compile(rf"[-+]?(?:{_NOT_FINITE}|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[-+]?\d+,\d")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_SPACE = re.compile(r"\s*")


class NoLoss(Exception):
    """Says why a trial's output has no loss in it."""


def _as_digits(match: re.Match[str]) -> str:
    return "0.".ljust(len(match[0]), "0")


@dataclass(frozen=True)
class Pattern:
    """Its group is the loss, in a line of the output. The last match counts."""

    regex: re.Pattern[str]

    @classmethod
    def read(cls, text: str) -> "Pattern":
        try:
            regex = re.compile(text)
        except re.error as error:
            raise MupkitError(f"--metric is no regular expression: {error}.") from error
        if regex.groups != 1:
            raise MupkitError(
                "--metric needs one group around the loss, as in 'val loss (\\S+)'; write other "
                "groups as (?:...). For a key or a column of a file, add --metric-file."
            )
        return cls(regex)

    def losses_in(self, line: str) -> Iterator[float]:
        """Yield the loss of each match. The whole number counts, though the group has only part."""
        line = _COLOUR.sub("", line.rstrip("\n"))
        # A pattern for digits would pass over "nan", and leave a loss from before the divergence.
        in_digits = re.sub(f"-?{_NOT_FINITE}", _as_digits, line, flags=re.IGNORECASE)
        for match in [*self.regex.finditer(line)] or self.regex.finditer(in_digits):
            number = _NUMBER.search(line, max(0, match.start(1)))
            if number and number.start() < match.end(1):
                if _WITH_COMMA.match(line, number.start()):
                    raise NoLoss("Its loss has a comma, which may be a decimal one. Print a point.")
                yield float(number[0])


def _documents(text: str) -> Iterator[Any]:
    """Yield each JSON value of a text, whether it takes a line or the whole file."""
    decoder, place = json.JSONDecoder(), 0
    while (place := _SPACE.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        document, place = decoder.raw_decode(text, place)
        yield document


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each plain value with its keys, joined by dots. A list is a history, and adds none."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, value


def _from_json(text: str, key: str) -> tuple[list[Any], list[bool]]:
    leaves = [*_leaves([*_documents(text)])]
    paths = {path for path, _ in leaves}
    found = {key} & paths or {path for path in paths if path.endswith(f".{key}")}
    if len(found) != 1:
        raise NoLoss(f"No one key is {key!r}. There are {sorted(found or paths)[:30]}.")
    cells = [value for path, value in leaves if path in found]
    return cells, [cell is None for cell in cells]


def _from_table(path: Path, key: str) -> tuple[list[Any], list[bool]]:
    table = read_table(path, [key], None)
    column = table[column_named(table, key)]
    mark = decimal_mark(column, table.attrs.get("delimiter"))
    cells = [as_value(cell, mark) if cell != "" else None for cell in column]
    return cells, (table == "").any(axis=1).tolist()


def _last_loss(cells: list[Any], has_gaps: list[bool]) -> float | None:
    """Return the last of a file's losses, of which the blank ones are None.

    Some loggers leave a blank where they did not measure, and others write NaN as one. The first
    kind has gaps among the rows that come before.
    """
    filled = [row for row, cell in enumerate(cells) if cell is not None]
    if not cells:
        raise NoLoss("It has no rows.")
    if not filled or (cells[-1] is None and not any(has_gaps[: filled[-1] + 1])):
        return None
    loss = as_value(cells[filled[-1]], ".")
    if not isinstance(loss, float):
        raise NoLoss(f"The last loss is {loss!r:.60}, which is no number.")
    return loss


@dataclass(frozen=True)
class FileEntry:
    """A key or a column of a JSON, JSON lines or CSV file in `{out}`. The last value counts."""

    name: str
    """The file's path in that folder, which may have wildcards."""
    key: str

    @classmethod
    def read(cls, path: str, key: str) -> "FileEntry":
        name = PurePath(path.removeprefix("{out}/"))
        if name.is_absolute() or ".." in name.parts or not name.parts:
            raise MupkitError("--metric-file must lie in {out}, or the trials would share it.")
        return cls(str(name), key)

    def loss_in(self, out: Path) -> tuple[float | None, int]:
        """Return the last loss, or None if that is a blank, and the number of losses."""
        paths = [out / self.name] if (out / self.name).exists() else [*out.glob(self.name)]
        if len(paths) != 1:
            raise NoLoss(f"It left {len(paths) or 'no'} files {self.name} in its {{out}}.")
        try:
            text = files.read_text(paths[0])
            if text.lstrip()[:1] in ("{", "["):
                cells, has_gaps = _from_json(text, self.key)
            else:
                cells, has_gaps = _from_table(paths[0], self.key)
            return _last_loss(cells, has_gaps), sum(cell is not None for cell in cells)
        except (MupkitError, NoLoss, json.JSONDecodeError, RecursionError) as error:
            raise NoLoss(f"Cannot read the loss from {paths[0].name}: {error}") from error


Metric = Pattern | FileEntry


def read_metric(metric: str | None, file: str | None) -> Metric:
    """Return what `--metric` and `--metric-file` ask for."""
    if file is not None:
        return FileEntry.read(file, metric or "loss")
    if metric is None:
        raise MupkitError(
            "Say where the loss is: --metric 'val loss (\\S+)' for a pattern in the output, or "
            "--metric-file metrics.json --metric val_loss for a file in {out}."
        )
    return Pattern.read(metric)
