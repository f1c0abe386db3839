"""The table of a sweep's runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pandas as pd

from mupkit.tuning.design import Design
from mupkit.tuning.stages import STAGES, Findings


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """The fields of a `TrialResult`, and its `stage`, that stand on each side of the settings."""

    before: Sequence[str]
    after: Sequence[str]
    """One of these that no trial has is left out."""
    with_defaults: bool
    """Whether a size or a setting that a trial leaves to the sweep is filled in."""


def own_code_columns(design: Design, *more: str) -> TableLayout:
    """Return the columns for a function or a command: what it was given, and what came of it."""
    return TableLayout(
        before=("stage", *design.size_keywords(design.grid.sizes[0])),
        after=("seed", "loss", "diverged", "pruned", "seconds", *more),
        with_defaults=True,
    )


def runs_table(
    found: Findings, columns: TableLayout, stages: Collection[str] = STAGES
) -> pd.DataFrame:
    """Return one row for each trial. One that diverged or was pruned has an infinite loss."""
    rows = []
    for stage, result in found.by_stage():
        if stage not in stages:
            continue
        facts = dict(result) | {"stage": stage, "loss": result.score, "trial": result.key}
        settings = result.settings
        if columns.with_defaults:
            facts |= found.design.size_keywords(result)
            settings = found.design.defaults | settings
        facts |= settings
        before = {name: facts[name] for name in columns.before}
        after = {name: facts[name] for name in columns.after if facts[name] is not None}
        rows.append(before | settings | after)
    return pd.DataFrame(rows)


def failures_table(found: Findings) -> pd.DataFrame:
    """Return one row for each trial that gave no result."""
    rows = []
    for failed in found.failures:
        trial, design = failed.trial, found.design
        row = design.size_keywords(trial) | design.defaults | trial.settings | {"seed": trial.seed}
        if design.grid.control:
            row["parametrization"] = trial.parametrization
        rows.append(row | {"problem": failed.failure.problem, "log": str(failed.log or "")})
    return pd.DataFrame(rows)
