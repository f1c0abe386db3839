"""Follow a page of the manual as a reader would: `python scripts/walk_page.py docs/tutorial.md`.

It works in the current folder, with the mupkit that is installed beside this Python, and needs no
other package. It fails unless each block ends and prints as the page says.
"""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"((?:--[\w-]+=)?)(\d+(?:\.\d+)?),?")
SCRIPT_LINK = re.compile(r"\]\(([^):]+\.py)\)")
FAILURE = re.compile(r"Verdict: fail|Error:")
PROGRAMS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}


class PageError(Exception):
    """A block did not do what the page says."""


def blocks(page: Path, *languages: str) -> list[tuple[str, str]]:
    """Return the language and the text of each such block, in order."""
    return [block for block in BLOCK.findall(page.read_text("utf-8")) if block[0] in languages]


def _is_like(shown: str, word: str) -> bool:
    """A number may be off by a fifth, since it comes from training."""
    stated, real = NUMBER.fullmatch(shown), NUMBER.fullmatch(word)
    if stated and real:
        return stated[1] == real[1] and math.isclose(float(stated[2]), float(real[2]), rel_tol=0.2)
    return shown == word


def shows(shown: str, output: str) -> bool:
    """Whether the output holds the shown words in order, where `...` stands for any words."""
    words = output.split()
    for passage in map(str.split, shown.split("...")):
        for end in range(len(passage), len(words) + 1):
            if all(map(_is_like, passage, words[end - len(passage) : end])):
                words = words[end:]
                break
        else:
            return False
    return True


def run_block(language: str, code: str, shown: str) -> None:
    """Run a block. Its status must be 1 if the page shows a failure, and otherwise 0."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        [*PROGRAMS[language], code],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=600,
    )
    status = 1 if FAILURE.search(shown) else 0
    if result.returncode != status or not shows(shown, result.stdout):
        raise PageError(
            f"{code}\nshould end with status {status}, and print\n\n{shown}\n"
            f"It ended with status {result.returncode}, and printed\n\n{result.stdout}"
        )


def walk(page: Path) -> None:
    """Save the scripts that the page links to, and run its blocks."""
    found = blocks(page, *PROGRAMS, "text")
    if not any(language in PROGRAMS for language, _ in found):
        raise PageError(f"{page} has no block to run.")
    for link in SCRIPT_LINK.findall(page.read_text("utf-8")):
        shutil.copy(page.parent / link, ".")
    for (language, code), (following, text) in zip(found, [*found[1:], ("", "")], strict=True):
        if language in PROGRAMS:
            run_block(language, code, shown=text if following == "text" else "")


if __name__ == "__main__":
    try:
        walk(Path(sys.argv[1]))
    except PageError as error:
        sys.exit(str(error))
