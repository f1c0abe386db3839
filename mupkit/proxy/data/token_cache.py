"""Tokenize text once, and take a token file's checksum once."""

import atexit
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_dir

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.proxy.data.documents import encoding_of, read_documents
from mupkit.proxy.data.token_files import TokenFile
from mupkit.proxy.data.tokenizer import Tokenizer
from mupkit.util import files

_READER_VERSION = 1
"""Raised whenever the same files would give other tokens."""


@cache
def _writable(folder: str) -> Path:
    """Return the cache's folder, or a temporary one, with a warning, if that takes no files."""
    try:
        return files.prepare_folder(folder)
    except MupkitError as error:
        message = f"{error} Tokens are kept for this run only; set MUPKIT_CACHE to keep them."
        warnings.warn(message, MupkitWarning, stacklevel=1)
    scratch = tempfile.mkdtemp(prefix="mupkit-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)


def _entry(suffix: str, paths: Sequence[Path], *facts: object) -> Path:
    """Return the cache's file for these facts about these files, as they are now.

    Any write to a file moves its change time, even one that puts its date back.
    """
    stamps = []
    for path in paths:
        with files.reading(path):
            status = path.stat()
        stamps.append([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    folder = _writable(os.environ.get("MUPKIT_CACHE") or user_cache_dir("mupkit"))
    return folder / (files.checksum(files.to_json([stamps, facts]))[:32] + suffix)


def _remembered(entry: Path, compute: Callable[[], str]) -> str:
    """Return an entry's text, which is computed if it is missing."""
    with files.writing(entry.parent), FileLock(f"{entry}.lock"):
        if not entry.exists():
            files.write_files(entry.parent, {entry.name: compute().encode()})
        return entry.read_text()


def checksum(path: Path) -> str:
    """Return a file's checksum, which is taken once until the file changes."""
    return _remembered(_entry(".sha256", [path]), lambda: files.checksum(path))


def _detect_encodings(shards: Sequence[Path]) -> list[str | None]:
    """Return each shard's encoding. A guess is warned of on every run, as its tokens are reused."""
    entry = _entry(".encodings", shards, _READER_VERSION)
    encodings = json.loads(_remembered(entry, lambda: json.dumps([*map(encoding_of, shards)])))
    for shard, encoding in zip(shards, encodings, strict=True):
        files.warn_of_guess(encoding, shard)
    return encodings


def tokenize(shards: Sequence[Path], tokenizer: Tokenizer, encoding: str | None) -> TokenFile:
    """Return the shards' tokens, from the cache. One rank does the work, and the others wait."""
    encodings = [encoding] * len(shards) if encoding else _detect_encodings(shards)
    entry = _entry(".tokens", shards, _READER_VERSION, tokenizer.definition(), encoding)
    with files.writing(entry.parent), FileLock(f"{entry}.lock"):
        # Tokens that were touched since they were written have no checksum on record.
        if not (entry.exists() and _entry(".sha256", [entry]).exists()):
            files.remove_drafts(entry)
            with files.replacing([entry]) as (draft,), open(draft, "wb") as file:
                for shard, shard_encoding in zip(shards, encodings, strict=True):
                    for document in read_documents(shard, shard_encoding):
                        file.write(tokenizer.encode(document).tobytes())
                if not file.tell():
                    raise MupkitError(f"{shards[0]} is empty.")
            checksum(entry)
        return TokenFile.of(entry, tokenizer.dtype)
