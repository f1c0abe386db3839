"""The files that a data path names: one file, a NeoX prefix, a folder or a glob."""

import glob
import os
from pathlib import Path

from mupkit.errors import MupkitError
from mupkit.util.files import reading

TOKEN_SUFFIXES = (".bin", ".idx", ".npy")
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
# What hubs, Spark, `datasets`, nanoGPT and NeoX leave beside a corpus.
_NOT_DATA = (
    "readme", "readme.*", "license", "license.*", "_success", "_*metadata", "*.crc",
    "dataset_info*.json", "meta.pkl", "*_indexmap_*.npy",
)  # fmt: skip


def kind_of(path: Path) -> str:
    """Return the suffix under any compression, in lower case."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _matches(path: str) -> list[Path]:
    """Return the files that a path names. A folder or a wildcard gives no hidden ones."""
    if not path:  # Path would take it for the working directory
        return []
    if Path(path).exists() and not Path(path).is_dir():
        return [Path(path)]
    if any(Path(path + end).exists() for end in (".bin", ".idx")):
        return [Path(f"{path}.idx")]
    folder = glob.escape(path) if Path(path).is_dir() else path
    names = {name for end in ("", "/**") for name in glob.glob(folder + end, recursive=True)}
    return sorted(Path(name) for name in names if os.path.lexists(name) and not os.path.isdir(name))


def exists(path: str) -> bool:
    return bool(_matches(path))


def find_shards(path: str) -> tuple[list[Path], list[str]]:
    """Return the files in order of name, and notes. A `.bin` stands for its `.idx` too."""
    with reading(path):
        shards = _matches(path)
    notes = []
    if not shards:
        raise MupkitError(f"Cannot read {path or 'an empty path'}: no file is there.")
    if len(shards) > 1:
        others = {s for s in shards if any(Path(s.name.lower()).match(p) for p in _NOT_DATA)}
        others |= {s.with_suffix(".idx") for s in shards if s.suffix == ".bin"}
        left_out = [s.name for s in shards if s in others and s.suffix != ".idx"]
        shards = [shard for shard in shards if shard not in others] or shards
        notes.append(f"{path} is read as {len(shards)} files, from {shards[0]} to {shards[-1]}.")
        if left_out:
            notes.append(f"Not read as data: {', '.join(left_out[:8])}.")
    for shard in shards:
        if shard.exists() and not shard.is_file():
            raise MupkitError(
                f"{shard} is a pipe or a device, which a resumed run or a second rank could not "
                "read again. Save the corpus in a file; it may be compressed."
            )
    if len({kind_of(shard) in TOKEN_SUFFIXES for shard in shards}) > 1:
        raise MupkitError(f"{path} holds both token files and text. Choose among them by a glob.")
    return shards, notes
