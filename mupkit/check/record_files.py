"""A folder of records, which separate jobs may have written."""

import warnings
from pathlib import Path

from mupkit import files, names
from mupkit.check.records import RunRecord
from mupkit.errors import MupkitError, MupkitWarning


def record_name(width: int, depth: int | None, seed: int) -> str:
    parts = {"width": width, "depth": depth, "seed": seed}
    return "-".join(f"{key}-{value}" for key, value in parts.items() if value is not None) + ".json"


def _is_record(content: object) -> bool:
    return isinstance(content, dict) and content.get("format") == f"mupkit-{RunRecord.FORMAT}"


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


def _require_one_setup(records: dict[Path, RunRecord]) -> None:
    """Records from before and after a fix would give a verdict on neither."""
    first_of: dict[tuple[int, int | None], Path] = {}
    for path, record in records.items():
        first = first_of.setdefault((record.width, record.depth), path)
        ours, theirs = record.structure.shapes, records[first].structure.shapes
        odd = [
            name
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
            or record.groups.get(name) != records[first].groups.get(name)
        ]
        if odd:
            raise MupkitError(
                f"{first} and {path} are of one size, but differ in the shape or the optimizer's "
                f"settings of {names.summarize(odd)}. Remove the one that is out of date."
            )


def load_records(folder: files.PathLike) -> list[RunRecord]:
    """Every record in a folder and below it. Other JSON files are left alone."""
    root = Path(folder)
    if not root.is_dir():
        raise MupkitError(f"{root} is not a folder.")
    records = {}
    for path in sorted(root.rglob("*.json")):
        hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
        if path.is_file() and not hidden and _is_record(content := files.read_json(path)):
            records[path] = RunRecord.from_dict(content, path)
    if not records:
        raise MupkitError(f"{root} holds no record. mupkit.observe writes them.")
    _require_one_setup(records)
    return list(records.values())
