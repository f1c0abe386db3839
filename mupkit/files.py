"""Reading text as people save it, and writing results so that a failure loses nothing."""

import codecs
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mupkit.errors import MupkitError

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "'")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 of mostly Latin text has a zero in every other byte.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 32:
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


@contextmanager
def open_text(path: PathLike) -> Iterator[Any]:
    """Open UTF-8, UTF-16, UTF-32 or Windows-1252 text; every line ending reads as `\\n`."""
    try:
        with open(path, "rb") as raw:
            encoding = _encoding(raw.read(1 << 20))
        with open(path, encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise MupkitError(f"{path} is not text, or is cut off: {error}") from error
    except OSError as error:
        raise MupkitError(f"Cannot read {path}: {error.strerror}.") from error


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
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a draft's path. The draft replaces `path` only if the block finishes."""
    draft = Path(path).with_name(f".{Path(path).name}.partial")
    with writing(path):
        try:
            yield draft
            flush(draft)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """The same for a folder, which no rename can replace: the old one steps aside first."""
    draft, old = (path.with_name(f".{path.name}.{end}") for end in ("partial", "old"))
    with writing(path):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            yield draft
            flush(draft)
            if path.exists():
                shutil.rmtree(old, ignore_errors=True)
                path.rename(old)
            draft.rename(path)
            shutil.rmtree(old, ignore_errors=True)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def write_files(folder: PathLike, contents: Mapping[str, bytes]) -> None:
    """Write files that belong together: none is replaced until all are on disk."""
    root = prepare_folder(folder)
    with ExitStack() as stack:
        for name, content in contents.items():
            stack.enter_context(replacing(root / name)).write_bytes(content)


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
    with open_text(path) as file:
        try:
            return json.load(file)
        except (json.JSONDecodeError, RecursionError) as error:
            raise MupkitError(f"{path} is empty, cut off or not JSON: {error}") from error


def to_csv(frame: "pd.DataFrame") -> bytes:
    """CSV in which text that a spreadsheet would run as a formula is led by an apostrophe."""

    def quote(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_START) else cell

    return frame.map(quote).to_csv(index=False, lineterminator="\n").encode()


def read_csv(path: PathLike, text: tuple[str, ...]) -> "pd.DataFrame":
    """Undo `to_csv`. The `text` columns stay text, even where they look like numbers."""
    import pandas as pd

    with open_text(path) as file:
        unquote = dict.fromkeys(text, lambda cell: cell.removeprefix("'"))
        return pd.read_csv(file, converters=unquote, keep_default_na=False, na_values=[""])
