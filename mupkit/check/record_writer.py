"""Write a record, with nothing but the standard library. `record_files` reads it."""

import json
import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mupkit.check.records import RunRecord
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.util import files
from mupkit.util.plain_data import format_header

MARK: str = format_header(RunRecord)["format"]


def record_name(width: int, depth: int | None, seed: int) -> str:
    parts = {"width": width, "depth": depth, "seed": seed}
    return "-".join(f"{key}-{value}" for key, value in parts.items() if value is not None) + ".json"


def record_json(record: RunRecord) -> bytes:
    return files.to_json(format_header(record) | asdict(record))


def is_record(content: object) -> bool:
    return isinstance(content, dict) and content.get("format") == MARK


def require_record_or_nothing(path: Path) -> None:
    if not path.exists():
        return
    with files.reading(path), suppress(ValueError):
        if is_record(json.loads(path.read_bytes())):
            return
    raise MupkitError(f"{path} is not mupkit's. Move it away, or choose another folder.")


def save_record(record: RunRecord, folder: Path) -> None:
    path = folder / record_name(record.width, record.depth, record.seed)
    require_record_or_nothing(path)
    if path.exists():
        message = f"{path} is replaced. To keep several runs of one size, give each its own seed."
        warnings.warn(message, MupkitWarning, stacklevel=2)
    files.write_files(folder, {path.name: record_json(record)})
