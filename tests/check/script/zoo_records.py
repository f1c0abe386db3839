"""Record cases of the zoo with nothing but torch: `zoo_records.py CASES.pickle FOLDER`."""

import pickle
import sys
from pathlib import Path

import torch
from torch.nn import functional as F

import mupkit
from zoo.models import optimizer_for

WIDTHS = (32, 256)


def train(model, batches):
    optimizer = optimizer_for(model)
    for x, y in batches:
        logits = model(torch.tensor(x))
        F.cross_entropy(logits.flatten(0, -2), torch.tensor(y).flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    cases, folder = map(Path, sys.argv[1:])
    for index, (architecture, dials, batches) in enumerate(pickle.loads(cases.read_bytes())):
        for width in WIDTHS:
            torch.manual_seed(0)
            with mupkit.observe(folder / str(index), width=width):
                train(architecture(width, dials), batches)
