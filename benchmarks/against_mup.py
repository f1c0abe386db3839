"""The check beside `mup`'s, on the GPU if there is one.

`python -m benchmarks.against_mup [ROUNDS [WIDTH ...]]`
"""

import sys
from functools import partial

import mup
import torch
from mup.coord_check import get_coord_data

from benchmarks.timing import isolated, median_and_range
from mupkit import coord_check, make_optimizer, parametrize
from mupkit.engines import Engine
from mupkit.engines.batches import default_loss, place
from mupkit.engines.world import local_device
from zoo.builtin import neox, text_batches
from zoo.with_mup import transformer_by_hand

WIDTHS = [128, 256, 512, 1024]
STEPS, SEEDS, LR = 4, 3, 2e-3


def with_mup(widths: list[int]) -> None:
    models = {width: partial(transformer_by_hand, width) for width in widths}
    data = [(x, y.flatten()) for x, y in text_batches()]
    on_gpu = local_device().type == "cuda"
    options = {"flatten_output": True, "show_progress": False, "cuda": on_gpu}
    get_coord_data(models, data, "adamw", lr=LR, nsteps=STEPS, nseeds=SEEDS, **options)


def with_mupkit(widths: list[int], *, patched: bool, quick: bool) -> None:
    """`patched` has `parametrize` inside `build`, as the README does."""
    if patched:
        build = partial(parametrize, neox(), base_width=widths[0])
        optimizer = partial(make_optimizer, lr=LR)
    else:
        build, optimizer = transformer_by_hand, lambda model: mup.MuAdamW(model.parameters(), lr=LR)
    options = {"steps": STEPS, "seeds": SEEDS, "engine": Engine(device=local_device())}
    data = text_batches()
    report = coord_check(build, widths, data=data, optimizer=optimizer, quick=quick, **options)
    assert report.verdict == "pass", report


def training_alone(widths: list[int]) -> None:
    """The least that any check must do: build each model, update it, and run it once more."""
    *batches, last = (place(batch, local_device()) for batch in text_batches())
    for width in widths * SEEDS:
        model = neox()(width).to(local_device())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for batch in batches:
            optimizer.zero_grad()
            default_loss(model, batch).backward()
            optimizer.step()
        with torch.no_grad():
            default_loss(model, last)


JOBS = {
    "mup": with_mup,
    "training alone": training_alone,
    "written for mup": partial(with_mupkit, patched=False, quick=False),
    "parametrize in build": partial(with_mupkit, patched=True, quick=False),
    "quick, written for mup": partial(with_mupkit, patched=False, quick=True),
    "quick, parametrize in build": partial(with_mupkit, patched=True, quick=True),
}


def main(count: int, widths: list[int]) -> None:
    """The machine's speed drifts, so the jobs take turns, and each round gives its own ratios."""
    rounds = [{name: isolated(job, widths) for name, job in JOBS.items()} for _ in range(count)]
    for name in JOBS:
        seconds = median_and_range(times[name][0] for times in rounds)
        ratio = median_and_range(times["mup"][0] / times[name][0] for times in rounds)
        peak = max(times[name][1] for times in rounds)
        print(f"{name}: {seconds} s; {ratio} times as fast as mup; {peak:.0f} MB")


if __name__ == "__main__":
    count, *widths = map(int, sys.argv[1:] or ["5"])
    main(count, widths or WIDTHS)
