"""`mupkit.sweep`: tune the user's own training function."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import distributed as dist

from mupkit.engines import world
from mupkit.errors import MupkitError, MupkitWarning, require
from mupkit.tuning.function_arguments import as_design, read_arguments, read_objects
from mupkit.tuning.runner import open_sweep
from mupkit.tuning.stages import Findings
from mupkit.tuning.sweep_result import SweepResult
from mupkit.tuning.user_function import UserFunction
from mupkit.util import files
from mupkit.util.ranks import gather


def _ranks() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if world.launched() and world.size() > 1:
        raise MupkitError("Call torch.distributed.init_process_group before mupkit.sweep.")
    return 0, 1


def _run(source: UserFunction, out: files.PathLike | None, resume: bool) -> Findings:
    """Run the sweep in `out`, or else in a folder that lasts only as long as the sweep."""
    rank, ranks = _ranks()
    with ExitStack() as stack:
        path = Path(out or gather(stack.enter_context(tempfile.TemporaryDirectory()))[0])
        opened = stack.enter_context(open_sweep(source, path, rank, ranks, resume=resume))
        found = opened.run()
        if out and rank == 0:
            opened.write_results(found)
        gather(None)
    return found


def sweep(
    train: Callable[..., Any],
    widths: Iterable[int],
    space: Mapping[str, Iterable[Any]],
    *,
    out: files.PathLike | None = None,
    resume: bool = False,
    seeds: int = 1,
    depths: Iterable[int] = (),
    base_width: int | None = None,
    search: int = 0,
    ranges: Mapping[str, tuple[float, float]] | None = None,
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
        seeds: The number of seeds at each point. More give narrower intervals.
        depths: Vary `depth`, at one width.
        base_width: The one that `train` gives `parametrize`, if it is not the narrowest.
        search: The number of Optuna trials over `space` and `ranges` together.
        ranges: (low, high) for each setting that only the search varies.
        start: Their values on the grid. The default is the middle of the range.
        confirm: The number of fresh seeds on which the best settings are trained again, at two
            sizes. The default is 2 after a search, and otherwise 0.
        batch_size, steps: Those of a trial, which `mupkit transfer` compares with the target's.
        vary_batch, vary_steps: Others, from which to fit the exponents of `lr` and `weight_decay`.
            `train` then gets `steps`, and with `vary_batch` also `batch_size`.

    Returns:
        A `SweepResult`. Each reason to doubt it is also issued as a `MupkitWarning`.

    Raises:
        MupkitError: If an argument is wrong, or `out` holds another sweep, or holds trials and
            `resume` is false. What `train` raises passes through, and the finished trials stay.

    Example:
        >>> import math, mupkit
        >>> def train(width, lr, seed):
        ...     return 1 / width + math.log2(lr / 0.003) ** 2
        >>> mupkit.sweep(train, [128, 1024], {"lr": [0.001, 0.002, 0.004, 0.008]}).best
        {'lr': 0.003}
    """
    arguments = read_arguments(
        space=space,
        ranges=ranges or {},
        start=start or {},
        widths=widths,
        depths=depths,
        seeds=seeds,
        search=search,
        confirm=confirm,
        vary_batch=vary_batch,
        vary_steps=vary_steps,
        batch_size=batch_size,
        steps=steps,
        base_width=base_width,
    )
    objects = read_objects(arguments.space)
    design = as_design(arguments, objects)
    if resume and not out:
        raise MupkitError("resume=True needs `out`, the folder that holds the trials.")
    if search:
        require("optuna", "search")
    source = UserFunction(train, design, objects, arguments.base_width)
    result = SweepResult(_run(source, out, resume), objects)
    for text in result.warnings:
        warnings.warn(f"In this sweep, {text}", MupkitWarning, stacklevel=2)
    return result
