"""The user's code behind the files that 50a1d88 stored.

With that release installed, `python -m tests.release.own_code FOLDER` writes them.
"""

import contextlib
import math
import shlex
import shutil
import sys
from pathlib import Path

from torch import nn

import mupkit
from mupkit.cli.main import main

CORPUS = Path(__file__).resolve().parent / "572a90d/corpus.txt"
_COMMON = "--model tests.release.own_code:build --data corpus.txt --batch-size 2 --seq-length 8"
SWEEP = shlex.split(f"sweep {_COMMON} --widths 4 8 --lrs 0.01 --steps 4 --out model-sweep")
TRAIN = shlex.split(f"train {_COMMON} --width 4 --base-width 2 --lr-decay-style constant --out run")
SPACE = {"lr": [0.01, 0.02, 0.04]}


def build(width):
    return nn.Sequential(nn.Embedding(256, width), nn.Linear(width, 256))


def bowl(width, lr):
    return math.log(lr / 0.02) ** 2 + 1 / width


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    with contextlib.chdir(sys.argv[1]):
        shutil.copy(CORPUS, ".")
        mupkit.sweep(bowl, [4, 8], SPACE, out="function-sweep")
        assert main(SWEEP) == 0
        assert main([*TRAIN, "--steps", "4"]) == 0
        for pattern in ("corpus.txt", "*/*.png", "*/*.html", "*/model.pt"):
            for path in Path().glob(pattern):
                path.unlink()
