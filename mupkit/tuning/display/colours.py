"""Each trace's colour, the same in the picture and on the page."""

from matplotlib import colormaps
from matplotlib.colors import to_hex

from mupkit.tuning.display.panels import Trace

_BY_LABEL = {"trend": "#0072b2", "measured": "#1f2328", "forecast": "#d55e00", "carried": "#d55e00"}


def colour_of(trace: Trace) -> str:
    if trace.shade is None:
        return _BY_LABEL.get(trace.label, "#59636e")
    return to_hex(colormaps["viridis"](0.85 * (1 - trace.shade)))
