"""Read a table of runs from CSV, TSV, Parquet or JSON lines, and find its columns by name."""

import ast
import csv
import difflib
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from mupkit.errors import MupkitError, describe, require
from mupkit.util import files

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 30
_BARE_FLOAT = re.compile(r"(?<=[:,\[] )(-?inf|nan)(?=[,\]}])")


def _plain(name: object) -> str:
    return re.sub(r"[\s_]+", " ", str(name).strip("'` \xa0")).casefold()


def columns_named(frame: pd.DataFrame, name: str) -> list[Any]:
    """Return the columns that a name may mean. `lr` finds `LR`, and `config.lr`."""
    exact = [column for column in frame.columns if column == name]
    alike = [column for column in frame.columns if _plain(column) == _plain(name)]
    nested = [column for column in frame.columns if _plain(column).endswith(f".{_plain(name)}")]
    return exact or alike or nested


def column_named(frame: pd.DataFrame, name: str) -> Any:
    """Return the one column that a name means."""
    found = columns_named(frame, name)
    if len(found) == 1:
        return found[0]
    if found:
        raise MupkitError(f"The table has several columns for {name!r}: {found}. Keep or name one.")
    names = [str(column) for column in frame.columns]
    close = difflib.get_close_matches(name, names, 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"It has {names[:30]}."
    raise MupkitError(f"The table has no column {name!r}. {hint}")


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, each with its line's number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield reader.line_num, [cell.strip() for cell in cells]


def _find_header(text: str, names: Collection[str]) -> tuple[int, str]:
    """Return the first line that has the most of the names, and the delimiter that gives them."""
    wanted = {_plain(name) for name in names}
    candidates = [(-1, 0, 0, ",")]
    for delimiter in _DELIMITERS:
        for line, cells in islice(_records(text, delimiter), _TITLE_ROWS):
            plain = {_plain(cell) for cell in cells}
            found = wanted & (plain | {name.rpartition(".")[2] for name in plain})
            candidates.append((len(found), -line, len(cells), delimiter))
    _, negative_line, _, delimiter = max(candidates)
    return -negative_line, delimiter


def _from_delimited(text: str, names: Collection[str]) -> pd.DataFrame:
    first, delimiter = _find_header(text, names)
    records = (record for record in _records(text, delimiter) if record[0] >= first)
    _, header = next(records, (0, []))
    rows = {}
    for line, cells in records:
        is_comment = cells[0].startswith("#") and len(cells) != len(header)
        if is_comment or cells == header:  # files that were joined repeat their header
            continue
        if any(cells[len(header) :]):
            raise MupkitError(f"line {line} has {len(cells)} cells, and the header {len(header)}.")
        rows[f"line {line}"] = (cells + [""] * len(header))[: len(header)]
    frame = pd.DataFrame([*rows.values()], index=[*rows], columns=header, dtype=object)
    frame.attrs["delimiter"] = delimiter
    return frame


def _from_json(text: str) -> pd.DataFrame:
    if text.lstrip().startswith("["):
        rows = {f"item {number}": row for number, row in enumerate(json.loads(text), 1)}
    else:
        rows = {}
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            try:
                if line.strip():
                    rows[f"line {number}"] = json.loads(line)
            except json.JSONDecodeError as error:
                raise MupkitError(
                    f"line {number} is cut off, or is not JSON: {error.msg}."
                ) from error
    for place, row in rows.items():
        if not isinstance(row, dict):
            raise MupkitError(f"{place} is not an object, with a key for each column.")
    return pd.DataFrame([*rows.values()], index=[*rows])


def read_table(path: files.PathLike, names: Collection[str], encoding: str | None) -> pd.DataFrame:
    """Read a file by its content. A text table's cells stay text, and its index names the lines."""
    if Path(path).is_file():
        with files.reading(path), open(path, "rb") as file:
            magic = file.read(4)
        if magic == b"PK\x03\x04":
            raise MupkitError(f"{path} is a workbook or an archive. Save the table as CSV.")
        if magic == b"PAR1":
            require("pyarrow", "parquet")
            try:
                return pd.read_parquet(path)
            except (OSError, ValueError) as error:
                raise MupkitError(f"{path} is damaged: {describe(error)}") from error
    text = files.read_text(path, encoding, newline="")
    try:
        return _from_json(text) if text.lstrip()[:1] in ("{", "[") else _from_delimited(text, names)
    except (MupkitError, csv.Error, json.JSONDecodeError, RecursionError) as error:
        raise MupkitError(f"Cannot read {path}: {error}") from error


def _as_dict(cell: object) -> dict[str, Any] | None:
    """Return a cell's dict. pandas saves one as Python's text, with bare words for NaN."""
    if isinstance(cell, str) and cell.startswith("{"):
        for parse in (json.loads, lambda text: ast.literal_eval(_BARE_FLOAT.sub(r"'\1'", text))):
            try:
                cell = parse(cell)
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell if isinstance(cell, dict) else None


def flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """Give each key of a column of dicts a column: Weights & Biases has `config` and `summary`."""
    parts = []
    for index, name in enumerate(frame.columns):
        column = frame.iloc[:, index]
        dicts = [_as_dict(cell) for cell in column] if column.dtype.kind == "O" else []
        if any(dicts):
            inner = pd.json_normalize([entry or {} for entry in dicts]).add_prefix(f"{name}.")
            parts.append(inner.set_axis(frame.index))
        else:
            parts.append(column.to_frame())
    flat = pd.concat(parts, axis=1) if parts else frame
    flat.attrs = frame.attrs
    return flat
