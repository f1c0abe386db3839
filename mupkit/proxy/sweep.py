"""mupkit's trainer as the source of a sweep's trials."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import pandas as pd
import torch

from mupkit.adapters.huggingface import is_model_type, load_config
from mupkit.engines import Engine, world
from mupkit.errors import MupkitError, require
from mupkit.jobs.pools import Failure
from mupkit.proxy import unused_settings
from mupkit.proxy.config import RunConfig
from mupkit.proxy.memory import Needs, require_memory
from mupkit.proxy.models import ModelSpec
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.run_identity import as_stored, identity_of
from mupkit.proxy.sweep_files import summarize, target_config, trials_table, tuned_settings
from mupkit.proxy.sweep_trials import (
    as_trained,
    default_settings,
    published_starts,
    ranges_around,
    train_trial,
    with_settings,
)
from mupkit.proxy.training_data import TrainingData, load_training_data
from mupkit.scaling.plan.rules import OPTIMIZERS
from mupkit.trace.speedups import caching_plans, collecting_new_objects_only
from mupkit.tuning.design import Design, Grid, confirming_seeds
from mupkit.tuning.drift import Followed, follow_drifts
from mupkit.tuning.fitting.forecast import Forecast, forecast_at
from mupkit.tuning.session import Sweep, open_sweep
from mupkit.tuning.source import Measurement, ReportLoss, Train, TrialSource
from mupkit.tuning.stages import Findings
from mupkit.tuning.sweep_folder import SweepFolder, default_folder, shell_command
from mupkit.tuning.trials import Size, Trial
from mupkit.tuning.tuned import Tuned
from mupkit.util import files, limits, runs
from mupkit.util.fields import as_option


def _shortened(config: RunConfig, steps: int | None) -> RunConfig:
    """Return a trial's config. A file's length, batch and sequences are for the big run."""
    return config.updated(
        train_iters=steps or 150,
        lr_decay_iters=None,
        warmup=0.1,
        train_batch_size=config.overrides.get("train_batch_size", 8),
        gradient_accumulation_steps=1,
        seq_length=config.overrides.get("seq_length", 64),
    )


def _own_depth(config: RunConfig) -> int | None:
    """Return the depth in the user's config, whatever depth the trials were given."""
    if "num_layers" in config.neox.sources:
        return config.updated(num_layers=as_option(config.neox.values["num_layers"])).num_layers
    spec = config.mupkit_model or ""
    if spec.startswith("hf:") and not is_model_type(spec.removeprefix("hf:")):
        return int(load_config(spec.removeprefix("hf:")).num_hidden_layers)
    return None


@dataclass(kw_only=True)
class ConfigTrials(TrialSource):
    """A config's model under muP and its control, on mupkit's trainer."""

    recipe: Recipe
    data: TrainingData
    engine: Engine
    grid: Grid
    identity: runs.Identity
    target: Size
    notes: list[str]
    load: "Callable[[], ConfigTrials]"
    """Makes these trials anew, for another process and its device."""
    one_thread: bool = False
    """For forked workers, which would each keep all of this process's threads."""

    def require_memory(self) -> Needs | None:
        """Raise if the largest trial cannot fit on this machine, and return the estimate."""
        grid, batches = self.grid, self.data.batches
        tokens = max([batches.rows, *grid.vary_batch]) * batches.length
        depth = max(grid.depths, default=None)
        return require_memory(self.recipe, self.engine, grid.widths[-1], depth, tokens)

    def go_on_from(self, stored: runs.Identity | None) -> None:
        if stored is None:
            self.recipe.refuse_clipped_fold()
        else:
            self.recipe, self.identity, notes = as_stored(self.recipe, self.identity, stored)
            self.notes += notes
        self.notes += self.recipe.notes([*self.grid.widths, self.target.width])

    def design(self) -> Design:
        config = self.recipe.config
        starts, ranges = [], {}
        if self.grid.search:
            with self.engine.planning():
                starts = published_starts(self.recipe)
            ranges = ranges_around(config, starts)
        return Design(
            grid=self.grid,
            defaults=default_settings(config),
            ranges=ranges,
            starts=starts,
            batch_size=config.train_batch_size,
            steps=config.train_iters,
            argument=lambda name: "--lrs" if name == "lr" else f"{name} in the config",
        )

    def _train(self, trial: Trial, report: ReportLoss) -> Measurement:
        if self.one_thread:
            torch.set_num_threads(1)
        return train_trial(self.recipe, self.data, self.engine, trial, report)

    @property
    def subject(self) -> str:
        return self.recipe.model.name

    @property
    def train(self) -> Train:
        return self._train

    def portable(self) -> Train:
        return _Reloaded(self.load, self.identity)

    def twin(self, trial: Trial) -> Trial:
        return as_trained(self.recipe, self.engine, trial)

    @contextmanager
    def training(self) -> Iterator[None]:
        with caching_plans(), collecting_new_objects_only():
            yield

    def table(self, found: Findings) -> pd.DataFrame:
        return trials_table(found, ("grid", "search"))

    @property
    def _tuned_depth(self) -> int | None:
        return self.recipe.base_depth or self.recipe.model.depth

    def tuned(self, found: Findings) -> Tuned:
        proxy = self.identity | {"padded_vocab_size": self.recipe.config.padded_vocab_size}
        return tuned_settings(found, proxy, self._tuned_depth)

    def for_target(self, found: Findings) -> Followed:
        """Return the settings of target.yml, under a config's names."""
        tuned = found.as_tuned(self.identity["base_width"]).model_copy(
            update={"proxy": self.identity}
        )
        return follow_drifts(tuned, self.target.width, self.target.depth)

    def forecast(self, found: Findings) -> Forecast | None:
        fit, size = found.fits["mup"], getattr(self.target, self.grid.axis)
        is_beyond = len(fit.valleys) > 1 and size > self.grid.axis_values[-1]
        return forecast_at(fit, (size,)) if is_beyond else super().forecast(found)

    def extra_files(self, found: Findings) -> dict[str, bytes]:
        contents = {"summary.json": summarize(found).to_json()}
        followups = trials_table(found, ("confirm", "vary"))
        if not followups.empty:
            contents["followups.csv"] = files.to_csv(followups)
        if found.best:
            recipe = with_settings(self.recipe, self.for_target(found).tuned.settings)
            if self.target.depth != self._tuned_depth:
                recipe = replace(recipe, base_depth=self._tuned_depth)
            contents["target.yml"] = target_config(recipe, self.target.width, self.target.depth)
        return contents

    def next_commands(self, found: Findings, folder: Path) -> dict[str, str]:
        train = shell_command("train", "--config", path=folder / "target.yml")
        return {f"Train width {self.target.width} with": train} | super().next_commands(
            found, folder
        )


@dataclass
class _Reloaded:
    """Trains in a process that loads the model and the corpus for itself."""

    load: Callable[[], ConfigTrials]
    identity: runs.Identity

    @cached_property
    def _trials(self) -> ConfigTrials:
        trials = self.load()
        trials.go_on_from(self.identity)
        if changes := runs.differences(json.loads(files.to_json(self.identity)), trials.identity):
            raise MupkitError(f"A trial's process finds other settings: {'; '.join(changes[:4])}.")
        trials.require_memory()
        return trials

    def __call__(self, trial: Trial, report: ReportLoss) -> Measurement | Failure:
        with self._trials.training():
            return self._trials.train(trial, report)


def _default_lrs(config: RunConfig) -> list[float]:
    """Return eight powers of two: around the lr of the user's optimizer, or where ours work."""
    lowest = OPTIMIZERS[config.optimizer_name].lowest_octave
    if config.mupkit_optimizer:
        lowest = round(math.log2(config.lr)) - 4
    return [2.0 ** (lowest + octave) for octave in range(8)]


def _target_size(
    config: RunConfig, model: ModelSpec, grid: Grid, width: int | None, depth: int | None
) -> Size:
    """Return the size for target.yml: the flags', or else the config's, or the grid's largest."""
    stated_width = model.width if config.neox.sources else None
    width = width or max(grid.widths[-1], stated_width or 0)
    model.require([*grid.widths, width])
    if depth and not model.depth:
        raise MupkitError("--target-depth needs a model that takes a depth. See --layers.")
    depth = depth or _own_depth(config) or max(grid.depths, default=model.depth)
    limits.at_most(limits.LAYERS, depth or 0, "The config's number of layers")
    return Size(width=width, depth=depth)


def load_trials(
    config: RunConfig,
    *,
    widths: Sequence[int],
    depths: Sequence[int],
    lrs: list[float] | tuple[float, float] | None,
    budget: int | None,
    seeds: int,
    steps: int | None,
    search: int,
    confirm: int | None,
    vary_batch: Sequence[int],
    vary_steps: Sequence[int],
    precision: str,
    target_width: int | None,
    target_depth: int | None,
    out: str | None,
) -> ConfigTrials:
    """Return the trials that `mupkit sweep`'s flags ask for. `lrs` is a list, or a range's ends."""
    load = partial(load_trials, **locals())
    if search:
        require("optuna", "search")
    if depths and len(widths) > 1:
        raise MupkitError("--depths takes one width; sweep the widths in a run of their own.")
    grid = Grid(
        widths=[*widths],
        depths=[*depths],
        space={} if isinstance(lrs, tuple) else {"lr": [*(lrs or _default_lrs(config))]},
        spans={"lr": lrs} if isinstance(lrs, tuple) else {},
        budget=budget,
        seeds=seeds,
        search=search,
        confirm=confirming_seeds(confirm, search),
        vary_batch=[*vary_batch],
        vary_steps=[*vary_steps],
    )
    grid.require_within_limit()  # before a corpus is tokenized
    config = _shortened(config.updated(num_layers=depths[0]) if depths else config, steps)
    data = load_training_data(config, min(widths, default=None), config.train_batch_size or 8)
    model = data.model
    notes = data.notes + unused_settings.in_sweep(config, precision)
    if not widths:
        widths = model.suitable_widths()[:1] if depths else model.suitable_widths(32)
        grid = grid.model_copy(update={"widths": [*widths]})
        grid.require_within_limit()
    target = _target_size(config, model, grid, target_width, target_depth)
    if not depths and target.depth != model.depth:
        notes.append(
            f"The trials have {model.depth} layers, and target.yml has {target.depth}, under the "
            "depth rule."
        )

    stored_base = SweepFolder(Path(out)).base_width if out else None
    stated_base = config.base_width()[0]
    base = stated_base or stored_base or widths[0]
    if base != widths[0] and not stated_base:
        notes.append(f"The base width stays {base}, as in the stored trials.")
    recipe = Recipe(model, data.config, base, min(depths, default=None))
    engine = Engine(device=world.local_device(), precision=precision, clip=config.gradient_clipping)
    with engine.planning():
        recipe = recipe.with_own_lr()
    if not lrs:  # the lr of the user's optimizer is known only now
        grid = grid.model_copy(update={"space": {"lr": _default_lrs(recipe.config)}})
    return ConfigTrials(
        recipe=recipe,
        data=data,
        engine=engine,
        grid=grid,
        identity=identity_of(data, base) | {"trial_precision": precision},
        target=target,
        notes=notes,
        load=load,
    )


def open_config_sweep(
    trials: ConfigTrials, out: str | None, *, resume: bool
) -> AbstractContextManager[Sweep]:
    """Join a launcher's ranks, and open the sweep in `out` or else in its default folder."""
    if world.launched():
        world.join()
    ranks = world.ranks() if world.launched() else runs.ALONE
    path = Path(out) if out else ranks.gather(default_folder(trials.identity, trials.grid))[0]
    return open_sweep(trials, path, ranks, resume=resume, borrow=out is None)
