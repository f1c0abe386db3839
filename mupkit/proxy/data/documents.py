"""The text in a file, piece by piece: plain, JSON or Parquet, and compressed or not."""

import json
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import ijson
from xopen import xopen

from mupkit.errors import MupkitError, describe, require
from mupkit.proxy.data.shards import kind_of
from mupkit.util.files import decoded, detect_encoding, require_text

CHUNK = 1 << 20
"""The most characters or bytes that are read at once."""
_PARQUET_ROWS = 256


def builtin_text() -> Iterator[str]:
    """Yield the prose of Python's language reference, which ships with the interpreter."""
    try:
        from pydoc_data.topics import topics

        yield from dict.fromkeys(topics.values())
    except ImportError:  # some distributions strip it
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]:
            yield path.read_text(errors="replace")


def _document(record: Any, place: str) -> str:
    """Return a record's text: the record itself, or its "text" field."""
    if isinstance(record, dict):
        record = {key.lower(): value for key, value in record.items()}.get("text")
    if not isinstance(record, str):
        raise MupkitError(f'{place}: no "text" field that holds a string.')
    return record + "\n"


def _json(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the documents of one array, or of JSON Lines."""
    blanks = 0
    while (first := file.read(1)).isspace() or first == "\ufeff":
        blanks += first.count("\n")
    if first == "[":
        chunks = chain([first], iter(partial(file.read, CHUNK), ""))
        records = ijson.items(ijson.from_iter(map(str.encode, chunks)), "item")
        for number, record in enumerate(records, 1):
            yield _document(record, f"{path}, item {number}")
        return
    for number, line in enumerate(chain([first + file.readline()], file), 1 + blanks):
        if line := require_text(line, path).strip().lstrip("\ufeff"):
            try:
                record = json.loads(line.removesuffix(","))
            except (json.JSONDecodeError, RecursionError) as error:
                raise MupkitError(f"{path}, line {number}: cut off or not JSON: {error}") from error
            yield _document(record, f"{path}, line {number}")


def _parquet(path: Path) -> Iterator[str]:
    parquet = require("pyarrow.parquet", "parquet")
    # Unbuffered, it would read a whole row group at once.
    with parquet.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False) as file:
        names = file.schema_arrow.names
        columns = [name for name in names if name.lower() == "text"]
        if not columns:
            raise MupkitError(f'{path} has no "text" column, only {", ".join(names)}.')
        batches = file.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False)
        for number, record in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
            yield _document(record, f"{path}, row {number}")


def _text(path: Path, encoding: str | None) -> Iterator[str]:
    with xopen(path, "rb", threads=0) as raw, decoded(raw, encoding, path) as file:
        if kind_of(path) in (".jsonl", ".ndjson", ".json"):
            yield from _json(file, path)
            return
        chunk = file.read(CHUNK).removeprefix("\ufeff")
        while chunk:
            yield require_text(chunk + file.readline(CHUNK), path)
            chunk = file.read(CHUNK)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn any failure to read a corpus into a clear error."""
    try:
        yield
    except MupkitError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise MupkitError(f"{path} is cut off or unreadable: {describe(error)}") from error


def encoding_of(path: Path) -> str | None:
    """Return the encoding of a file's first chunk, if it is text and a usual one fits."""
    if kind_of(path) == ".parquet":
        return None
    with _reading(path), xopen(path, "rb", threads=0) as raw:
        head = raw.read(CHUNK)
    # After two ASCII bytes, at a multiple of four, no encoding is inside a character.
    end = CHUNK
    while not head[end - 2 : end].isascii():
        end -= 4
    return detect_encoding(head[:end])


def read_documents(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield records, each with a line feed at its end, or plain text in chunks of whole lines."""
    with _reading(path):
        if kind_of(path) == ".parquet":
            yield from _parquet(path)
        else:
            yield from _text(path, encoding)
