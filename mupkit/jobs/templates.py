"""Config files with placeholders, of which each run gets a filled copy."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path, PurePath

from mupkit.errors import MupkitError
from mupkit.jobs.placeholders import NAMES, Values, fill, placeholders
from mupkit.util import files

_SHELL = re.compile(r"(ba|da|z|k)?sh")
_SHELL_SCRIPT = re.compile(r"#!\S*[/ ](env )?(ba|da|z|k)?sh\b")
_COMMAND_FLAG = re.compile(r"-[a-z]*c")


def _start_of_path(word: str, file: Path) -> int | None:
    """Return where a word names a file, as in `a.yml`, `--config=./a.yml` and `@a.yml`."""
    for start in (0, *(index + 1 for index, sign in enumerate(word) if sign in "=@")):
        with suppress(OSError, ValueError):
            if os.path.samefile(word[start:], file):
                return start
    return None


def _place_among_links(file: Path, folder: Path) -> Path:
    """Return a place for a file's copy, from which its neighbours are found as from the file.

    Configs include others by relative paths. These work as far up as the working folder.
    """
    top = Path.cwd() if file.is_relative_to(Path.cwd()) else file.parent
    for part in file.relative_to(top).parts:
        folder.mkdir()
        with suppress(OSError):
            for name in set(os.listdir(top)) - {part}:
                (folder / name).symlink_to(top / name)
        top, folder = top / part, folder / part
    return folder


@dataclass(frozen=True)
class Invocation:
    """A command's words, and the text of each file that it takes as a template."""

    words: Sequence[str]
    templates: Mapping[Path, str]

    @classmethod
    def read(
        cls,
        words: Sequence[str],
        paths: Sequence[str],
        encoding: str | None,
        names: Collection[str] = NAMES,
    ) -> "Invocation":
        if not words:
            raise MupkitError("Give the training command after --.")
        templates = {}
        for path in paths:
            text = files.read_text(path, encoding, newline="")
            if all(_start_of_path(word, Path(path)) is None for word in words):
                raise MupkitError(
                    f"The command does not name the template {path}, so there is no place for "
                    "the path of its copy. Give that path as an argument of its own."
                )
            if not placeholders([text], names):
                raise MupkitError(
                    f"The template {path} has no placeholder. Put {{width}} where its width is."
                )
            templates[Path(os.path.abspath(path))] = text
        return cls(words, templates)

    @property
    def texts(self) -> list[str]:
        return [*self.words, *self.templates.values()]

    @property
    def shell_code(self) -> list[str]:
        """Those of the texts that a shell of the user's own will read."""
        code = [
            text
            for path, text in self.templates.items()
            if path.suffix in (".sh", ".bash") or _SHELL_SCRIPT.match(text)
        ]
        if any(_SHELL.fullmatch(PurePath(word).name) for word in self.words):
            code += [word for flag, word in pairwise(self.words) if _COMMAND_FLAG.fullmatch(flag)]
        return code

    def filled(self, values: Values) -> "Invocation":
        """Fill in these values, and leave other placeholders."""
        templates = {}
        for file, text in self.templates.items():
            try:
                (templates[file],) = fill([text], values)
            except MupkitError as error:
                raise MupkitError(f"In {file.name}: {error}") from error
        return replace(self, words=fill(self.words, values), templates=templates)

    def write(self, folder: Path, values: Values) -> list[str]:
        """Write the templates' filled copies under a run's folder, and return the words to run."""
        filled = self.filled(values)
        words = list(filled.words)
        for index, (file, text) in enumerate(filled.templates.items()):
            with files.writing(folder):
                copy = _place_among_links(file, folder / f"template-{index}")
                copy.write_bytes(text.encode())
                copy.chmod(file.stat().st_mode)  # it may be the shell script itself
            for position, word in enumerate(self.words):
                if (start := _start_of_path(word, file)) is not None:
                    words[position] = word[:start] + str(copy)
        return words
