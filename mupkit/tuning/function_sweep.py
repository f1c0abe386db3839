"""`mupkit.sweep`: tune the user's own training function."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import distributed as dist

from mupkit.engines import world
from mupkit.errors import MupkitError, MupkitWarning
from mupkit.tuning.arguments import as_design, read_arguments, read_objects
from mupkit.tuning.places import HERE, on_executor
from mupkit.tuning.session import open_sweep
from mupkit.tuning.stages import Findings
from mupkit.tuning.sweep_result import SweepResult
from mupkit.tuning.user_function import UserFunction
from mupkit.util import files
from mupkit.util.limits import RETRIES
from mupkit.util.runs import Ranks


def _ranks() -> Ranks:
    if world.launched() and world.size() > 1 and not dist.is_initialized():
        raise MupkitError("Call torch.distributed.init_process_group before mupkit.sweep.")
    return world.ranks()


def _run(
    source: UserFunction, out: files.PathLike | None, resume: bool, executor: Any, retries: int
) -> Findings:
    """Run the sweep in `out`, or else in a folder that lasts only as long as the sweep."""
    ranks, place = _ranks(), HERE if executor is None else on_executor(executor)
    if ranks.count > 1 and executor is not None:
        raise MupkitError("In a process group every rank runs every trial, so give no executor.")
    with ExitStack() as stack:
        path = Path(out or ranks.gather(stack.enter_context(tempfile.TemporaryDirectory()))[0])
        opened = stack.enter_context(open_sweep(source, path, ranks, resume=resume))
        found = opened.run(place, retries)
        if out and ranks.rank == 0:
            opened.write_results(found)
        ranks.gather(None)
    return found


def sweep(
    train: Callable[..., Any],
    widths: Iterable[int],
    space: Mapping[str, Iterable[Any]] | None = None,
    *,
    out: files.PathLike | None = None,
    resume: bool = False,
    executor: Any = None,
    retries: int = RETRIES,
    seeds: int = 1,
    depths: Iterable[int] = (),
    base_width: int | None = None,
    search: int = 0,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    budget: int | None = None,
    start: Mapping[str, float] | None = None,
    confirm: int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    vary_batch: Iterable[int] = (),
    vary_steps: Iterable[int] = (),
) -> SweepResult:
    """Train each point of a grid at each width, and fit the optimum between the points.

    Args:
        train: Returns a validation loss, which is NaN or infinite if the run diverged. It gets
            `width` and each setting by keyword, and `seed` if it takes one. If it takes `report`,
            it may call `report(step, loss)` a few times, which ends a search's hopeless trial.
            In a process group, every rank runs every trial.
        widths: Settings are tuned at the narrowest. The others show whether they transfer.
        space: The values of each setting. Floats are fitted; anything else is chosen from.
        out: A folder for the results, among them `sweep.html` for a browser.
        resume: Keep every trial that `out` holds, and run the missing ones, as of a larger grid.
            You vouch that `train`, and all that it depends on, is unchanged.
        executor: Any `concurrent.futures.Executor`, or submitit's, on which to run the trials.
            Without one they run in this process, one at a time.
        retries: How often a trial that fails on the executor is tried again.
        seeds: The number of seeds at each point. More give narrower intervals.
        depths: Vary `depth`, at one width.
        base_width: The one that `train` gives `parametrize`, if it is not the narrowest.
        search: The number of Optuna trials over `space` and `ranges` together.
        ranges: (low, high) for each setting that has no list. With a search, only the search varies
            them. Without, the sweep chooses few values, and goes beyond an end if the losses do.
        budget: The most trials for which it chooses them. The default is a full grid's number.
        start: A searched range's value on the grid. The default is its middle.
        confirm: The number of fresh seeds on which the best settings are trained again, at two
            sizes. The default is 2 after a search, and otherwise 0.
        batch_size, steps: Those of a trial, which `mupkit transfer` compares with the target's.
        vary_batch, vary_steps: Others, from which to fit the exponents of `lr` and `weight_decay`.
            `train` then gets `steps`, and with `vary_batch` also `batch_size`.

    Returns:
        A `SweepResult`. Each reason to doubt it is also issued as a `MupkitWarning`.

    Raises:
        MupkitError: If an argument is wrong, or `out` holds another sweep, or holds trials and
            `resume` is false, or the first trials all fail on the executor. Without one, what
            `train` raises passes through. The finished trials stay.

    Example:
        >>> import math, mupkit
        >>> def train(width, lr, seed):
        ...     return 1 / width + math.log2(lr / 0.003) ** 2
        >>> mupkit.sweep(train, [128, 1024], {"lr": [0.001, 0.002, 0.004, 0.008]}).best
        {'lr': 0.003}
    """
    arguments = read_arguments(
        space={} if space is None else space,
        ranges=ranges or {},
        start=start or {},
        widths=widths,
        depths=depths,
        seeds=seeds,
        budget=budget,
        retries=retries,
        search=search,
        confirm=confirm,
        vary_batch=vary_batch,
        vary_steps=vary_steps,
        batch_size=batch_size,
        steps=steps,
        base_width=base_width,
    )
    objects = read_objects(arguments.space)
    ranged = arguments.ranges.keys()
    design = as_design(
        arguments, objects, lambda name: f"{'ranges' if name in ranged else 'space'}[{name!r}]"
    )
    if resume and not out:
        raise MupkitError("resume=True needs `out`, the folder that holds the trials.")
    source = UserFunction(train, design, objects, arguments.base_width)
    result = SweepResult(_run(source, out, resume, executor, arguments.retries), objects)
    for text in result.warnings:
        warnings.warn(f"In this sweep, {text}", MupkitWarning, stacklevel=2)
    return result
