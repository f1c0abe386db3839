"""The chart of a check's curves, for both the page and the picture."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mupkit.check.records import Axis as Size
from mupkit.check.render.curves import COLOURS, Curves
from mupkit.view.charts import Axis, Chart, Panel, Series, Trace, rounded

_MOST_BANDS = 200
"""With more outputs, only those that show a fault keep their seeds' range: it triples the data."""
_LEAST_OCTAVES = 3.7  # a decade, so that a flat curve looks flat
_DIGITS = 3


def _series(models: Sequence[Curves], tensors: Mapping[str, Sequence[str]]) -> dict[str, Series]:
    """Return a series for each output. It is at fault if it is so in the first model."""
    found: dict[str, Series] = {}
    for model in models:
        for output, (name, kind) in enumerate(zip(model.names, model.kinds, strict=True)):
            colour, aliases = COLOURS.get(kind, COLOURS["other"]), tuple(tensors.get(name, ()))
            found.setdefault(name, Series(name, colour, kind, output in model.blamed, aliases))
    return found


def _traces(
    model: Curves, step: int, series: Mapping[str, Series], tags: Mapping[int, str]
) -> list[Trace]:
    shows_fault = model.shows_fault[:, step]
    has_band = np.asarray((model.low[:, step] < model.high[:, step]).any(-1))
    if len(model.names) > _MOST_BANDS:
        has_band &= shows_fault & (shows_fault.sum() <= _MOST_BANDS)
    traces = []
    for output in model.drawing_order():
        slope, band = model.slopes[output, step], None
        if has_band[output]:
            low, high = model.low[output, step], model.high[output, step]
            band = rounded(low, _DIGITS), rounded(high, _DIGITS)
        is_broken = model.broken[output, step].tolist()
        traces.append(
            Trace(
                series=series[model.names[output]],
                style="line",
                x=model.sizes,
                y=rounded(model.mean[output, step], _DIGITS),
                band=band,
                broken=[size for size, is_so in zip(model.sizes, is_broken, strict=True) if is_so],
                shows_fault=bool(shows_fault[output]),
                note="" if np.isnan(slope) else f"slope {slope:+.2f}",
                tag=tags.get(output, ""),
            )
        )
    return traces


def curves_chart(
    models: Sequence[Curves],
    size: Size,
    tensors: Mapping[str, Sequence[str]],
    tags: Mapping[int, str],
) -> Chart:
    """Return a row for each model and a panel for each step, all on the same axes.

    `tensors` has the parameters of each output's module, and `tags` go on the first model's outputs
    at its last step.
    """
    series = _series(models, tensors)
    sizes = sorted({each for model in models for each in model.sizes})
    x = Axis(label=size, is_log=True, ticks={each: str(each) for each in sizes})
    y = Axis(label="mean |activation|", is_log=True, least_span=_LEAST_OCTAVES)
    x = replace(x, limits=x.around([sizes]))
    y = replace(y, limits=y.around([model.mean.ravel() for model in models]))
    rows = []
    for model in models:
        row = []
        for step, t in enumerate(model.steps):
            title = "t = 1 (init)" if t == 1 else f"t = {t}"
            is_tagged = model is models[0] and t == model.steps[-1]
            row.append(
                Panel(
                    title=f"{model.title}, {title}" if len(models) > 1 else title,
                    x=x,
                    y=y,
                    traces=_traces(model, step, series, tags if is_tagged else {}),
                    facets={"Step": f"t = {t}", "Model": model.title},
                )
            )
        rows.append(row)
    return Chart(rows)
