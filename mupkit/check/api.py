"""The coordinate check."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mupkit import limits
from mupkit.check.arguments import (
    distinct,
    one_optimizer,
    positive,
    seed_list,
    take_batches,
)
from mupkit.check.judge import INTERRUPTED, judge
from mupkit.check.loop import Loop
from mupkit.check.observe.schedule import MakeScheduler
from mupkit.check.records import Axis
from mupkit.check.report import Report
from mupkit.engines.batches import Loss, default_loss
from mupkit.engines.local import Engine
from mupkit.errors import MupkitError, diagnosing
from mupkit.trace.state import forked_rng, preserve_environment


def _sizes(values: Any, what: str, least: int) -> list[int]:
    return sorted(positive(size, f"Each of {what}") for size in distinct(values, what, least))


def coord_check(
    build: Callable[..., nn.Module],
    widths: Sequence[int],
    *,
    data: Iterable[Any],
    optimizer: Callable[[nn.Module], Optimizer | Sequence[Optimizer]],
    loss: Loss | None = None,
    scheduler: MakeScheduler | None = None,
    steps: int = 4,
    seeds: int | Sequence[int] = 3,
    depths: Sequence[int] | None = None,
    schedule_steps: int | None = None,
    engine: Engine | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Train briefly at several widths, and say whether the model is in muP, and if not, why.

    Args:
        build: width -> model, in any parametrization, made by anyone.
        widths: Two or more. The further apart, the sharper the verdict.
        data: Any iterable of batches. Every width sees the same ones.
        optimizer: model -> the optimizer that the real run uses, or a list of them.
        loss: (model, batch) -> scalar. The default takes (x, y) pairs and Hugging Face dicts.
        scheduler: optimizer -> the real run's scheduler. Its whole schedule is audited.
        steps: Forward passes to record; t = 1 is the initialization.
        seeds: How many, or which; a repeated one counts once. Each seeds Python, NumPy and torch.
        depths: Check across depth instead, at the one width given, with build(width, depth).
        schedule_steps: The schedule's length, if the scheduler does not state it.
        engine: One of `mupkit.engines`, to run under DeepSpeed, DDP or FSDP2.
        progress: Called with the width (or depth) and the seed of each finished run.

    Returns:
        The report. Python's, NumPy's and torch's random streams, and the environment, are left as
        they were.

    Raises:
        MupkitError: If an argument is wrong, or the optimizer is one that cannot be judged.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(4, 64, 8)]
        >>> in_mup = lambda w: mupkit.parametrize(build, w, base_width=32)
        >>> adamw = lambda model: mupkit.make_optimizer(model, "adamw")
        >>> mupkit.coord_check(in_mup, [32, 64, 128, 256], data=batches, optimizer=adamw).verdict
        'pass'
    """
    by_depth = depths is not None and (not isinstance(depths, Sized) or len(depths) > 0)
    axis: Axis = "depth" if by_depth else "width"
    widths = _sizes(widths, "widths", 1 if by_depth else 2)
    if by_depth and len(widths) > 1:
        raise MupkitError(f"A check across depths takes one width, not {widths}.")
    steps = limits.at_most(limits.CHECK_STEPS, positive(steps, "steps"), "steps")
    if schedule_steps is not None:
        schedule_steps = positive(schedule_steps, "schedule_steps")
        limits.at_most(limits.STEPS, schedule_steps, "schedule_steps")
    seeds = seed_list(seeds)
    with preserve_environment(), forked_rng(), torch.enable_grad(), diagnosing():
        loop = Loop(
            build=(lambda depth: build(widths[0], depth)) if by_depth else build,
            axis=axis,
            width=widths[0],
            sizes=_sizes(depths, "depths", 2) if by_depth else widths,
            seeds=seeds,
            batches=take_batches(data, steps),
            loss=loss or default_loss,
            optimizer=one_optimizer(optimizer),
            scheduler=scheduler,
            schedule_steps=schedule_steps,
            engine=engine or Engine(),
            progress=progress or (lambda size, seed: None),
        )
        records, too_big, interrupted = loop.run()
    unfinished = [f"{axis.title()} {size} ran out of memory. Leave it out." for size in too_big]
    if interrupted:
        unfinished.append(INTERRUPTED.format(axis))
    settings = {
        "widths": widths,
        "depths": loop.sizes if by_depth else None,
        "steps": steps,
        "seeds": loop.seeds,
        "engine": loop.engine.describe(),
        "interrupted": interrupted,
    }
    return judge(records, axis, settings, unfinished)
