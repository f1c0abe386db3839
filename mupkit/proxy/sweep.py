"""The command's sweep: a config's model under muP and its control, and the files it writes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mupkit.adapters.huggingface import is_model_type, load_config
from mupkit.engines import Engine, world
from mupkit.errors import MupkitError, require
from mupkit.proxy import unused_settings
from mupkit.proxy.config import RunConfig
from mupkit.proxy.memory import require_memory
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.sweep_files import SweepSummary, as_frame, of_command, summarize, target_config
from mupkit.proxy.sweep_trials import (
    as_trained,
    default_settings,
    published_starts,
    ranges_around,
    train_trial,
    with_settings,
)
from mupkit.proxy.train import Progress
from mupkit.proxy.training_data import TrainingData, load_training_data
from mupkit.scaling.plan.rules import OPTIMIZERS
from mupkit.trace.speedups import caching_plans, collecting_new_objects_only
from mupkit.tuning.design import CONFIRMING_SEEDS, Design, Grid
from mupkit.tuning.page import as_page
from mupkit.tuning.picture import as_png
from mupkit.tuning.runner import FolderRunner
from mupkit.tuning.stages import Findings, run_stages
from mupkit.tuning.sweep_folder import PAGE, SweepFolder, default_folder
from mupkit.tuning.trials import Size, TrialResult
from mupkit.tuning.workers import worker_count
from mupkit.util import files, limits, runs
from mupkit.util.fields import as_option


def _shortened(config: RunConfig, steps: int | None) -> RunConfig:
    """A file's length, batch and sequences are for the big run."""
    return config.updated(
        train_iters=steps or 150,
        lr_decay_iters=None,
        warmup=0.1,
        train_batch_size=config.overrides.get("train_batch_size", 8),
        gradient_accumulation_steps=1,
        seq_length=config.overrides.get("seq_length", 64),
    )


def _own_depth(config: RunConfig) -> int | None:
    """The depth in the user's config, whatever depth the trials were given."""
    if "num_layers" in config.neox.sources:
        return config.updated(num_layers=as_option(config.neox.values["num_layers"])).num_layers
    spec = config.mupkit_model or ""
    if spec.startswith("hf:") and not is_model_type(spec.removeprefix("hf:")):
        return int(load_config(spec.removeprefix("hf:")).num_hidden_layers)
    return None


def _design(recipe: Recipe, grid: Grid) -> Design:
    config = recipe.config
    starts = published_starts(recipe) if grid.search else []
    return Design(
        grid=grid,
        defaults=default_settings(config),
        ranges=ranges_around(config, starts) if grid.search else {},
        starts=starts,
        batch_size=config.train_batch_size,
        steps=config.train_iters,
        argument=lambda name: "--lrs" if name == "lr" else f"{name} in the config",
    )


@dataclass(frozen=True)
class Sweep:
    """Every rank calls `run`, and rank 0 then calls `conclude`."""

    recipe: Recipe
    data: TrainingData
    grid: Grid
    folder: SweepFolder
    identity: runs.Identity
    target: Size
    rank: int
    ranks: int
    workers: int
    notes: list[str]

    def run(self, progress: Progress) -> Findings:
        """Run this rank's part of the trials that have no result yet."""
        grid, clip = self.grid, self.recipe.config.gradient_clipping
        precision = self.identity["trial_precision"]
        engine = Engine(device=world.local_device(), precision=precision, clip=clip)
        train = partial(train_trial, self.recipe, self.data, engine)
        twin = partial(as_trained, self.recipe, engine)
        pending = sum(not self.folder.has(key) for key in grid.all_keys())
        with engine.planning():
            design = _design(self.recipe, grid)
        with (
            progress(math.ceil(pending / self.ranks), 0) as advance,
            caching_plans(),
            collecting_new_objects_only(),
        ):

            def show(result: TrialResult) -> None:
                loss = "pruned" if result.pruned else f"loss {result.loss:.3f}"
                size = f"{grid.axis} {getattr(result, grid.axis)}"
                advance(f"{result.parametrization}, {size}, {loss}")

            runner = FolderRunner(
                self.folder, train, show, self.rank, self.ranks, workers=self.workers, twin=twin
            )
            return run_stages(design, runner)

    def conclude(self, found: Findings) -> tuple[SweepSummary, Path | None]:
        """Write the results. Return them, and the target's config if any settings were found."""
        summary = SweepSummary(sp=summarize(found, "sp"), mup=summarize(found, "mup"))
        contents = {
            "trials.csv": files.to_csv(as_frame(found.grid + found.search)),
            "sweep.png": as_png(found),
            PAGE: as_page(found, self.folder.next_commands(self.target.width)),
            "summary.json": summary.to_json(),
        }
        if later := [r for stage, r in found.by_stage() if stage in ("confirm", "vary")]:
            contents["followups.csv"] = files.to_csv(as_frame(later))
        if found.best:
            recipe = with_settings(self.recipe, found.settings)
            depth = recipe.base_depth or recipe.model.depth
            if self.target.depth != depth:
                recipe = replace(recipe, base_depth=depth)
            contents["target.yml"] = target_config(recipe, self.target.width, self.target.depth)
            proxy = self.identity | {"padded_vocab_size": recipe.config.padded_vocab_size}
            contents["tuned.json"] = of_command(found, proxy, depth).to_json()
        self.folder.write_summary(contents)
        return summary, self.folder.path / "target.yml" if found.best else None


@contextmanager
def open_sweep(
    config: RunConfig,
    *,
    widths: Sequence[int] = (),
    depths: Sequence[int] = (),
    lrs: Sequence[float] | None = None,
    seeds: int = 1,
    steps: int | None = None,
    search: int = 0,
    confirm: int | None = None,
    vary_batch: Sequence[int] = (),
    vary_steps: Sequence[int] = (),
    precision: str = "fp32",
    target_width: int | None = None,
    target_depth: int | None = None,
    out: str | None = None,
    jobs: int | None = None,
    resume: bool = False,
) -> Iterator[Sweep]:
    """Refuse bad input, and hold the sweep's folder for the length of the block."""
    if search:
        require("optuna", "search")
    if depths and len(widths) > 1:
        raise MupkitError("--depths takes one width; sweep the widths in a run of their own.")
    lrs_are_given = bool(lrs)
    lrs = lrs or [2.0 ** (OPTIMIZERS[config.optimizer_name].lowest_octave + i) for i in range(8)]
    if confirm is None:
        confirm = CONFIRMING_SEEDS if search else 0
    grid = Grid(
        widths=[*widths],
        depths=[*depths],
        space={"lr": [*lrs]},
        seeds=seeds,
        search=search,
        confirm=confirm,
        vary_batch=[*vary_batch],
        vary_steps=[*vary_steps],
    )
    grid.require_within_limit()  # before a corpus is tokenized
    config = _shortened(config.updated(num_layers=depths[0]) if depths else config, steps)
    data = load_training_data(config, min(widths, default=None), config.train_batch_size or 8)
    model, notes = data.model, data.notes + unused_settings.in_sweep(config, precision)
    widths = widths or (model.suitable_widths()[:1] if depths else model.suitable_widths(32))
    grid = grid.model_copy(update={"widths": [*widths]})
    grid.require_within_limit()
    stated_width = model.width if config.neox.sources else None
    target_width = target_width or max(widths[-1], stated_width or 0)
    model.require([*widths, target_width])
    if target_depth and not model.depth:
        raise MupkitError("--target-depth needs a model that takes a depth. See --layers.")
    target_depth = target_depth or _own_depth(config) or max(depths, default=model.depth)
    limits.at_most(limits.LAYERS, target_depth or 0, "The config's number of layers")
    if not depths and target_depth != model.depth:
        notes.append(
            f"The trials have {model.depth} layers, and target.yml has {target_depth}, under the "
            "depth rule."
        )

    stored_base = SweepFolder(Path(out)).base_width if out else None
    stated_base = config.base_width()[0]
    base = stated_base or stored_base or widths[0]
    if base != widths[0] and not stated_base:
        notes.append(f"The base width stays {base}, as in the stored trials.")
    recipe = Recipe(model, data.config, base, min(depths, default=None))
    alone = Engine(device=world.local_device(), precision=precision)
    with alone.planning():
        recipe = recipe.with_own_lr()
    if recipe.config.mupkit_optimizer and not lrs_are_given:
        lrs = [2.0 ** (round(math.log2(recipe.config.lr)) + i) for i in range(-4, 4)]
        grid = grid.model_copy(update={"space": {"lr": lrs}})
    tokens = max([data.batches.rows, *vary_batch]) * data.batches.length
    needed = require_memory(recipe, alone, widths[-1], max(depths, default=None), tokens)
    workers = worker_count(jobs, needed.host if needed else math.inf)
    identity = data.identity(base) | {"trial_precision": precision}
    rank, ranks = world.join() if world.launched() else (0, 1)
    path = Path(out) if out else world.gather(default_folder(identity, grid))[0]
    with runs.holding(path, rank, world.gather):
        folder = SweepFolder(path)
        if stored := folder.stored:
            recipe, changes, size_notes = recipe.continuing(stored.settings, identity)
            identity, notes = identity | changes, notes + size_notes
        else:
            recipe.refuse_clipped_fold()
        notes += recipe.notes([*widths, target_width])
        notes += folder.claim(identity, grid, rank, resume=resume, borrow=out is None)
        target = Size(width=target_width, depth=target_depth)
        yield Sweep(recipe, data, grid, folder, identity, target, rank, ranks, workers, notes)
