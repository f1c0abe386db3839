"""The chart on a sweep's page."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mupkit.tuning import panels
from mupkit.tuning.fits import is_numeric
from mupkit.tuning.trials import TrialResult, Value
from mupkit.view.charts import Chart, Curve, Panel, Scale, Series, numbers

_DIGITS = 6
"""Losses near an optimum differ in the fourth digit."""
_COLOURS = ("#e69f00", "#009e73", "#0072b2", "#cc79a7", "#56b4e9", "#d55e00", "#000000")


def as_text(value: Value) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _of_profile(profile: panels.Profile, series: int, panel: panels.Panel) -> Curve:
    losses, (place, loss) = profile.losses, profile.best
    curve = Curve(series=series, x=profile.places, y=numbers(losses.mean(1), _DIGITS))
    curve["broken"] = np.flatnonzero(np.isnan(losses).any(1)).tolist()
    if losses.shape[1] > 1:
        curve["band"] = numbers(losses.min(1), _DIGITS), numbers(losses.max(1), _DIGITS)
    if math.isfinite(loss):
        best = place if is_numeric(panel.values) else panel.values[int(place)]
        curve["best"], curve["note"] = profile.best, f"best at {as_text(best)}"
    return curve


def _of_trial(place: float, trial: TrialResult, series: int) -> Curve:
    facts = [f"{name} {as_text(value)}" for name, value in trial.settings.items()]
    curve = Curve(series=series, x=[place], y=numbers([trial.score], _DIGITS))
    if math.isinf(trial.score):
        curve["broken"] = [0]
        facts.insert(0, "pruned" if trial.pruned else "diverged")
    curve["note"] = ", ".join(facts)
    return curve


def _scales(panel: panels.Panel) -> tuple[list[float], Scale, Scale]:
    places: Any = [*panel.values]
    x_scale = Scale(label=panel.label, log=panel.is_log)
    if not is_numeric(panel.values):
        places = [*range(len(places))]
        x_scale["ticks"] = [(place, str(value)) for place, value in enumerate(panel.values)]
    y_scale = Scale(label="validation loss", log=False)
    if panel.loss_limits:
        y_scale["limits"] = panel.loss_limits
    return places, x_scale, y_scale


def as_chart(shown: Sequence[panels.Panel]) -> Chart:
    series: dict[str, tuple[int, Series]] = {}

    def index_of(name: str, kind: str | None = None) -> int:
        entry = Series(name=name, colour=_COLOURS[len(series) % len(_COLOURS)])
        if kind:
            entry = Series(name=name, colour="#59636e", kind=kind)
        return series.setdefault(name, (len(series), entry))[0]

    row = []
    for panel in shown:
        curves = [
            _of_profile(profile, index_of(profile.label), panel) for profile in panel.profiles
        ]
        for place, trial in panel.trials:
            curves.append(_of_trial(place, trial, index_of(f"trial {trial.search}", "search")))
        places, x_scale, y_scale = _scales(panel)
        row.append(
            Panel(
                title=panel.title,
                facets={"Show": panel.group, "Setting": panel.label},
                x=places,
                x_scale=x_scale,
                y_scale=y_scale,
                curves=curves,
            )
        )
    return Chart(series=[entry for _, entry in series.values()], rows=[row], dots=True)
