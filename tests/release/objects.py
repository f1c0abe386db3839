"""Models and optimizers as 50a1d88 stored them, with the logits of their next step.

With that release installed, `write` makes them.
"""

import contextlib
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import mupkit
from tests.release import models


class Counted(models.Encoder):
    """It has a method that the release stood in for."""

    def num_parameters(self):
        return sum(parameter.numel() for parameter in self.parameters())


def start(fold):
    """A model and its optimizer, which was made while a layer was frozen."""
    torch.manual_seed(0)
    model = mupkit.parametrize(Counted, 8, 4, output_mult=3.0, fold=fold)
    model.layer.linear1.requires_grad_(False)
    optimizer = mupkit.make_optimizer(model, "adamw", 0.05, weight_decay=0.5, eps=1e-3)
    return model.requires_grad_(True), optimizer


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def scheduled_step(model, optimizer):
    for group in optimizer.param_groups:
        group |= {"lr": 0.03, "weight_decay": 0.5 * group["wd_mult"]}
    return models.step(model, optimizer)


def write(folder):
    Path(folder).mkdir(parents=True)
    with contextlib.chdir(folder):
        for name, fold in (("hooked", False), ("folded", True)):
            model, optimizer = start(fold)
            models.step(model, optimizer)
            optimizer.zero_grad()
            torch.save((model, optimizer), f"{name}.pt")
            torch.save((model.state_dict(), optimizer.state_dict()), f"{name}_state.pt")
            if not fold:
                dcp.save(state_of(model, optimizer), checkpoint_id="distributed")
            torch.save(scheduled_step(model, optimizer), f"{name}_logits.pt")
