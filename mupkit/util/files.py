"""Reading text as people save it, and writing results so that a failure loses nothing."""

import glob
import hashlib
import io
import json
import math
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mupkit.errors import MupkitError
from mupkit.util.encoding import decoded, detect_encoding, require_text

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "'")


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn a missing file or a refused read into a clear error."""
    try:
        yield
    except OSError as error:
        raise MupkitError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_text(
    path: PathLike,
    encoding: str | None = None,
    limit: int | None = None,
    newline: str | None = None,
) -> str:
    """Read a small file, or a pipe, whole. `encoding` is for a file that is not Unicode."""
    with reading(path), open(path, "rb") as file:
        content = file.read(4 * (limit + 2) if limit else -1)
    encoding = detect_encoding(content, encoding or "cp1252") or encoding
    with decoded(io.BytesIO(content), encoding, path, newline) as stream:
        text = stream.read(limit + 1 if limit else -1)
    if limit and len(text) > limit:
        raise MupkitError(f"{path} is over the limit of {limit} characters.")
    return require_text(text, path).removeprefix("\ufeff")


def checksum(content: bytes | Path) -> str:
    """SHA-256, of bytes or of a file."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with reading(content), open(content, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a full disk or a refused write into a clear error."""
    try:
        yield
    except OSError as error:
        raise MupkitError(f"Cannot write to {path}: {error.strerror or error}.") from error


def prepare_folder(folder: PathLike) -> Path:
    """Create an output folder and prove that it takes files, before any work is spent."""
    with writing(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    return Path(folder)


def flush(path: Path) -> None:
    """Make sure that a file, or each file in a folder, would outlast a power cut."""
    for member in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
        with writing(member), open(member, "rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """Yield a name beside `path` that no other writer has, and leave no file under it."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with writing(path):
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Delete the drafts that killed writers left. The caller holds a lock against live ones."""
    with writing(path):
        for draft in path.parent.glob(f".{glob.escape(path.name)}.*partial"):
            draft.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path. The draft replaces `path` only if the block finishes."""
    with _draft(path) as draft:
        yield draft
        flush(draft)
        os.replace(draft, path)


def write_files(folder: PathLike, contents: Mapping[str, bytes], stale: Iterable[str] = ()) -> None:
    """Once all are on disk, delete the `stale` files, and put the new ones in place in order."""
    root = prepare_folder(folder)
    with ExitStack() as stack:
        drafts = {}
        for name, content in contents.items():
            drafts[name] = stack.enter_context(_draft(root / name))
            drafts[name].write_bytes(content)
            flush(drafts[name])
        for name in stale:
            with writing(root / name):
                (root / name).unlink(missing_ok=True)
        for name, draft in drafts.items():
            with writing(root / name):
                os.replace(draft, root / name)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = 1) -> bytes:
    """Strict JSON, which has no NaN: such numbers become null."""
    return (json.dumps(_finite(value), indent=indent) + "\n").encode()


def read_json(path: PathLike) -> Any:
    """Read one of mupkit's own JSON files."""
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise MupkitError(f"{path} is empty, cut off or not JSON: {error}") from error


def to_csv(frame: "pd.DataFrame") -> bytes:
    """CSV in which text that a spreadsheet would run as a formula is led by an apostrophe."""

    def quote(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_START) else cell

    # A cell is quoted for the characters of the line terminator, so that must have both.
    table = frame.map(quote).rename(columns=quote)
    return table.to_csv(index=False, lineterminator="\r\n").encode()


def read_csv(path: PathLike, text: tuple[str, ...]) -> "pd.DataFrame":
    """Undo `to_csv`. The `text` columns stay text, even where they look like numbers."""
    import pandas as pd

    unquote = dict.fromkeys(text, lambda cell: cell.removeprefix("'"))
    content = io.StringIO(read_text(path, newline=""))
    return pd.read_csv(content, converters=unquote, keep_default_na=False, na_values=[""])
