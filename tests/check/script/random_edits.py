"""Change a tree at random, and print what each change gave: `random_edits.py FOLDER...`.

A folder's name is the seed. The output must not depend on whether the overlay is there.
"""

import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a", "b", "d", "e", "d/a", "d/b", "d/e", "e/a", "e/d", "d/e/a", "link", "link/a", "d/../b"]


def write(path, mode, text, cut=False):
    with open(path, mode) as file:
        if cut:
            file.truncate(2)
        file.write(text)


def tree(folder="."):
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_symlink():
                yield entry.path, os.readlink(entry)
            elif entry.is_dir():
                yield entry.path, sorted(os.listdir(entry))
                yield from tree(entry.path)
            else:
                yield entry.path, Path(entry).read_text(), entry.stat().st_size


EDITS = {
    "write": lambda path, other, text: write(path, "w", text),
    "create": lambda path, other, text: write(path, "x", text),
    "update": lambda path, other, text: write(path, "r+", text),
    "cut a log": lambda path, other, text: write(path, "a", text, cut=True),
    "truncate": lambda path, other, text: os.truncate(path, 1),
    "remove": lambda path, other, text: Path(path).unlink(),
    "rmtree": lambda path, other, text: shutil.rmtree(path),
    "rmdir": lambda path, other, text: os.rmdir(path),
    "mkdir": lambda path, other, text: os.makedirs(path),
    "rename": lambda path, other, text: os.replace(path, other),
    "copy": lambda path, other, text: shutil.copy2(path, other),
    "symlink": lambda path, other, text: os.symlink(random.choice("abde"), path),
}

if __name__ == "__main__":
    for folder in [*map(os.path.abspath, sys.argv[1:])]:
        os.chdir(folder)
        random.seed(os.path.basename(folder))
        for step in range(30):
            name, paths = random.choice([*EDITS]), random.sample(NAMES, 2)
            try:
                EDITS[name](*paths, f"text {step}")
                print(os.path.basename(folder), name, paths, [*tree()])
            except OSError:
                print(os.path.basename(folder), name, paths, "fails")
