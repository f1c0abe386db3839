"""A folder of records, which separate jobs may have written."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

from mupkit.check.agreement import disagreement
from mupkit.check.records import RunRecord
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.util import files

_NAME = re.compile(r"width-\d+(-depth-\d+)?-seed--?\d+\.json")
_MARK = f"mupkit-{RunRecord.FORMAT}"
_HEAD_BYTES = 256


def record_name(width: int, depth: int | None, seed: int) -> str:
    parts = {"width": width, "depth": depth, "seed": seed}
    return "-".join(f"{key}-{value}" for key, value in parts.items() if value is not None) + ".json"


def _is_record(content: object) -> bool:
    return isinstance(content, dict) and content.get("format") == _MARK


def require_record_or_nothing(path: Path) -> None:
    if path.exists() and not _is_record(files.read_json(path)):
        raise MupkitError(f"{path} is not mupkit's. Move it away, or choose another folder.")


def save_record(record: RunRecord, folder: Path) -> None:
    path = folder / record_name(record.width, record.depth, record.seed)
    require_record_or_nothing(path)
    if path.exists():
        message = f"{path} is replaced. To keep several runs of one size, give each its own seed."
        warnings.warn(message, MupkitWarning, stacklevel=2)
    record.save(path)


def _read_if_record(path: Path) -> RunRecord | None:
    """Return None for a file that is no record. Raise if one looks like it, and is damaged."""
    try:
        content = files.read_json(path)
    except MupkitError:
        head = b""
        with suppress(OSError), open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
        if _NAME.fullmatch(path.name) or _MARK.encode() in head:
            raise
        return None
    return RunRecord.from_dict(content, path) if _is_record(content) else None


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
