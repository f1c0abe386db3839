"""What may be shown of a command: the program, flags' names, placeholders and numbers."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePath

from mupkit.jobs.placeholders import NAMES, pattern
from mupkit.jobs.templates import Invocation
from mupkit.util.redaction import MASK, without_credentials

_PATH = r"[\w./~+-]*"
_PYTHON = re.compile(rf"({_PATH}/)?python[\d.]*")
_PROGRAM = re.compile(rf"{_PATH}\.(py|sh)|({_PATH}/)?(torchrun|deepspeed|accelerate)")
_FLAG = re.compile(r"--|--[a-z][a-z\d_.-]*|-[A-Za-z]")
_SETTING = re.compile(r"[-+]{0,2}[A-Za-z_][\w.-]*")
_NUMBER = re.compile(r"[-+]?(\d{1,10}(\.\d{0,10})?|\.\d{1,10})([eE][-+]?\d{1,3})?")
_PIECE = re.compile(r"[\w-]{6,}")
"""A stretch of a word that is long enough to be a secret."""
_TOKEN = re.compile(r"""[^\s"']{6,}""")
_KEY = re.compile(
    r"""(?<![\w-])--[\w.-]+=?|^\s*(export )?[\w.-]+(:\s| *=)|["'][\w.-]+["']:""", re.M
)
"""In a config or a shell script, the name of a setting."""


def _value(text: str, names: Collection[str]) -> str:
    """Return a number as it is, and of anything else only the placeholders."""
    if _NUMBER.fullmatch(text):
        return text
    shown, end = "", 0
    for match in pattern(*names).finditer(text):
        shown += (MASK if match.start() > end else "") + match[0]
        end = match.end()
    return shown + (MASK if end < len(text) else "")


def _is_program(word: str, before: Sequence[str]) -> bool:
    is_module = len(before) > 1 and before[-1] == "-m" and _PYTHON.fullmatch(before[-2])
    if not before or is_module:
        return bool(re.fullmatch(_PATH, word))
    return bool(_PYTHON.fullmatch(word) or _PROGRAM.fullmatch(word))


def _word(word: str, before: Sequence[str], names: Collection[str]) -> str:
    if _is_program(word, before) or _FLAG.fullmatch(word):
        return word
    name, _, value = word.partition("=")
    # A flag's value may hold an = too, and a key in base64 ends in one or two.
    may_be_value = bool(before and _FLAG.fullmatch(before[-1])) or not value.strip("=")
    is_setting = _SETTING.fullmatch(name) and (not may_be_value or pattern(*names).search(value))
    if "=" in word and (_FLAG.fullmatch(name) or is_setting):
        return f"{name}={_value(value, names)}"
    return _value(word, names)


def shown_command(command: Sequence[str], names: Collection[str] = NAMES) -> list[str]:
    """Return the command, with all that could be a secret masked."""
    return [_word(word, command[:index], names) for index, word in enumerate(command)]


def program_of(shown: Sequence[str]) -> str:
    """Return the script or the module that a shown command runs, or else its first word."""
    programs = [word for index, word in enumerate(shown) if _is_program(word, shown[:index])]
    own = [word for word in programs if not _PYTHON.fullmatch(word)]
    return (own or shown)[-1 if own else 0]


class _Masker:
    """Masks these secrets in a text, the longest first, since one may hold another."""

    def __init__(self, secrets: Collection[str]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text


def path_scrubber(command: Sequence[str], paths: Collection[str]) -> Callable[[str], str]:
    """Return a function that takes the withheld words out of a path that a script built from them.

    A word that is itself one of `paths`, or the folder of one, is known to be a path.
    """
    known = {str(part) for path in map(PurePath, paths) for part in (path, *path.parents)}
    pieces: set[str] = set()
    for word, shown in zip(command, shown_command(command), strict=True):
        glob = os.path.realpath(pattern(*NAMES).sub("*", word.partition("=")[2] or word))
        if not any(fnmatchcase(path, glob) for path in known):
            pieces |= {piece for piece in _PIECE.findall(word) if piece not in shown}
    return _Masker(pieces)


def _masked_output(mask: _Masker, text: str) -> str:
    return mask(without_credentials(text))


def output_scrubber(command: Invocation, names: Collection[str]) -> Callable[[str], str]:
    """Return a function that takes the withheld words out of what a script prints.

    Scripts print their arguments and their configs. Numbers and existing paths stay.
    """
    values = [_KEY.sub(" ", text) for text in command.templates.values()]
    for word, shown in zip(command.words, shown_command(command.words, names), strict=True):
        if word != shown:
            values.append(word.removeprefix(shown.partition(MASK)[0]))
    secrets: set[str] = set()
    for value in values:
        for token in _TOKEN.findall(pattern(*names).sub(" ", value)):
            if not (_NUMBER.fullmatch(token.rstrip(",")) or os.path.exists(token)):
                secrets |= {token, *_PIECE.findall(token)}
    return partial(_masked_output, _Masker(secrets))
