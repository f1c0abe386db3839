"""Reading text as people save it, and writing results so that a failure loses nothing."""

import glob
import hashlib
import io
import json
import math
import os
import secrets
import tempfile
import warnings
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TextIO

from mupkit.errors import MupkitError, MupkitWarning

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "'")
_ENCODING_ADVICE = "Save it as UTF-8, or name its encoding with --encoding."
_TAIL_LINES = 60  # a launcher's own farewell follows the script's traceback
_TAIL_BYTES = 100_000
_WINDOWS = "cp1252"
_GUESSES = {_WINDOWS: "Windows-1252", "utf_16_le": "UTF-16LE", "utf_16_be": "UTF-16BE"}


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn a missing file or a refused read into a clear error."""
    try:
        yield
    except OSError as error:
        raise MupkitError(f"Cannot read {path}: {error.strerror or error}.") from error


def detect_encoding(content: bytes, code_page: str = _WINDOWS) -> str | None:
    """Return the encoding of these bytes: one of Unicode's, `code_page`, or None if none fits.

    Almost any bytes pass for a code page, or for UTF-16 without a byte-order mark. Offered those,
    charset_normalizer misreads even valid UTF-8, so it gets them only where they are possible.
    """
    from charset_normalizer import from_bytes  # a watcher writes files where this may be missing

    encodings = ["utf_8", "utf_16", "utf_32"]
    as_utf8 = content.decode(errors="ignore")
    is_utf8 = not content.isascii() and as_utf8.encode() == content
    if b"\0" in content and not is_utf8:
        encodings += ["utf_16_le", "utf_16_be"]
    elif not content.isascii() and as_utf8.isascii():
        encodings.append(code_page)  # none of the bytes beyond ASCII are UTF-8
    match = from_bytes(content, cp_isolation=encodings).best()
    return match.encoding if match else None


def warn_of_guess(encoding: str | None, name: object) -> None:
    """Warn if a detected encoding is one for which others can pass."""
    if encoding in _GUESSES:
        message = f"{name} is read as {_GUESSES[encoding]}. If it is not that, use --encoding."
        warnings.warn(message, MupkitWarning, stacklevel=1)


@contextmanager
def decoded(
    raw: IO[bytes], encoding: str | None, name: object, newline: str | None = None
) -> Iterator[TextIO]:
    """Yield strictly decoded text. By default it is UTF-8, and every line ending reads as `\\n`."""
    try:
        yield io.TextIOWrapper(raw, encoding or "utf-8", newline=newline)
    except UnicodeDecodeError as error:
        place = error.object[max(0, error.start - 30) : error.end + 10]
        raise MupkitError(
            f"{name} is cut off, has a stray byte, or is not {error.encoding} text: "
            f"{error.reason} in {place!r}. {_ENCODING_ADVICE}"
        ) from error


def require_text(text: str, name: object) -> str:
    """Return the text. Raise if it holds zero bytes."""
    if "\0" in text:
        raise MupkitError(
            f"{name} is damaged, or is not text: it holds zero bytes. {_ENCODING_ADVICE}"
        )
    return text


def read_text(
    path: PathLike,
    encoding: str | None = None,
    limit: int | None = None,
    newline: str | None = None,
) -> str:
    """Read a small file, or a pipe, whole. `encoding` is for a file that is not Unicode."""
    with reading(path), open(path, "rb") as file:
        content = file.read(4 * (limit + 2) if limit else -1)
    detected = detect_encoding(content, encoding or _WINDOWS)
    if not encoding:
        warn_of_guess(detected, path)
    with decoded(io.BytesIO(content), detected or encoding, path, newline) as stream:
        text = stream.read(limit + 1 if limit else -1)
    if limit and len(text) > limit:
        raise MupkitError(f"{path} is over the limit of {limit} characters.")
    return require_text(text, path).removeprefix("\ufeff")


def checksum(content: bytes | Path) -> str:
    """Return the SHA-256 of bytes or of a file."""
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


def private_folder(folder: Path) -> Path:
    """Create a folder that only its owner can enter."""
    with writing(folder):
        prepare_folder(folder).chmod(0o700)
    return folder


def open_private(path: Path, mode: str) -> IO[bytes]:
    """Open a file for writing. If it is new, only its owner can read it."""
    with writing(path):
        return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def last_lines(file: IO[bytes], start: int = 0) -> str:
    """Return the end of a program's output, indented, for a message."""
    file.seek(max(start, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return "\n".join(f"    {line[:300]}" for line in lines[-_TAIL_LINES:])


def tail(path: Path, start: int = 0) -> str:
    """Return the `last_lines` of a log, or nothing if it cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        return last_lines(file, start)
    return ""


def flush(path: Path) -> None:
    """Make sure that a file, or each file in a folder, would outlast a power cut."""
    members = [p for p in path.rglob("*") if p.is_file()] if path.is_dir() else [path]
    for member in members:
        with writing(member), open(member, "rb+") as file:
            os.fsync(file.fileno())


def remove_drafts(path: Path) -> None:
    """Delete the drafts that killed writers left. The caller holds a lock against live ones."""
    with writing(path):
        for draft in path.parent.glob(f".{glob.escape(path.name)}.*partial"):
            draft.unlink()


@contextmanager
def replacing(paths: Sequence[Path], stale: Iterable[Path] = ()) -> Iterator[list[Path]]:
    """Yield a draft for each path, under a name that no other writer has.

    If the block finishes, and once all drafts are on disk, the `stale` files are deleted and the
    drafts take their places, in order. No draft is left behind.
    """
    drafts = [path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial") for path in paths]
    try:
        yield drafts
        for draft in drafts:
            flush(draft)
        for path in stale:
            with writing(path):
                path.unlink(missing_ok=True)
        for draft, path in zip(drafts, paths, strict=True):
            with writing(path):
                os.replace(draft, path)
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


def write_files(folder: PathLike, contents: Mapping[str, bytes], stale: Iterable[str] = ()) -> None:
    """Write small files and delete the `stale` ones, through `replacing`."""
    root = prepare_folder(folder)
    with replacing([root / name for name in contents], [root / name for name in stale]) as drafts:
        for draft, (name, content) in zip(drafts, contents.items(), strict=True):
            with writing(root / name):
                draft.write_bytes(content)


def _finite(value: Any) -> Any:
    """Return the value with None for each number that is not finite."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple | array):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = 1) -> bytes:
    """Return strict JSON, which has no NaN: such numbers become null."""
    return (json.dumps(_finite(value), indent=indent) + "\n").encode()


def read_json(path: PathLike) -> Any:
    """Read one of mupkit's own JSON files."""
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise MupkitError(f"{path} is empty, cut off or not JSON: {error}") from error


def to_csv(frame: "pd.DataFrame") -> bytes:
    """Return CSV, with an apostrophe before text that a spreadsheet would run as a formula."""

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
