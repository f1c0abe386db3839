"""Train over learning rates and sizes, under muP and its control, and write what was found."""

import io
import math
from collections.abc import Sequence
from itertools import chain, product
from pathlib import Path

from mupkit import files
from mupkit.engines import Engine, world
from mupkit.errors import MupkitError, require
from mupkit.experiment.checkpoints import output_folder
from mupkit.experiment.config import RunConfig
from mupkit.experiment.data import load_training_data
from mupkit.experiment.recipe import Recipe
from mupkit.experiment.search import propose
from mupkit.experiment.summary import Outcome, SweepSummary, draw, summarize
from mupkit.experiment.train import Progress
from mupkit.experiment.transfer import target_config, winner
from mupkit.experiment.trials import SweepFolder, Trial, run_trial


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


class Sweep:
    """Making one refuses bad input. Every rank then calls `run`, and rank 0 `conclude`."""

    def __init__(
        self,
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
    ) -> None:
        if search:
            require("optuna", "search")
        if depths and len(widths) > 1:
            raise MupkitError("--depths takes one width; sweep the widths in a run of their own.")
        config = _shortened(config.updated(num_layers=depths[0]) if depths else config, steps)
        self.data = load_training_data(config, min(widths, default=None))
        model, self.axis, self.search = self.data.model, "depth" if depths else "width", search
        widths = widths or (model.suitable_widths()[:1] if depths else model.suitable_widths(32))
        base = config.base_width()[0] or widths[0]
        stated_width = model.width if config.neox.sources else None
        self.target_width = target_width or max(widths[-1], stated_width or 0)
        model.require([*widths, self.target_width])
        self.recipe = Recipe(model, self.data.config, base, min(depths, default=None))
        self.recipe.require_memory(widths[-1], max(depths, default=None))
        self.lrs = lrs or [2.0 ** (self.recipe.rule.lowest_octave + i) for i in range(8)]
        self.notes = [*config.neox.notes, *model.notes]

        self.rank, self.ranks = world.join() if world.launched() else (0, 1)
        identity = self.data.identity() | {"widths": widths, "depths": depths, "lrs": self.lrs}
        identity |= {"seeds": seeds, "base_width": base, "search": search}
        path = output_folder(out, "sweep", identity)
        self.folder = SweepFolder(path, identity, create=self.rank == 0)
        layers: Sequence[int | None] = depths or (None,)
        points = product(widths, layers, range(seeds), ("mup", "sp"), self.lrs)
        self.grid = [
            Trial(parametrization=name, width=width, depth=depth, lr=lr, seed=seed, search=None)
            for width, depth, seed, name, lr in points
        ]

    def run(self, progress: Progress) -> None:
        """Run this rank's part of the trials that have no result yet."""
        folder, mine = self.folder, slice(self.rank, None, self.ranks)
        pending = world.gather([t for t in self.grid if not folder.file(t.key).exists()])[0][mine]
        numbers = [n for n in range(self.search)[mine] if not folder.file(f"search-{n}").exists()]
        proposals = (propose(self.grid[0], n, folder.results(), self.lrs) for n in numbers)
        engine = Engine(device=world.local_device(), clip=self.recipe.config.gradient_clipping)
        with progress(len(pending) + len(numbers), 0) as advance:
            for trial in chain(pending, proposals):
                result = run_trial(trial, self.recipe, self.data, engine, self.rank)
                result.save(folder.file(trial.key))
                size = getattr(trial, self.axis)
                advance(f"{trial.parametrization}, {self.axis} {size}, loss {result.loss:.3f}")
        world.gather(None)

    def conclude(self) -> tuple[dict[str, Outcome], Path | None]:
        """Write the results. Return them, and the target's config unless every trial diverged."""
        folder = self.folder
        if not all(folder.file(trial.key).exists() for trial in self.grid):
            raise MupkitError(
                f"Trials are missing from {folder.path}: every rank must see that folder."
            )
        trials = folder.frame()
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
            recipe = winner(folder.results(), self.grid[0], best.lr).apply_to(self.recipe)
            contents["target.yml"] = target_config(recipe, self.target_width, self.grid[-1].depth)
        files.write_files(folder.path, contents)
        return outcomes, folder.path / "target.yml" if "target.yml" in contents else None
