"""What is shown of a sweep: the fit of its grid, its control, and its later stages."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mupkit.tuning.curves import Curve
from mupkit.tuning.display.fit_panels import (
    FORECAST_COLOUR,
    facets,
    loss_axis,
    loss_panels,
    setting_panels,
    valleys_panel,
)
from mupkit.tuning.display.fit_tables import interval_text, loss_text, optima_table
from mupkit.tuning.display.page import Display
from mupkit.tuning.fitting.conclusion import conclude
from mupkit.tuning.fitting.forecast import Forecast
from mupkit.tuning.fitting.runs import as_text
from mupkit.tuning.search import search_ranges
from mupkit.tuning.stages import Findings
from mupkit.view.charts import GREY, Axis, Panel, Series, Trace
from mupkit.view.tables import Table

_FAILURES_SHOWN = 20


def _best(found: Findings) -> Table:
    grid, rows = found.design.grid, []
    for name, best in found.best.items():
        is_tuned = best.low is not None or name in grid.space
        interval = interval_text(best.low, best.high) if is_tuned else "not tuned"
        rows.append((name, as_text(best.value), interval))
    rows.sort(key=lambda row: row[-1] == "not tuned")
    caption = f"Best settings, tuned at {grid.axis} {grid.axis_values[0]}"
    return Table(caption, ("setting", "value", "90% interval"), rows)


def _grids(found: Findings) -> list[Table]:
    grid = found.design.grid
    return [
        optima_table(analysis, f"The grid, with {grid.label(name)}" if grid.control else "The grid")
        for name, analysis in found.fits.items()
    ]


def _candidates(found: Findings) -> Table:
    sizes = found.candidates[0].losses if found.candidates else {}
    header = ["candidate", *(f"{found.design.grid.axis} {size}" for size in sizes)]
    rows = [[c.name, *map(loss_text, c.losses.values())] for c in found.candidates]
    return Table("Loss on fresh seeds", header, rows)


def _exponents(found: Findings) -> Table:
    rows = [
        (name, ratio, f"{x.value:+.2f} +- {x.error:.2f}", " to ".join(map(as_text, x.measured)))
        for name, by_ratio in found.exponents.items()
        for ratio, x in by_ratio.items()
    ]
    header = "setting", "ratio", "exponent", "ratios tried"
    return Table("An optimum against batch size and tokens", header, rows)


def _trials(found: Findings) -> Table:
    counts: dict[str, Counter[str]] = {}
    for stage, result in found.by_stage():
        tally = {"trials": 1, "diverged": int(result.diverged), "pruned": int(result.pruned)}
        counts.setdefault(stage, Counter()).update(tally)
    rows = [(stage, *map(str, tally.values())) for stage, tally in counts.items()]
    return Table("Trials", ("stage", "trials", "diverged", "pruned"), rows)


def _failures(found: Findings) -> Table:
    rows = [
        (failed.trial.describe(), failed.failure.problem, str(failed.log or ""))
        for failed in found.failures[:_FAILURES_SHOWN]
    ]
    caption = f"Trials with no result ({len(rows)} of {len(found.failures)})"
    return Table(caption, ("trial", "problem", "log"), rows)


def _of_control(found: Findings) -> list[str]:
    if not found.design.grid.control:
        return []
    control, label = conclude(found.fits["sp"]), found.design.grid.label("sp")
    return [f"With {label}, {text}" for text in control.findings + control.doubts]


def _not_examined(found: Findings) -> list[str]:
    design, grid = found.design, found.design.grid
    searched = ", ".join(name for name in design.ranges if name not in grid.space)
    subjects = {
        f"{grid.axis}s above {grid.axis_values[-1]}": False,
        f"other {'widths' if grid.depths else 'depths'}": False,
        f"whether {searched} would be best at other {grid.axis}s too": not searched,
        "the noise between seeds": not found.fits["mup"].is_unrepeated or grid.confirm > 1,
        "the winner on fresh seeds": grid.confirm > 0,
        f"batch sizes other than {design.batch_size or 'that of the trials'}": bool(
            grid.vary_batch
        ),
        f"step counts other than {design.steps or 'that of the trials'}": bool(grid.vary_steps),
        "whether the model is in muP, which a coordinate check shows": False,
    }
    return [subject for subject, done in subjects.items() if not done]


def _search_panel(found: Findings, name: str) -> Panel:
    tried: list[Any] = [(found.design.defaults | trial.settings)[name] for trial in found.search]
    traces = []
    for place, trial in zip(tried, found.search, strict=True):
        facts = [f"{key} {as_text(value)}" for key, value in trial.settings.items()]
        if trial.pruned or trial.diverged:
            facts.insert(0, "pruned" if trial.pruned else "diverged")
        traces.append(
            Trace(
                series=Series(f"trial {trial.search}", GREY, "search"),
                style="dots",
                x=[place],
                y=[trial.score],
                broken=[] if math.isfinite(trial.score) else [place],
                note=", ".join(facts),
            )
        )
    losses = [trial.score for trial in found.search]
    y = loss_axis(losses, [min(losses)])
    least = min(search_ranges(found.design)[name][0], *tried)
    if found.best and y.limits:
        carried: Any = found.best[name].value
        series = Series("carried", FORECAST_COLOUR)
        traces.append(Trace(series=series, style="line", x=[carried] * 2, y=y.limits))
    x = Axis(label=name, is_log=least > 0)
    return Panel(title="Search", facets=facets("search", name), x=x, y=y, traces=traces)


def _curves_panel(curves: Sequence[Curve], labels: Sequence[str], title: str) -> Panel:
    valleys = [(label, c.valley) for label, c in zip(labels, curves, strict=True) if c.valley]
    name = curves[0].name
    return valleys_panel(title, "follow-ups", name, curves[0].fit.runs.scales[name], valleys)


def _panels(found: Findings, forecast: Forecast | None) -> list[Panel]:
    design, grid = found.design, found.design.grid
    group = grid.label("mup") if grid.control else "grid"
    panels = setting_panels(
        found.fits["mup"], forecast, group, f"{group}, " if grid.control else ""
    )
    panels += loss_panels(found.fits["mup"], forecast, group)
    if grid.control:
        panels += setting_panels(found.fits["sp"], None, grid.label("sp"), f"{grid.label('sp')}, ")
    if curves := found.winner_curves:
        labels = [f"{grid.axis} {getattr(curve.size, grid.axis)}" for curve in curves]
        panels.append(_curves_panel(curves, labels, "The winner, on fresh seeds"))
    if found.search:
        panels += [_search_panel(found, name) for name in search_ranges(design)]
    for name in dict.fromkeys(curve.name for curve in found.size_curves):
        curves = [curve for curve in found.size_curves if curve.name == name]
        labels = [
            f"batch {c.size.batch_size or design.batch_size}, {c.size.steps or design.steps} steps"
            for c in curves
        ]
        panels.append(_curves_panel(curves, labels, "Other batch sizes and lengths"))
    return panels


def display_sweep(
    found: Findings,
    forecast: Forecast | None,
    commands: Mapping[str, str],
    subject: str | None = None,
) -> Display:
    """`commands` use the best settings, and are left out if there are none."""
    return Display(
        kind="Sweep",
        subject=subject,
        is_repeated=not found.fits["mup"].is_unrepeated,
        conclusion=found.conclusion,
        forecast=forecast,
        panels=_panels(found, forecast),
        best=[_best(found)],
        tables=[
            *_grids(found),
            _candidates(found),
            _exponents(found),
            _trials(found),
            _failures(found),
        ],
        notes=_of_control(found),
        not_examined=_not_examined(found),
        commands=commands if found.best else {},
    )
