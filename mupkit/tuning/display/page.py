"""A result as one HTML page, as a picture, and as a notebook's cell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from mupkit.tuning.display import fit_tables
from mupkit.tuning.display.fit_panels import loss_panels, setting_panels
from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.conclusion import Conclusion
from mupkit.tuning.fitting.forecast import Forecast
from mupkit.tuning.fitting.verdicts import FLAT, MOVING
from mupkit.version import __version__
from mupkit.view import html, picture
from mupkit.view.charts import Chart, Panel
from mupkit.view.heading import Heading, Look
from mupkit.view.tables import Table

_COLUMNS = 3
_LOOKS: dict[str, Look] = {"transfers": "pass", "drifts": "fail", "inconclusive": "inconclusive"}
"""The check's verdict whose colour each has."""


def _sentences(warnings: Sequence[str]) -> list[str]:
    """Capitalize warnings, but for one that opens with a setting's name."""
    openings = "the ", "some ", "each ", "every "
    return [text[0].upper() + text[1:] if text.startswith(openings) else text for text in warnings]


@dataclass(frozen=True, kw_only=True)
class Display:
    """All that is shown of a fit or a sweep."""

    kind: str
    subject: str | None
    is_repeated: bool
    """Some point has runs with different losses."""
    conclusion: Conclusion
    forecast: Forecast | None
    panels: Sequence[Panel]
    tables: Sequence[Table]
    best: Sequence[Table] = ()
    """What leads the page."""
    notes: Sequence[str] = ()
    not_examined: Sequence[str] = ()
    commands: Mapping[str, str] = field(default_factory=dict)
    """By purpose."""

    @property
    def _is_doubted(self) -> bool:
        return self.conclusion.verdict == "transfers" and bool(self.conclusion.doubts)

    @property
    def verdict(self) -> str:
        return self.conclusion.verdict + (", with doubts" if self._is_doubted else "")

    @property
    def heading(self) -> Heading:
        look = "inconclusive" if self._is_doubted else _LOOKS[self.conclusion.verdict]
        return Heading(self.kind, self.subject, self.conclusion.headline, look)

    @property
    def on_intervals(self) -> str:
        """Say what an interval is, and what it rests on."""
        meaning = (
            "Intervals are 90%. That of an optimum holds the values that the losses cannot tell "
            "from the best."
        )
        if self.is_repeated:
            return f"{meaning} A point's loss is the mean of its runs."
        return (
            f"{meaning} Each point has one run, so the noise is judged from how the losses scatter "
            "around the fitted valley, and not from seeds."
        )

    def as_figure(self) -> Figure:
        rows = [self.panels[at : at + _COLUMNS] for at in range(0, len(self.panels), _COLUMNS)]
        reasons = [*self.conclusion.findings[:1], *_sentences(self.conclusion.doubts[:1])]
        return picture.draw(self.heading, reasons, [picture.Section(Chart(rows))])

    def as_png(self) -> bytes:
        return picture.as_png(self.as_figure())

    def as_page(self) -> bytes:
        return html.page(
            "tuning.html",
            self.heading,
            has_charts=True,
            shown=self,
            doubts=_sentences(self.conclusion.doubts),
            forecast_tables=fit_tables.forecast_tables(self.forecast),
            forecast_notes=fit_tables.forecast_notes(self.forecast),
            forecast_doubts=_sentences(self.forecast.warnings if self.forecast else ()),
            curves=Chart([self.panels]),
            flat=FLAT,
            moving=MOVING,
            version=__version__,
        )

    def as_cell(self) -> str:
        found = self.conclusion
        lead = [f"Verdict: {self.verdict}", *found.findings, *found.causes, *found.next_runs]
        notes = [*_sentences(found.doubts), *self.notes, self.on_intervals]
        return html.cell(str(self.heading), lead, [*self.best, *self.tables], notes)


def display_fit(
    analysis: Analysis,
    conclusion: Conclusion,
    forecast: Forecast | None,
    subject: str | None = None,
) -> Display:
    return Display(
        kind="Fit",
        subject=subject,
        is_repeated=not analysis.is_unrepeated,
        conclusion=conclusion,
        forecast=forecast,
        panels=setting_panels(analysis, forecast, "runs") + loss_panels(analysis, forecast, "runs"),
        tables=[fit_tables.optima_table(analysis)],
        notes=analysis.runs.notes,
    )
