"""GPT-NeoX's and Megatron's `.bin`/`.idx` token files, memory-mapped."""

import struct
from pathlib import Path

import numpy as np

from mupkit.errors import MupkitError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def find_pair(path: Path) -> tuple[Path, Path] | None:
    """The two files, given either of them or their common prefix."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    pair = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    if not any(file.exists() for file in pair) or (prefix == path and path.is_file()):
        return None
    for file in pair:
        if not file.is_file():
            raise MupkitError(f"{file} is missing; token files come as a .bin and an .idx.")
    return pair


def read_pair(data: Path, index: Path) -> np.ndarray:
    """All tokens, in order. Only the index's header and its last entry are read."""
    with open(index, "rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise MupkitError(f"{index} is cut off, or is not an index of the mmap kind.")
        _, version, code, count, documents = _HEADER.unpack(header)
        if version != 1 or code not in _TYPES:
            raise MupkitError(f"{index} has an unknown version ({version}) or token type ({code}).")
        if not count or index.stat().st_size < _HEADER.size + 12 * count + 8 * documents:
            raise MupkitError(f"{index} is empty or cut off.")
        file.seek(_HEADER.size + 4 * (count - 1))
        (last_length,) = struct.unpack("<i", file.read(4))
        file.seek(_HEADER.size + 4 * count + 8 * (count - 1))
        (last_offset,) = struct.unpack("<q", file.read(8))
    dtype = np.dtype(_TYPES[code])
    expected, size = last_offset + last_length * dtype.itemsize, data.stat().st_size
    if size != expected or not size or size % dtype.itemsize:
        raise MupkitError(f"{data} has {size} bytes, its index says {expected}: is it cut off?")
    return np.memmap(data, dtype=dtype, mode="r")
