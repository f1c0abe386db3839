"""The charts on a check's page: its curves, and its learning-rate schedule."""

import math
from collections.abc import Sequence

import numpy as np

from mupkit.check.diagnose.fit_summary import Summary
from mupkit.check.records import Axis
from mupkit.check.render.curves import COLOURS, Curves, step_title
from mupkit.util import names
from mupkit.view.charts import Chart, Curve, Panel, Scale, Series, numbers
from mupkit.view.tables import Table

MOST_STEPS = 8
_MOST_BANDS = 200
"""With more outputs, only those that show a fault keep their seeds' range: it triples the data."""
_MOST_GROUPS = 24
_GROUP_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")


def _curves_at(model: Curves, step: int, series: Sequence[int]) -> list[Curve]:
    """Return one panel's curves. `series` gives each output's index in the chart's legend."""
    means, slopes = numbers(model.mean[:, step]), numbers(model.slopes[:, step].round(2))
    has_band = np.asarray((model.low[:, step] < model.high[:, step]).any(-1))
    if len(model.names) > _MOST_BANDS:
        has_band &= model.shows_fault[:, step] & (model.shows_fault[:, step].sum() <= _MOST_BANDS)
    broken = model.broken[:, step]
    curves = []
    for output in model.drawing_order():
        curve = Curve(series=series[output], y=means[output])
        if slopes[output] is not None:
            curve["slope"] = slopes[output]
        if has_band[output]:
            curve["band"] = numbers(model.low[output, step]), numbers(model.high[output, step])
        if broken[output].any():
            curve["broken"] = np.flatnonzero(broken[output]).tolist()
        if model.shows_fault[output, step]:
            curve["evidence"] = True
        curves.append(curve)
    return curves


def curves_chart(models: Sequence[Curves], axis: Axis) -> Chart:
    """Return a chart with a row for each model, and a panel for each step."""
    series: list[Series] = []
    places: dict[tuple[str, str], int] = {}
    rows = []
    for model in models:
        keys = list(zip(model.names, model.kinds, strict=True))
        for output, (name, kind) in enumerate(keys):
            if (name, kind) not in places:
                places[name, kind] = len(series)
                colour = COLOURS.get(kind, COLOURS["other"])
                is_blamed = output in model.blamed
                series.append(Series(name=name, colour=colour, kind=kind, fault=is_blamed))
        ticks = [(float(size), str(size)) for size in model.sizes]
        rows.append(
            [
                Panel(
                    title=f"{model.title}, {step_title(t)}" if len(models) > 1 else step_title(t),
                    facets={"Step": f"t = {t}", "Model": model.title},
                    x=[*model.sizes],
                    x_scale=Scale(label=axis, log=True, ticks=ticks),
                    y_scale=Scale(label="mean |activation|", log=True),
                    curves=_curves_at(model, step, [places[key] for key in keys]),
                )
                for step, t in enumerate(model.steps)
            ]
        )
    return Chart(series=series, rows=rows, dots=False)


def undrawn(model: Curves) -> str:
    """Name the outputs that are zero in some step, which a logarithmic axis cannot show."""
    is_zero = (model.mean == 0).all(-1).any(-1)
    return names.summarize(np.array(model.names, dtype=object)[is_zero], model.names)


def _groups(summary: Summary) -> dict[str, dict[int, list[float]]]:
    """Return the learning rates at each size, by the tensors that share a schedule."""
    columns = {
        (size, index): tuple(lrs)
        for size, steps in summary.schedule.items()
        for index, lrs in enumerate(zip(*steps.values(), strict=True))
    }
    indices = {name: fits.groups for name, fits in summary.tensors.items()}
    if not indices:  # only one size ran, so no tensor was followed
        indices = {f"group {i}": dict.fromkeys(summary.schedule, i) for _, i in columns}
    alike: dict[tuple[tuple[int, tuple[float, ...]], ...], list[str]] = {}
    for name, groups in indices.items():
        if key := tuple((at[0], columns[at]) for at in groups.items() if at in columns):
            alike.setdefault(key, []).append(name)

    def label(tensors: list[str]) -> str:
        is_all = len(tensors) == len(summary.tensors) > 1
        return "all tensors" if is_all else names.summarize(tensors, indices, 3)

    return {
        label(tensors): {size: list(lrs) for size, lrs in key}
        for key, tensors in list(alike.items())[:_MOST_GROUPS]
    }


def schedule_chart(summary: Summary | None, axis: Axis) -> tuple[Chart | None, Table | None]:
    """Return a chart with a panel for each size, and its table, if a schedule was recorded."""
    if not (summary and (groups := _groups(summary))):
        return None, None
    series = [
        Series(name=name, colour=_GROUP_COLOURS[index % len(_GROUP_COLOURS)])
        for index, name in enumerate(groups)
    ]
    peaks = [max(lrs) for by_size in groups.values() for lrs in by_size.values()]
    y_scale = Scale(label="learning rate", log=True)
    if usable := [peak for peak in peaks if 0 < peak < math.inf]:
        # A decay to zero would otherwise take up most of a logarithmic axis.
        y_scale["limits"] = min(usable) / 300, max(usable) * 2
    panels = [
        Panel(
            title=f"{axis} {size}",
            facets={},
            x=[*steps],
            x_scale=Scale(label="step", log=False),
            y_scale=y_scale,
            curves=[
                Curve(series=index, y=numbers(by_size[size]))
                for index, by_size in enumerate(groups.values())
                if size in by_size
            ],
        )
        for size, steps in summary.schedule.items()
    ]
    rows = [
        (name, str(size), *(f"{lr:.3g}" for lr in (lrs[0], max(lrs), lrs[-1])))
        for name, by_size in groups.items()
        for size, lrs in by_size.items()
        if size in (min(by_size), max(by_size))
    ]
    caption = f"The first {_MOST_GROUPS} schedules" if len(groups) == _MOST_GROUPS else ""
    table = Table(caption, ("tensors", axis, "first", "peak", "last"), rows)
    return Chart(series=series, rows=[panels], dots=False), table
