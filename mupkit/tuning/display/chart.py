"""Panels as a page's chart."""

from collections.abc import Sequence

import numpy as np

from mupkit.tuning.display import panels
from mupkit.tuning.display.colours import colour_of
from mupkit.view.charts import Chart, Curve, Panel, Scale, Series, numbers

_DIGITS = 6
"""Losses near an optimum differ in the fourth digit."""


def _curve(trace: panels.Trace, series: int) -> Curve:
    x, y = numbers(trace.x, _DIGITS), numbers(trace.y, _DIGITS)
    curve = Curve(series=series, x=x, y=y, style=trace.style, note=trace.note)
    curve["broken"] = np.flatnonzero(~np.isfinite(trace.y)).tolist()
    if trace.band:
        curve["band"] = numbers(trace.band[0], _DIGITS), numbers(trace.band[1], _DIGITS)
    if trace.best:
        curve["best"] = trace.best
    return curve


def _scale(axis: panels.Axis, limits: tuple[float, float]) -> Scale:
    scale = Scale(label=axis.label, log=axis.is_log, limits=limits)
    if axis.names:
        scale["ticks"] = [*enumerate(axis.names)]
    return scale


def as_chart(shown: Sequence[panels.Panel]) -> Chart:
    series: dict[str, Series] = {}
    indices: dict[str, int] = {}
    row = []
    for panel in shown:
        curves = []
        for trace in panel.traces:
            entry = Series(name=trace.label, colour=colour_of(trace))
            if trace.kind:
                entry["kind"] = trace.kind
            series.setdefault(trace.label, entry)
            curves.append(_curve(trace, indices.setdefault(trace.label, len(indices))))
        row.append(
            Panel(
                title=panel.title,
                facets={"Show": panel.group, "Setting": panel.subject},
                x=[],
                x_scale=_scale(panel.x, panel.x_limits),
                y_scale=_scale(panel.y, panel.y_limits),
                curves=curves,
            )
        )
    return Chart(series=[*series.values()], rows=[row], dots=True)
