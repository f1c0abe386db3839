"""Turn bytes into text, in the encodings that people save it in."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO

from charset_normalizer import from_bytes

from mupkit.errors import MupkitError

SAMPLE_BYTES = 1 << 20
_ADVICE = "Save it as UTF-8, or name its encoding with --encoding."
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def _candidates(sample: bytes, code_page: str) -> list[str]:
    """A code page takes almost any bytes, so UTF-8 with a stray byte must not be offered to it."""
    text = sample.decode("utf-8", "ignore")
    stray = len(sample) - len(text.encode()) + sample.count(0)
    multibyte = len(text) - len(text.encode("ascii", "ignore"))
    return ["utf_8"] if multibyte >= stray else [*_WIDE, code_page]


def detect_encoding(head: bytes, code_page: str = "cp1252") -> str | None:
    """The encoding of a file that starts with `head`; None if no usual one fits."""
    # After two ASCII bytes, at a multiple of four, no encoding is inside a character.
    end = next(end for end in range(SAMPLE_BYTES, -1, -4) if head[end - 2 : end].isascii())
    match = from_bytes(head[:end], cp_isolation=_candidates(head[:end], code_page)).best()
    return match.encoding if match else None


@contextmanager
def decoded(
    raw: IO[bytes], encoding: str | None, name: object, newline: str | None = None
) -> Iterator[TextIO]:
    """Strictly decoded text. By default it is UTF-8, and every line ending reads as `\\n`."""
    try:
        yield io.TextIOWrapper(raw, encoding or "utf-8", newline=newline)
    except UnicodeDecodeError as error:
        place = error.object[max(0, error.start - 30) : error.end + 10]
        raise MupkitError(
            f"{name} is cut off, has a stray byte, or is not {error.encoding} text: "
            f"{error.reason} in {place!r}. {_ADVICE}"
        ) from error


def require_text(text: str, name: object) -> str:
    if "\0" in text:
        raise MupkitError(f"{name} is damaged, or is not text: it holds zero bytes. {_ADVICE}")
    return text
