"""Files of tokens: NeoX's `.bin`/`.idx`, nanoGPT's and llm.c's `.bin`, and NumPy's `.npy`."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from mupkit.errors import MupkitError, describe
from mupkit.util.files import reading

_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER = struct.Struct("<3i1012x")  # magic, version, tokens
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}


@dataclass(frozen=True)
class TokenFile:
    """Tokens on disk, which slice as an array does. No file stays open, and no page in memory."""

    path: Path
    dtype: np.dtype
    offset: int
    length: int
    modified: int

    @classmethod
    def of(cls, path: Path, dtype: str, offset: int = 0, length: int | None = None) -> Self:
        """Return the tokens that fill a file from `offset`. Raise unless they number `length`."""
        status, size = path.stat(), np.dtype(dtype).itemsize
        length = (status.st_size - offset) // size if length is None else length
        if not length or status.st_size != offset + length * size:
            raise MupkitError(
                f"{path} is empty or cut off: its {status.st_size} bytes are not {length} tokens "
                f"of {size} bytes."
            )
        return cls(path, np.dtype(dtype), offset, length, status.st_mtime_ns)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.length)
        with reading(self.path):
            if self.path.stat().st_mtime_ns != self.modified:
                raise MupkitError(f"{self.path} has changed during the run.")
            offset = self.offset + start * self.dtype.itemsize
            return np.fromfile(self.path, self.dtype, count=stop - start, offset=offset)


def _indexed(data: Path, index: Path) -> TokenFile:
    """Open NeoX's pair of files. Only the index's header and its last entry are read."""
    for path in (data, index):
        if not path.is_file():
            raise MupkitError(f"{path} is missing; NeoX's token files come as a .bin and an .idx.")
    with open(index, "rb") as file:
        header = file.read(_INDEX_HEADER.size)
        if len(header) < _INDEX_HEADER.size or not header.startswith(_INDEX_MAGIC):
            raise MupkitError(f"{index} is cut off, or is not an index of the mmap kind.")
        _, version, code, count, documents = _INDEX_HEADER.unpack(header)
        if version != 1 or code not in _INDEX_TYPES:
            raise MupkitError(f"{index} has an unknown version ({version}) or token type ({code}).")
        if not count or index.stat().st_size < len(header) + 12 * count + 8 * documents:
            raise MupkitError(f"{index} is empty or cut off.")
        file.seek(len(header) + 4 * (count - 1))
        (last_length,) = struct.unpack("<i", file.read(4))
        file.seek(len(header) + 4 * count + 8 * (count - 1))
        (last_offset,) = struct.unpack("<q", file.read(8))
    dtype = _INDEX_TYPES[code]
    return TokenFile.of(data, dtype, length=last_offset // np.dtype(dtype).itemsize + last_length)


def _unindexed(path: Path) -> tuple[TokenFile, list[str]]:
    """Open a `.bin` as llm.c's if it has that header, or else as nanoGPT's, with a note."""
    with open(path, "rb") as file:
        magic, _, length = _LLMC_HEADER.unpack(file.read(1024).ljust(1024, b"\0"))
    if magic in _LLMC_TYPES:
        return TokenFile.of(path, _LLMC_TYPES[magic], _LLMC_HEADER.size, length), []
    tokens = TokenFile.of(path, "<u2")
    low, high = (int(tokens[: 1 << 16][half::2].max(initial=0)) for half in (0, 1))
    if 16 * high < low:  # every second number is the upper half of a wider token
        raise MupkitError(
            f"{path} has no .idx, and its tokens seem wider than nanoGPT's 16 bits. Put its .idx "
            "beside it, or save it with numpy.save."
        )
    return tokens, ["A .bin without an .idx is read as nanoGPT's 16-bit tokens."]


def _npy(path: Path) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise MupkitError(f"{path} is cut off, or not an array: {describe(error)}") from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise MupkitError(f"{path} must hold integers, row after row; it has {array.dtype}.")
    return TokenFile.of(path, array.dtype.str, array.offset, array.size)


def open_token_file(path: Path) -> tuple[TokenFile, list[str]]:
    """Return the tokens, and notes."""
    suffix, index = path.suffix.lower(), path.with_suffix(".idx")
    with reading(path):
        if suffix == ".npy":
            return _npy(path), []
        if suffix == ".idx":
            return _indexed(path.with_suffix(".bin"), path), []
        if suffix != ".bin":
            raise MupkitError(f"Decompress {path}: token files are read in place.")
        return (_indexed(path, index), []) if index.exists() else _unindexed(path)
