"""Tell GPT-NeoX's files from a Hugging Face config, and read them as a target."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mupkit.errors import MupkitError
from mupkit.transfer.hf_target import read_huggingface
from mupkit.transfer.neox_target import read_neox_target
from mupkit.transfer.target import Given, Target
from mupkit.util.files import PathLike, read_text
from mupkit.util.yaml_file import MAX_CHARACTERS, read_mapping


@dataclass(frozen=True)
class _Piped:
    """A pipe can be read only once. This opens as its copy, and messages show its own name."""

    name: str
    copy: Path

    def __fspath__(self) -> str:
        return str(self.copy)

    def __str__(self) -> str:
        return self.name


def _rereadable(name: str, copy: Path, encoding: str | None) -> PathLike:
    if not Path(name).exists() or Path(name).is_file() or Path(name).is_dir():
        return name
    copy.write_text(read_text(name, encoding, limit=MAX_CHARACTERS), encoding="utf-8")
    return _Piped(name, copy)


def _huggingface_name(path: PathLike, encoding: str | None) -> str | None:
    if str(path).startswith("hf:") and not os.path.exists(path):
        return str(path).removeprefix("hf:")
    if os.path.isdir(path) or "model_type" in read_mapping(path, encoding=encoding):
        # With a folder in front, a name such as "llama" is not taken for a model type.
        return os.path.join(os.curdir, path)
    return None


def read_target(names: Sequence[str], given: Given, encoding: str | None = None) -> Target:
    with tempfile.TemporaryDirectory() as folder:
        paths = [_rereadable(n, Path(folder, f"{i}.json"), encoding) for i, n in enumerate(names)]
        found = [name for path in paths if (name := _huggingface_name(path, encoding))]
        if not found:
            return read_neox_target(paths, given, encoding)
        if len(paths) > 1:
            raise MupkitError(f"{found[0]} is a Hugging Face config, and merges with no other.")
        return read_huggingface(found[0], given)
