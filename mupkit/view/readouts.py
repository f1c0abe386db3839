"""Say in words what a panel shows of each series."""

import math
from collections import defaultdict

from mupkit.view.charts import Panel, Series, Trace

_MOST_VALUES = 12


def facts(*traces: Trace) -> str:
    """Return the kind and the notes of one series' traces."""
    notes = [traces[0].series.kind, *(trace.note for trace in traces)]
    if any(trace.shows_fault for trace in traces):
        notes.append("shows the fault")
    return " · ".join(filter(None, notes))


def _values(trace: Trace, panel: Panel) -> str:
    values = {}
    stride = math.ceil(len(trace.x) / _MOST_VALUES) or 1
    for x, y in zip(trace.x[::stride], trace.y[::stride], strict=True):
        if math.isfinite(y):
            values[x] = f"{y:.5g}"
    for x in trace.broken:
        values[x] = f"{values[x]} (not finite in some runs)" if x in values else "not finite"
    return " · ".join(f"{panel.x.text(x)}: {values[x]}" for x in sorted(values))


def readouts(panel: Panel) -> dict[Series, tuple[str, str]]:
    """Return each series' facts and its values: those measured, if it has a fitted line too."""
    by_series: dict[Series, list[Trace]] = defaultdict(list)
    for trace in panel.traces:
        by_series[trace.series].append(trace)
    found = {}
    for series, traces in by_series.items():
        measured = next((trace for trace in traces if trace.style == "dots"), traces[-1])
        found[series] = facts(*traces), _values(measured, panel)
    return found
