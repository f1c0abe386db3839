"""The coordinate check."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mupkit.check.arguments import (
    Batches,
    distinct,
    exponent,
    one_optimizer,
    seed_list,
)
from mupkit.check.budget import Effort, until_clear
from mupkit.check.defaults import SEEDS, STEPS, Default
from mupkit.check.judge import Judgement, judge
from mupkit.check.loop import Loop
from mupkit.check.observe.schedule_audit import MakeScheduler
from mupkit.check.report import Report
from mupkit.check.sizes import Grid, Size, require_widths
from mupkit.engines.batches import Loss, default_loss
from mupkit.engines.local import Engine
from mupkit.errors import diagnosing
from mupkit.trace.speedups import (
    Memo,
    caching_plans,
    collecting_new_objects_only,
    keeping_freed_memory,
    repeating_build,
)
from mupkit.trace.state import forked_rng, preserve_environment
from mupkit.util import limits
from mupkit.util.limits import positive


def _sizes(values: Any, what: str, least: int) -> list[int]:
    """Return the different sizes in rising order, or raise if there are under `least`."""
    return sorted(positive(size, f"Each of {what}") for size in distinct(values, what, least))


def coord_check(
    build: Callable[..., nn.Module],
    widths: Sequence[int],
    *,
    data: Iterable[Any],
    optimizer: Callable[[nn.Module], Optimizer | Sequence[Optimizer]],
    loss: Loss | None = None,
    scheduler: MakeScheduler | None = None,
    steps: int = STEPS,
    seeds: int | Sequence[int] = SEEDS,
    depths: Sequence[int] | None = None,
    schedule_steps: int | None = None,
    engine: Engine | None = None,
    progress: Callable[[int, int], None] | None = None,
    embedding_lr_exponent: float = 0.0,
    quick: bool = False,
    target_width: int | None = None,
) -> Report:
    """Train briefly at several widths, and say whether the model is in muP, and if not, why.

    Args:
        build: width -> model, in any parametrization, made by anyone.
        widths: Two or more. The further apart, the sharper the verdict.
        data: Any iterable of batches. Every width sees the same ones.
        optimizer: model -> the optimizer that the real run uses, or a list of them.
        loss: (model, batch) -> scalar. The default takes (x, y) pairs and Hugging Face dicts.
        scheduler: optimizer -> the real run's scheduler. Its whole schedule is audited.
        steps: Forward passes to record; t = 1 is the initialization. Left alone, they rise to 8
            if some layer has not moved yet.
        seeds: How many, or which; a repeated one counts once. Each seeds Python, NumPy and torch.
            Left alone, they rise to 9 while the evidence is too noisy.
        depths: Check across depth, with build(width, depth): as well as across several widths, or
            at the one width given.
        schedule_steps: The schedule's length, if the scheduler does not state it.
        engine: One of `mupkit.engines`, to run under DeepSpeed, DDP or FSDP2.
        progress: Called with the width (or depth) and the seed of each finished run.
        embedding_lr_exponent: Accept this power of the width on embeddings' learning rate, beside
            muP's 0. u-muP and nanochat choose -0.5.
        quick: Start from the three smallest sizes, one seed and three steps, and add the rest only
            while the verdict is unclear. The report says what was not run.
        target_width: The width that you will run. Adam's eps, lr times decay, attention logits and
            rounding to bf16 are projected to it, and each that bites there is a finding.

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
    widths = _sizes(widths, "widths", 1 if by_depth else 2)
    grid = Grid(widths, _sizes(depths, "depths", 2) if by_depth else [])
    if not isinstance(steps, Default):
        steps = limits.at_most(limits.CHECK_STEPS, positive(steps, "steps"), "steps")
    if schedule_steps is not None:
        schedule_steps = positive(schedule_steps, "schedule_steps")
        limits.at_most(limits.STEPS, schedule_steps, "schedule_steps")
    chosen = None if isinstance(seeds, Default) else seed_list(seeds)
    accepted = exponent(embedding_lr_exponent, "embedding_lr_exponent")
    if target_width is not None:
        target_width = positive(target_width, "target_width")
        limits.at_most(limits.TARGET_WIDTH, target_width, "target_width")
    require_widths(grid.axes, target_width)

    def finished(size: Size, seed: int) -> None:
        if progress:
            progress(getattr(size, grid.axes[0]), seed)

    memos: dict[Size, defaultdict[int, Memo]] = {size: defaultdict(dict) for size in grid.sizes}

    def build_at(size: Size) -> nn.Module:
        with repeating_build(memos[size]):
            return build(*size) if by_depth else build(size.width)

    loop = Loop(
        build=build_at,
        batches=Batches(data),
        loss=loss or default_loss,
        optimizer=one_optimizer(optimizer),
        scheduler=scheduler,
        schedule_steps=schedule_steps,
        engine=engine or Engine(),
        progress=finished,
    )

    def check(effort: Effort) -> Judgement:
        loop.batches.first(effort.steps)
        seeds = list(chosen or range(effort.seeds))[: effort.seeds]
        records, too_big, interrupted = loop.run(effort.grid, seeds, effort.steps)
        names = (size.describe(grid.axes).capitalize() for size in too_big)
        unfinished = [f"{name} ran out of memory. Leave it out." for name in names]
        settings = {
            "model": loop.model_name,
            "widths": list(effort.grid.widths),
            "depths": list(effort.grid.depths) or None,
            "steps": int(effort.steps),
            "seeds": seeds,
            "engine": loop.engine.describe(),
            "interrupted": interrupted,
            "embedding_lr_exponent": accepted,
            "target_width": target_width,
        }
        return judge(records, grid.axes, settings, unfinished)

    with (
        preserve_environment(),
        loop.engine.planning(),
        forked_rng(),
        torch.enable_grad(),
        diagnosing(),
        caching_plans(),
        collecting_new_objects_only(),
        keeping_freed_memory(),
    ):
        return until_clear(
            check, Effort(grid, len(chosen) if chosen else SEEDS, steps), quick=quick
        )
