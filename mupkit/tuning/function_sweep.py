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
from mupkit.tuning import function_arguments as arguments
from mupkit.tuning.design import CONFIRMING_SEEDS, Design, Grid
from mupkit.tuning.page import as_page
from mupkit.tuning.picture import as_png
from mupkit.tuning.result import SweepResult, as_tuned
from mupkit.tuning.runner import FolderRunner
from mupkit.tuning.stages import run_stages
from mupkit.tuning.sweep_folder import PAGE, SweepFolder
from mupkit.tuning.user_function import UserFunction
from mupkit.util import files, limits, runs


def _ranks() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if world.launched() and world.size() > 1:
        raise MupkitError("Call torch.distributed.init_process_group before mupkit.sweep.")
    return 0, 1


def _identity(function: UserFunction, base_width: int) -> runs.Identity:
    design = function.design
    return {
        "function": getattr(function.train, "__name__", "the function"),
        "base_width": base_width,
        "ranges": design.ranges,
        "start": design.defaults,
        "batch_size": design.batch_size,
        "steps": design.steps,
    }


def _run(
    function: UserFunction, base_width: int | None, out: files.PathLike | None, resume: bool
) -> SweepResult:
    rank, ranks = _ranks()
    with ExitStack() as stack:
        path = Path(out or world.gather(stack.enter_context(tempfile.TemporaryDirectory()))[0])
        stack.enter_context(runs.holding(path, rank, world.gather))
        folder, grid = SweepFolder(path), function.design.grid
        base_width = base_width or folder.base_width or grid.widths[0]
        folder.claim(_identity(function, base_width), grid, rank, resume=resume)
        runner = FolderRunner(folder, function, rank=rank, ranks=ranks, together=True)
        found = run_stages(function.design, runner)
        result = SweepResult(found, function.objects)
        if out and rank == 0:
            contents = {"trials.csv": files.to_csv(result.frame), "sweep.png": as_png(found)}
            contents[PAGE] = as_page(found, folder.next_commands())
            if found.best:
                contents["tuned.json"] = as_tuned(found, base_width).to_json()
            folder.write_summary(contents)
        world.gather(None)
    return result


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
        seeds: The number of seeds at each point. From two on, the intervals come from their noise.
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
        >>> mupkit.sweep(train, widths=[128, 256], space={"lr": [0.001, 0.004, 0.016]}).best
        {'lr': 0.003}
    """
    if not isinstance(space, Mapping) or not (space or ranges):
        raise MupkitError('space must map each setting to its values, as {"lr": [0.01, 0.02]}.')
    objects = {name: arguments.read_values(f"space[{name!r}]", space[name]) for name in space}
    ends = {
        name: arguments.read_range(f"ranges[{name!r}]", r) for name, r in (ranges or {}).items()
    }
    if confirm is None:
        confirm = CONFIRMING_SEEDS if search else 0
    grid = Grid(
        widths=arguments.counts("widths", widths),
        depths=arguments.counts("depths", depths),
        space={name: [*values] for name, values in objects.items()},
        seeds=limits.at_most(limits.SEEDS, arguments.count("seeds", seeds), "seeds"),
        control=False,
        search=limits.at_most(limits.SEARCH_TRIALS, arguments.count("search", search, 0), "search"),
        confirm=limits.at_most(limits.SEEDS, arguments.count("confirm", confirm, 0), "confirm"),
        vary_batch=arguments.counts("vary_batch", vary_batch),
        vary_steps=arguments.counts("vary_steps", vary_steps),
    )
    design = Design(
        grid=grid,
        defaults=arguments.starting_point(ends, start or {}),
        ranges=ends,
        batch_size=None if batch_size is None else arguments.count("batch_size", batch_size),
        steps=None if steps is None else arguments.count("steps", steps),
        argument=lambda name: f"ranges[{name!r}]" if name in ends else f"space[{name!r}]",
    )
    arguments.require_consistent(design)
    if resume and not out:
        raise MupkitError("resume=True needs `out`, the folder that holds the trials.")
    if search:
        require("optuna", "search")
    function = UserFunction(train, design, objects)
    base = None if base_width is None else arguments.count("base_width", base_width)
    result = _run(function, base, out, resume)
    for text in result.warnings:
        warnings.warn(f"In this sweep, {text}", MupkitWarning, stacklevel=2)
    return result
