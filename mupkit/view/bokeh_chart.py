"""Draw a chart's panels with Bokeh, for a page. templates/charts.js ties them to its controls."""

from collections.abc import Mapping, Sequence
from typing import Any

from bokeh import models
from bokeh.embed import json_item
from bokeh.models.glyph import Glyph
from bokeh.models.glyphs import Patches
from bokeh.models.renderers.glyph_renderer import GlyphRenderer

from mupkit.view.charts import GREY, GRID, INK, Axis, Chart, Panel, Series, rounded
from mupkit.view.marks import Layer, Mark, layers
from mupkit.view.readouts import facts, readouts
from mupkit.view.tables import shortened

_HEIGHT = 300  # as in page.css, which keeps the place free until a panel is drawn
_REACH = 20
"""Twice the distance in pixels within which a pointer or a finger finds a mark."""
_DIMMED = 0.2
_DIGITS = 6  # no screen shows more, and they would double a page's size
_LONGEST_TICK = 16
_MARKERS = {"dot": "circle", "star": "star", "cross": "x"}
_TOOLTIP = '<div style="max-width: 16em; overflow-wrap: anywhere"><b>@name</b><br>@facts</div>'
Numbered = Mapping[Series, int]


def _glyph(layer: Layer, opacity: float, size: float) -> Glyph:
    if layer.shape == "area":
        return Patches(fill_color={"field": "colour"}, fill_alpha=opacity, line_color=None)
    style: dict[str, Any] = {"line_color": {"field": "colour"}, "line_alpha": opacity}
    if layer.shape in ("line", "dashes"):
        dash = "dashed" if layer.shape == "dashes" else "solid"
        return models.MultiLine(line_width=size, line_dash=dash, **style)
    if layer.shape == "star":
        style["line_color"] = INK
    style |= {"fill_color": {"field": "colour"}, "fill_alpha": opacity}
    return models.Scatter(marker=_MARKERS[layer.shape], size=size, **style)


def _source(layer: Layer, numbered: Numbered, **more: Any) -> models.ColumnDataSource:
    marks = layer.marks
    x = [rounded(mark.x, _DIGITS) for mark in marks]
    y = [rounded(mark.y, _DIGITS) for mark in marks]
    places: dict[str, Any] = {"xs": x, "ys": y}
    if layer.shape in _MARKERS:
        places = {"x": [each[0] for each in x], "y": [each[0] for each in y]}
    series = [numbered[mark.trace.series] for mark in marks]
    return models.ColumnDataSource(
        places | more | {"series": series, "colour": [mark.colour for mark in marks]}
    )


def _filterable() -> models.CDSView:
    return models.CDSView(filter=models.BooleanFilter())


def _renderer(layer: Layer, numbered: Numbered) -> GlyphRenderer:
    dimmed = _glyph(layer, layer.opacity * _DIMMED, layer.size)
    return GlyphRenderer(
        data_source=_source(layer, numbered),
        view=_filterable(),
        glyph=_glyph(layer, layer.opacity, layer.size),
        selection_glyph=_glyph(layer, layer.opacity, layer.size + 2),
        nonselection_glyph=dimmed,
        muted_glyph=dimmed,
    )


def _described(mark: Mark, panel: Panel) -> str:
    if len(mark.x) > 1:
        return facts(mark.trace)
    value = "not finite" if mark.x[0] in mark.trace.broken else f"{mark.y[0]:.5g}"
    return " · ".join(filter(None, [facts(mark.trace), f"{panel.x.text(mark.x[0])}: {value}"]))


def _target(panel: Panel, drawn: Sequence[Layer], numbered: Numbered) -> GlyphRenderer:
    """Return an invisible, thick copy of what a pointer can find: the points, or else the lines.

    Of the lines that Bokeh hits, the last is the nearest, and of equals it keeps the first. So the
    top one comes first here, and the last hit counts.
    """
    marks = [mark for layer in drawn if layer.shape in _MARKERS for mark in layer.marks]
    if all(trace.style != "dots" for trace in panel.traces):
        lines = [layer for layer in drawn if layer.shape in ("line", "dashes")]
        marks = [mark for layer in lines for mark in layer.marks] + marks
    marks.reverse()
    # A point is a line of no length.
    layer = Layer("line", [m if len(m.x) > 1 else Mark(m.trace, m.x * 2, m.y * 2) for m in marks])
    source = _source(
        layer,
        numbered,
        name=[mark.trace.series.name for mark in marks],
        facts=[_described(mark, panel) for mark in marks],
        rank=[*range(len(marks))],
    )
    return GlyphRenderer(
        name="target",
        data_source=source,
        view=_filterable(),
        glyph=_glyph(layer, 0.0, _REACH),
        nonselection_glyph=None,
    )


def _axis(axis: Axis, limits: tuple[float, float]) -> models.Axis:
    # Bokeh would read a plain string in dollar signs as mathematics.
    drawn = (models.LogAxis if axis.is_log else models.LinearAxis)(
        axis_label=models.PlainText(text=axis.label),
        axis_label_text_font_style="normal",
        axis_label_text_font_size="12px",
        axis_label_text_color=GREY,
        axis_line_color=GREY,
        major_label_text_color=GREY,
        minor_tick_line_color=None,
    )
    drawn.ticker.desired_num_ticks = 4
    if ticks := axis.fixed_ticks(*limits):
        labels = {at: shortened(text, _LONGEST_TICK) for at, text in ticks.items()}
        drawn.update(
            ticker=models.FixedTicker(ticks=[*ticks]),
            major_label_overrides={at: models.PlainText(text=text) for at, text in labels.items()},
        )
    return drawn


def _range(limits: tuple[float, float]) -> models.Range1d:
    return models.Range1d(start=limits[0], end=limits[1])


def _plot(panel: Panel, numbered: Numbered) -> models.Plot:
    drawn = layers(panel)
    target = _target(panel, drawn, numbered)
    hover = models.HoverTool(
        renderers=[target],
        tooltips=_TOOLTIP,
        sort_by=[("rank", "descending")],
        limit=1,
        line_policy="nearest",
        attachment="vertical",
        visible=False,
    )
    tap = models.TapTool(renderers=[target], mode="replace", visible=False)
    x_axis, y_axis = _axis(panel.x, panel.x_limits), _axis(panel.y, panel.y_limits)
    return models.Plot(
        x_scale=models.LogScale() if panel.x.is_log else models.LinearScale(),
        y_scale=models.LogScale() if panel.y.is_log else models.LinearScale(),
        x_range=_range(panel.x_limits),
        y_range=_range(panel.y_limits),
        below=[x_axis],
        left=[y_axis],
        center=[models.Grid(dimension=1, axis=y_axis, grid_line_color=GRID)],
        renderers=[*(_renderer(layer, numbered) for layer in drawn), target],
        # No tool takes a drag unasked, so a finger scrolls the page.
        toolbar=models.Toolbar(
            tools=[hover, tap, models.BoxZoomTool(), models.ResetTool()],
            active_drag=None,
            logo=None,
            autohide=True,
        ),
        toolbar_location="above",
        border_fill_color=None,
        height=_HEIGHT,
        sizing_mode="stretch_width",
    )


def as_json(chart: Chart) -> dict[str, Any]:
    """Return the series, and each panel's plot and readouts, which know a series by its number."""
    numbered = {series: number for number, series in enumerate(chart.series)}
    return {
        "series": [
            {"names": [s.name, *s.aliases], "legend": s.legend, "atFault": s.at_fault}
            for s in chart.series
        ],
        "panels": [
            {
                "title": panel.title,
                "facets": panel.facets,
                "along": panel.x.label,
                "readouts": {numbered[series]: text for series, text in readouts(panel).items()},
                "item": json_item(_plot(panel, numbered)),
            }
            for panel in chart.panels
        ],
    }
