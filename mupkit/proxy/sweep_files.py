"""The files of a sweep on mupkit's trainer: its tables, summary, target.yml and tuned settings."""

import math
import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from mupkit.errors import MupkitError
from mupkit.neox.keys import REFUSED
from mupkit.neox.settings import Architecture
from mupkit.proxy.config import CONSTANTS, VERSION, RunConfig, TunedAt
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.sweep_trials import default_settings
from mupkit.tuning.design import Design
from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.conclusion import conclude
from mupkit.tuning.grid_runs import fit_trials
from mupkit.tuning.stages import Findings, run_stages
from mupkit.tuning.sweep_folder import SweepFolder
from mupkit.tuning.table import TableLayout, runs_table
from mupkit.tuning.trials import Trial, TrialResult, mean_score
from mupkit.tuning.tuned import Tuned
from mupkit.util.plain_data import Measured
from mupkit.util.runs import Identity
from mupkit.util.stored import Data, Versioned

_COLUMNS = TableLayout(
    before=(
        "width", "depth", "parametrization", "lr", "seed", "search", "loss", "diverged", "flops",
        "seconds", "rank",
    ),
    after=("pruned", "batch_size", "steps"),
    with_defaults=False,
)  # fmt: skip


class Optimum(Data):
    lr: float
    """The best lr on the grid."""
    loss: Measured
    octave: float
    """log2 of the fitted optimum."""
    on_edge: bool
    interval: tuple[float, float] | None = None
    """Around `octave`."""


class GridSummary(Data):
    """For one parametrization: where each size's best lr lies, and what carrying one costs."""

    optima: dict[int, Optimum]
    drift: Measured
    """Octaves between the highest and the lowest optimum."""
    carried: dict[int, Measured]
    """Each size's loss at the smallest size's best lr on the grid."""
    bigger_is_better: bool
    carried_flops: float
    """Tuning the smallest size, and one run of the largest; per seed."""
    retuned_flops: float
    """Tuning the largest size; per seed."""
    warnings: list[str]


class SweepSummary(Versioned):
    FORMAT = "sweep-summary"
    VERSION = 2

    sp: GridSummary
    mup: GridSummary


def trials_table(found: Findings, stages: Collection[str]) -> pd.DataFrame:
    """Return these stages' trials, in the order of their sizes and settings."""
    frame = runs_table(found, _COLUMNS, stages)
    if frame.empty:
        return frame
    frame = frame.astype({"search": "Int64", "depth": "Int64"})
    return frame.sort_values(["parametrization", "width", "depth", "lr", "seed"], ignore_index=True)


def _optimum(fit: Analysis, size: int, lrs: Sequence[Any]) -> Optimum:
    if (size,) not in fit.valleys:
        return Optimum(lr=lrs[0], loss=math.inf, octave=math.log2(lrs[0]), on_edge=True)
    lr: Any = fit.estimates((size,))["lr"]
    return Optimum(
        lr=lr.tried,
        loss=fit.valleys[size,].points.losses.min(),
        octave=math.log2(lr.value),
        on_edge=lr.on_edge or len(lrs) == 1,
        interval=(math.log2(lr.low), math.log2(lr.high)),
    )


def _summarize_grid(found: Findings, parametrization: str) -> GridSummary:
    grid, fit = found.design.grid, found.fits[parametrization]
    optima = {size: _optimum(fit, size, grid.space["lr"]) for size in grid.axis_values}
    octaves = [optimum.octave for optimum in optima.values() if math.isfinite(optimum.loss)]
    small, large = min(optima), max(optima)
    trials = {size: found.on_grid(parametrization, size) for size in optima}
    at_carried_lr = {
        size: [result for result in results if result.settings["lr"] == optima[small].lr]
        for size, results in trials.items()
    }
    carried = {size: mean_score(results) for size, results in at_carried_lr.items()}

    def flops(results: list[TrialResult]) -> float:
        return sum(result.flops for result in results) / grid.seeds

    return GridSummary(
        optima=optima,
        drift=max(octaves) - min(octaves) if octaves else math.nan,
        carried=carried,
        bigger_is_better=all(after < before for before, after in pairwise(carried.values())),
        carried_flops=flops(trials[small]) + flops(at_carried_lr[large]),
        retuned_flops=flops(trials[large]),
        warnings=conclude(fit).warnings,
    )


def summarize(found: Findings) -> SweepSummary:
    return SweepSummary(sp=_summarize_grid(found, "sp"), mup=_summarize_grid(found, "mup"))


class _Dumper(yaml.SafeDumper):
    """Quotes text that `read_mapping` could take for a number, a null or a comment."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"(?!none$)[a-z_][\w./-]*", data, re.IGNORECASE)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(values: dict[str, Any]) -> bytes:
    return yaml.dump(values, Dumper=_Dumper).encode()


def _is_harmless(key: str, value: Any) -> bool:
    """Return whether a setting describes the model, or is a number. Text may be a secret."""
    return key in Architecture.model_fields or key in REFUSED or isinstance(value, int | float)


def target_config(recipe: Recipe, width: int, depth: int | None) -> bytes:
    """Return target.yml: the user's config, with the target's size and the recipe's settings."""
    config = recipe.config
    others = {k: v for k, v in config.neox.values.items() if k not in RunConfig.model_fields}
    values = {key: value for key, value in others.items() if _is_harmless(key, value)}
    stated = config.model_fields_set | {*CONSTANTS}
    values |= config.model_dump(mode="json", include=stated, exclude_none=True)
    values |= recipe.model.config_values(width, depth) | {
        "use_mup": True,
        "mup_fold": config.folds or None,
        "mup_base_width": recipe.base_width,
        "mup_base_depth": recipe.base_depth,
        "mupkit_tuned_at": config.model_dump(include={*TunedAt.model_fields}),
        "mupkit_version": VERSION,
    }
    return to_yaml({k: v for k, v in values.items() if v is not None})


def tuned_settings(found: Findings, identity: Identity, depth: int | None) -> Tuned:
    """Return the best settings as keywords of `parametrize`: a multiplier is 1 / temperature."""
    tuned = found.as_tuned(identity["base_width"])
    settings: dict[str, Any] = {}
    intervals = {}
    for key, value in tuned.settings.items():
        name, power = CONSTANTS.get(key, (key, 1))
        interval = tuned.intervals.get(key)
        if power == -1:
            value = 1 / value
            interval = interval and (1 / interval[1], 1 / interval[0])
        settings[name] = value
        if interval:
            intervals[name] = interval
    proxy = {"base_depth": depth, "seq_length": identity["seq_length"], "proxy": identity}
    return tuned.model_copy(update={"settings": settings, "intervals": intervals} | proxy)


def _with_verdict(tuned: Tuned, folder: SweepFolder) -> Tuned:
    """Judge the trials beside a tuned.json of version 1. Its settings stay as they were stored."""
    if folder.stored is None:
        return tuned
    grid = folder.stored.grid
    keys = [trial.key for trial in grid.trials()]
    if not all(map(folder.has, keys)):
        return tuned
    under_mup = [result for result in folder.results(keys) if result.parametrization == "mup"]
    fit = fit_trials(under_mup, grid.axis, grid.space)
    conclusion = conclude(fit)
    tuned = tuned.model_copy(update={"warnings": tuned.warnings + conclusion.unshown})
    return tuned.with_fit(fit, conclusion, (grid.axis_values[0],))


def read_tuned(path: Path) -> Tuned:
    """Return a sweep's best settings. If it has trials but no tuned.json, fit them again."""
    if (path / "tuned.json").exists():
        tuned = Tuned.load(path / "tuned.json")
        return tuned if tuned.verdict else _with_verdict(tuned, SweepFolder(path))
    folder = SweepFolder(path)
    if folder.stored is None:
        raise MupkitError(f"{path} holds no sweep. Name the --out of `mupkit sweep`.")

    def stored(trials: Sequence[Trial], rivals: Sequence[TrialResult] = ()) -> list[TrialResult]:
        if not all(folder.has(trial.key) for trial in trials):
            raise MupkitError(f"The sweep in {path} has not finished. Run it again to resume it.")
        return folder.results(dict.fromkeys(trial.key for trial in trials))

    identity, grid = folder.stored.identity, folder.stored.grid
    if identity.keys() & {"function", "command"} or not all(map(folder.has, grid.all_keys())):
        raise MupkitError(
            f"The sweep in {path} has not finished, or found nothing. Run it again to resume it."
        )
    config = RunConfig.model_validate({k: v for k, v in identity.items() if v is not None})
    design = Design(
        grid=grid,
        defaults=default_settings(config),
        batch_size=config.train_batch_size,
        steps=config.train_iters,
    )
    found = run_stages(design, stored)
    if not found.best:
        raise MupkitError(f"The sweep in {path} found nothing: {found.failure}")
    return tuned_settings(found, identity, min(grid.depths, default=config.num_layers))
