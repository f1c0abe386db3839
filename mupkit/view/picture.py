"""Lay charts out as one picture, under a heading.

Panels are placed by arithmetic, since a layout engine would take as long as the drawing.
"""

import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from PIL import Image

from mupkit.view.charts import Chart, Panel, legend
from mupkit.view.fonts import add_fallback_fonts, legible, plain_text
from mupkit.view.heading import Heading
from mupkit.view.matplotlib_panel import draw_panel, legend_handles

_DPI = 110
_LEGEND_ENTRIES = 6
# In inches.
_LEFT, _RIGHT, _GAP, _ABOVE, _BELOW = 0.85, 0.35, 0.12, 0.35, 0.5
_SMALL, _LARGE, _BESIDE, _LEAST_WIDTH = (2.4, 2.4), (4.1, 3.2), 2.5, 9.0
_LINE, _LABEL_LINE, _CHARACTER = 0.2, 0.14, 0.066


@dataclass(frozen=True)
class Section:
    chart: Chart
    shares_axes: bool = False
    """Its panels are small, and have one legend and one y axis between them."""
    beside: Panel | None = None
    """A panel of the chart's whole height, with a name on each row."""
    captions: Sequence[tuple[str, str]] = ()
    """Lines of text below it, each with its colour."""

    @property
    def panel_size(self) -> tuple[float, float]:
        width, height = _SMALL if self.shares_axes else _LARGE
        rows = len(self.chart.rows)
        needed = _LABEL_LINE * len(self.beside.y.ticks) if self.beside else 0.0
        return width, max(height, (needed - (rows - 1) * (_ABOVE + _BELOW)) / rows)

    @property
    def column_step(self) -> float:
        return self.panel_size[0] + (_GAP if self.shares_axes else _LEFT + _GAP)

    @property
    def rows_height(self) -> float:
        return len(self.chart.rows) * (_ABOVE + self.panel_size[1] + _BELOW)

    @property
    def width(self) -> float:
        columns = max(map(len, self.chart.rows))
        width = _LEFT + (columns - 1) * self.column_step + self.panel_size[0] + _RIGHT
        if self.beside:
            longest = max(map(len, self.beside.y.ticks.values()), default=0)
            width += 0.2 + _CHARACTER * longest + _BESIDE + _RIGHT
        return width

    @property
    def height(self) -> float:
        lines = len(self.captions) + (2 if self.shares_axes else 0)
        return self.rows_height + _LINE * lines


def _write(figure: Figure, y: float, text: str, **style: Any) -> None:
    """Write a line at a height in inches."""
    inches = figure.dpi_scale_trans
    add_fallback_fonts(figure.text(_LEFT, y, legible(text), transform=inches, **style))


def _add_axes(figure: Figure, x: float, y: float, width: float, height: float) -> Axes:
    across, up = figure.get_size_inches()
    axes = figure.add_axes((x / across, y / up, width / across, height / up))
    # Labels that have a place are not moved clear of the ticks, which would measure them all.
    axes.xaxis.set_label_coords(0.5, -0.27 / height)
    axes.yaxis.set_label_coords(-0.6 / width, 0.5)
    return axes


def _with_fonts(drawn: Legend) -> None:
    for text in drawn.get_texts():
        add_fallback_fonts(text)


def _own_legend(axes: Axes, panel: Panel) -> None:
    """Of many entries, a few show what the colours mean."""
    entries = [*legend([trace.series for trace in panel.traces]).items()]
    if entries:
        chosen = np.linspace(0, len(entries) - 1, min(len(entries), _LEGEND_ENTRIES)).round()
        handles = legend_handles(dict(entries[int(index)] for index in chosen))
        _with_fonts(axes.legend(*handles, fontsize=8, framealpha=0.6, edgecolor="none"))


def _draw_section(figure: Figure, section: Section, top: float) -> None:
    width, height = section.panel_size
    for index, row in enumerate(section.chart.rows):
        y = top - (index + 1) * (_ABOVE + height + _BELOW) + _BELOW
        for column, panel in enumerate(row):
            axes = _add_axes(figure, _LEFT + column * section.column_step, y, width, height)
            draw_panel(axes, panel, label_y=column == 0 or not section.shares_axes)
            if not section.shares_axes:
                _own_legend(axes, panel)
    y = top - section.rows_height
    if section.beside:
        x, tall = figure.get_figwidth() - _RIGHT - _BESIDE, section.rows_height - _ABOVE - _BELOW
        draw_panel(_add_axes(figure, x, y + _BELOW, _BESIDE, tall), section.beside)
    if section.shares_axes:
        handles, labels = legend_handles(section.chart.legend)
        place: dict[str, Any] = {
            "bbox_to_anchor": (_LEFT - 0.1, y),
            "bbox_transform": figure.dpi_scale_trans,
            "loc": "upper left",
        }
        columns = max(1, len(labels))
        _with_fonts(
            figure.legend(handles, labels, ncols=columns, fontsize=9, frameon=False, **place)
        )
        y -= 1.5 * _LINE
    for index, (text, colour) in enumerate(section.captions, 1):
        _write(figure, y - _LINE * index, text, size=9, color=colour)


def draw(heading: Heading, reasons: Sequence[str], sections: Sequence[Section]) -> Figure:
    """Return a figure of the sections, one below another. Each reason gets two lines at most."""
    width = max(_LEAST_WIDTH, *(section.width for section in sections))
    wrap = textwrap.TextWrapper(int(12.5 * (width - _LEFT)), max_lines=2, placeholder=" ...").wrap
    titles = textwrap.wrap(str(heading), int(9 * (width - _LEFT)), max_lines=2, placeholder=" ...")
    lines = [line for reason in reasons for line in wrap(reason)]
    top = sum(section.height for section in sections)
    y = top + 0.2 + _LINE * (len(titles) + len(lines))
    with plain_text():
        figure = Figure(figsize=(width, y), dpi=_DPI)
        figure.set_layout_engine("none")
        for index, title in enumerate(titles):
            _write(
                figure, y - 0.28 - _LINE * index, title, size=12, weight="bold", c=heading.colour
            )
        for index, line in enumerate(reversed(lines)):
            _write(figure, top + 0.05 + _LINE * index, line, size=10)
        for section in sections:
            _draw_section(figure, section, top)
            top -= section.height
    return figure


def as_png(figure: Figure) -> bytes:
    """Draw once, and compress lightly: `savefig` takes twice as long to encode."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
    picture = io.BytesIO()
    image.convert("RGB").save(picture, "png", compress_level=2, dpi=(_DPI, _DPI))
    return picture.getvalue()
