"""Train over learning rates and sizes, under muP and its control, and write what was found."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from mupkit import files
from mupkit.engines import Engine, world
from mupkit.errors import MupkitError, require
from mupkit.experiment import runs, unused
from mupkit.experiment.config import RunConfig
from mupkit.experiment.data import TrainingData, load_training_data
from mupkit.experiment.recipe import Recipe
from mupkit.experiment.search import propose
from mupkit.experiment.summary import Outcome, SweepSummary, as_frame, draw, summarize
from mupkit.experiment.sweep_folder import SweepFolder, default_folder
from mupkit.experiment.train import Progress
from mupkit.experiment.transfer import target_config, winner
from mupkit.experiment.trials import Grid, run_trial
from mupkit.scaling.rules import OPTIMIZERS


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


@dataclass(frozen=True)
class Sweep:
    """Every rank calls `run`, and rank 0 then calls `conclude`."""

    recipe: Recipe
    data: TrainingData
    grid: Grid
    folder: SweepFolder
    target_width: int
    rank: int
    ranks: int
    notes: list[str]

    @property
    def axis(self) -> str:
        return "depth" if self.grid.depths else "width"

    def run(self, progress: Progress) -> None:
        """Run this rank's part of the trials that have no result yet."""
        folder, mine = self.folder, slice(self.rank, None, self.ranks)
        trials, searched = self.grid.trials(), self.grid.search_keys()
        pending = world.gather([t for t in trials if not folder.has(t.key)])[0][mine]
        numbers = [n for n in range(self.grid.search)[mine] if not folder.has(searched[n])]
        proposals = (
            propose(trials[0], n, folder.results(searched), self.grid.lrs) for n in numbers
        )
        engine = Engine(device=world.local_device(), clip=self.recipe.config.gradient_clipping)
        with progress(len(pending) + len(numbers), 0) as advance:
            for trial in chain(pending, proposals):
                result = run_trial(trial, self.recipe, self.data, engine, self.rank)
                folder.add(result)
                size = getattr(trial, self.axis)
                advance(f"{trial.parametrization}, {self.axis} {size}, loss {result.loss:.3f}")
        world.gather(None)

    def conclude(self) -> tuple[dict[str, Outcome], Path | None]:
        """Write the results. Return them, and the target's config if a learning rate was found."""
        folder, keys, grid = self.folder, self.grid.all_keys(), self.grid.trials()
        results = folder.results(keys)
        if len(results) < len(keys):
            raise MupkitError(
                f"Trials are missing from {folder.path}: every rank must see that folder."
            )
        trials = as_frame(results)
        on_grid = trials[trials["search"].isna()]
        outcomes = {
            name: summarize(on_grid[on_grid["parametrization"] == name], self.axis)
            for name in ("sp", "mup")
        }
        draw(on_grid, outcomes, self.axis).savefig(picture := io.BytesIO(), format="png")
        contents = {
            "trials.csv": files.to_csv(trials),
            "sweep.png": picture.getvalue(),
            "summary.json": SweepSummary(**outcomes).to_json(),
        }
        best = next(iter(outcomes["mup"].optima.values()))
        if math.isfinite(best.loss):
            recipe = winner(results, grid[0], best.lr).apply_to(self.recipe)
            contents["target.yml"] = target_config(recipe, self.target_width, grid[-1].depth)
        folder.write_summary(contents)
        return outcomes, folder.path / "target.yml" if "target.yml" in contents else None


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
    target_width: int | None = None,
    out: str | None = None,
) -> Iterator[Sweep]:
    """Refuse bad input, and hold the sweep's folder for the length of the block."""
    if search:
        require("optuna", "search")
    if depths and len(widths) > 1:
        raise MupkitError("--depths takes one width; sweep the widths in a run of their own.")
    lrs_are_given = bool(lrs)
    lrs = lrs or [2.0 ** (OPTIMIZERS[config.optimizer_name].lowest_octave + i) for i in range(8)]
    grid = Grid(widths=[*widths], depths=[*depths], lrs=[*lrs], seeds=seeds, search=search)
    grid.require_within_limit()  # before a corpus is tokenized
    config = _shortened(config.updated(num_layers=depths[0]) if depths else config, steps)
    data = load_training_data(config, min(widths, default=None), config.train_batch_size or 8)
    model, notes = data.model, data.notes + unused.in_sweep(config)
    widths = widths or (model.suitable_widths()[:1] if depths else model.suitable_widths(32))
    grid = grid.model_copy(update={"widths": [*widths]})
    grid.require_within_limit()
    stated_width = model.width if config.neox.sources else None
    target_width = target_width or max(widths[-1], stated_width or 0)
    model.require([*widths, target_width])

    stored_base = SweepFolder(Path(out)).base_width if out else None
    stated_base = config.base_width()[0]
    base = stated_base or stored_base or widths[0]
    if base != widths[0] and not stated_base:
        notes.append(f"The base width stays {base}, as in the stored trials.")
    recipe = Recipe(model, data.config, base, min(depths, default=None))
    recipe = recipe.with_own_lr()
    if recipe.config.mupkit_optimizer and not lrs_are_given:
        lrs = [2.0 ** (round(math.log2(recipe.config.lr)) + i) for i in range(-4, 4)]
        grid = grid.model_copy(update={"lrs": lrs})
    recipe.require_memory(widths[-1], max(depths, default=None))
    identity = data.identity(base)
    rank, ranks = world.join() if world.launched() else (0, 1)
    path = Path(out) if out else world.gather(default_folder(identity, grid))[0]
    with runs.holding(path, rank):
        if stored := SweepFolder(path).stored:
            recipe, changes, size_notes = recipe.continuing(stored.settings)
            identity, notes = identity | changes, notes + size_notes
        notes += recipe.notes([*widths, target_width], clips=bool(config.gradient_clipping))
        if rank == 0:
            notes += SweepFolder(path).prepare(identity, grid, borrow=out is None)
        world.gather(None)
        yield Sweep(recipe, data, grid, SweepFolder(path), target_width, rank, ranks, notes)
