"""Read a folder of records, which separate jobs may have written."""

import re
from contextlib import suppress
from pathlib import Path

from mupkit.check.agreement import disagreement
from mupkit.check.record_writer import MARK, is_record
from mupkit.check.records import RunRecord
from mupkit.errors import MupkitError
from mupkit.util import files, stored

_NAME = re.compile(r"width-\d+(-depth-\d+)?-seed--?\d+\.json")
_HEAD_BYTES = 256


def _record_from(content: object, path: Path) -> RunRecord:
    return stored.validated(RunRecord, stored.upgraded(RunRecord, content, path), path)


def load_record(path: Path) -> RunRecord:
    return _record_from(files.read_json(path), path)


def _read_if_record(path: Path) -> RunRecord | None:
    """Return None for a file that is no record. Raise if one looks like it, and is damaged."""
    try:
        content = files.read_json(path)
    except MupkitError:
        head = b""
        with suppress(OSError), open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
        if _NAME.fullmatch(path.name) or MARK.encode() in head:
            raise
        return None
    return _record_from(content, path) if is_record(content) else None


def _require_one_setup(records: dict[Path, RunRecord]) -> None:
    """Refuse records from before and after an edit, which would give a verdict on neither."""
    first_of: dict[tuple[int, int | None], Path] = {}
    for path, record in records.items():
        first = first_of.setdefault((record.width, record.depth), path)
        if difference := disagreement(records[first], record):
            raise MupkitError(
                f"{first} and {path} are of one size, but differ in {difference}. Remove the "
                "records that are out of date."
            )


def load_records(folder: files.PathLike) -> list[RunRecord]:
    """Return every record in a folder and below it. Other JSON files are left alone."""
    root = Path(folder)
    if not root.is_dir():
        raise MupkitError(f"{root} is not a folder.")
    records = {}
    for path in sorted(root.rglob("*.json")):
        hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
        if path.is_file() and not hidden and (record := _read_if_record(path)):
            records[path] = record
    if not records:
        raise MupkitError(f"{root} holds no record. mupkit.observe writes them.")
    _require_one_setup(records)
    return list(records.values())
