"""A training script for the zoo's models, with the habits of real loops.

python -m zoo.script "large eps" MLP --size 64 --seed 0 --habits clipping ema
"""

import argparse
import copy
from contextlib import nullcontext
from itertools import cycle

import torch
from torch.nn import functional as F

from zoo import cases, deep, models, plain

HABITS = (
    "accumulation", "clipping", "loss scaling", "autocast", "ema", "teacher", "evaluation",
    "careless evaluation", "several optimizers", "warm-up by hand", "closure", "compile",
    "loader workers",
)  # fmt: skip
USUAL = ("accumulation", "clipping", "loss scaling", "ema", "evaluation")


def set_up(name, architecture, size):
    """The model, its optimizer, its scheduler's maker and its batches."""
    if hasattr(models, architecture):
        dials, kind = (cases.FAULTS | cases.CORRECT)[name].dials, getattr(models, architecture)
        model = kind(size, dials)
        return model, models.optimizer_for(model), dials.scheduler, cases.batches(kind)
    dials = (deep.FAULTS | deep.CORRECT)[name].dials
    model = deep.build(getattr(deep, architecture), dials, 32, size)
    return model, deep.optimizer_for(dials, model), dials.scheduler, plain.labelled(64, 12)


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x).float().flatten(0, -2), y.flatten())


def train(model, optimizer, make_scheduler, batches, habits=(), steps=8):
    optimizers = [optimizer]
    if "several optimizers" in habits:
        optimizers = [type(optimizer)([group]) for group in optimizer.param_groups]
    schedulers = [make_scheduler(part) for part in optimizers if make_scheduler]
    peaks = [(group, group["lr"]) for part in optimizers for group in part.param_groups]
    # A dynamic loss scale settles elsewhere at each size.
    scale = 2.0 ** sum(p.numel() for p in model.parameters()).bit_length()
    scaler = torch.GradScaler("cpu", scale, enabled="loss scaling" in habits)
    ema, teacher = copy.deepcopy(model), copy.deepcopy(model)
    run = torch.compile(model, backend="eager") if "compile" in habits else model
    if "loader workers" in habits:
        batches = torch.utils.data.DataLoader(batches * steps, batch_size=None, num_workers=2)

    if "evaluation" in habits or "careless evaluation" in habits:
        with torch.set_grad_enabled("careless evaluation" in habits):
            for x, y in batches:
                cross_entropy(run.eval(), x, y).item()
        run.train()

    def backward(x, y):
        parts = 2 if "accumulation" in habits else 1
        for inputs, targets in zip(x.chunk(parts), y.chunk(parts), strict=True):
            with torch.autocast("cpu") if "autocast" in habits else nullcontext():
                loss = cross_entropy(run, inputs, targets)
                if "teacher" in habits:
                    loss = loss + 0.1 * F.mse_loss(run(inputs), teacher(inputs).detach())
            scaler.scale(loss / parts).backward()
        for part in optimizers:
            scaler.unscale_(part)
        if "clipping" in habits:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    for step, (x, y) in zip(range(steps), cycle(batches)):
        if "warm-up by hand" in habits:
            for group, peak in peaks:
                group["lr"] = peak * step / 2000
        if "closure" in habits:
            optimizer.step(lambda x=x, y=y: backward(x, y))
        else:
            backward(x, y)
            for part in optimizers:
                scaler.step(part)
            scaler.update()
        model.zero_grad()
        for scheduler in schedulers:
            if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                scheduler.step(1.0)
            else:
                scheduler.step()
        if "ema" in habits:
            for key, average in ema.state_dict().items():
                average.lerp_(model.state_dict()[key], 0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("case")
    parser.add_argument("architecture")
    parser.add_argument("--size", type=int, help="the width, or the depth for zoo.deep's cases")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--habits", nargs="*", choices=HABITS, default=USUAL)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    train(*set_up(args.case, args.architecture, args.size), args.habits)
