"""Text and JSON Lines, as bytes or through a Hugging Face tokenizer."""

import json
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mupkit.errors import MupkitError, describe, require
from mupkit.files import open_text, read_json

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Tokenizer:
    vocab_size: int = 256
    encode: Callable[[str], np.ndarray] = lambda text: np.frombuffer(
        text.encode(errors="replace"), np.uint8
    )


def load_tokenizer(name: str | None) -> Tokenizer:
    """Bytes, or a Hugging Face tokenizer by hub name, folder or `tokenizer.json`."""
    if name is None:
        return Tokenizer()
    transformers = require("transformers", "hf")
    try:
        if Path(name).is_file():
            loaded = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise MupkitError(f"Cannot load the tokenizer {name}: {describe(error)}") from error

    def encode(text: str) -> np.ndarray:
        return np.array(loaded.encode(text, add_special_tokens=False, verbose=False), np.int32)

    return Tokenizer(len(loaded), encode)


def stated_vocabulary(path: str | None) -> int | None:
    """The size of a `vocab.json` or a `tokenizer.json`; None if there is no such file."""
    if not (path and path.lower().endswith(".json") and Path(path).is_file()):
        return None
    content = read_json(path)
    try:
        if not isinstance(content.get("model"), dict):
            return len(content)
        added = (token["id"] + 1 for token in content.get("added_tokens", ()))
        return int(max([len(content["model"]["vocab"]), *added]))
    except (AttributeError, KeyError, TypeError) as error:
        raise MupkitError(f"{path} is neither a vocab.json nor a tokenizer.json.") from error


def builtin_text() -> Iterator[str]:
    """The English prose of Python's language reference, which ships with the interpreter."""
    try:
        from pydoc_data.topics import topics

        yield from dict.fromkeys(topics.values())
    except ImportError:  # some distributions strip it
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]:
            yield path.read_text(errors="replace")


def _documents(lines: Iterable[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                record = json.loads(line.removesuffix(","))
            except (json.JSONDecodeError, RecursionError) as error:
                raise MupkitError(f"{path}, line {number}: cut off or not JSON: {error}") from error
            fields = {k.lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
            if not isinstance(fields.get("text"), str):
                raise MupkitError(f'{path}, line {number}: no "text" field that holds a string.')
            yield fields["text"] + "\n"


def file_text(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            yield from _documents(file, path)
            return
        while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
            if "\0" in chunk:
                raise MupkitError(f"{path} is not text: it holds zero bytes.")
            yield chunk


def tokenize(pieces: Iterable[str], tokenizer: Tokenizer) -> np.ndarray:
    """Tokens in a memory-mapped scratch file, so that a corpus need not fit in memory."""
    dtype = tokenizer.encode("a").dtype
    with tempfile.TemporaryFile() as scratch:
        for piece in pieces:
            scratch.write(tokenizer.encode(piece).tobytes())
        scratch.flush()
        return np.memmap(scratch, dtype=dtype, mode="r") if scratch.tell() else np.empty(0, dtype)
