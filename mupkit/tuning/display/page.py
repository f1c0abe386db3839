"""A result as one HTML page, and as a notebook's cell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mupkit.tuning.display import fit_tables
from mupkit.tuning.display.chart import as_chart
from mupkit.tuning.display.fit_panels import loss_panels, setting_panels
from mupkit.tuning.display.panels import Panel
from mupkit.tuning.fitting.analysis import Analysis
from mupkit.tuning.fitting.conclusion import Conclusion
from mupkit.tuning.fitting.forecast import Forecast
from mupkit.tuning.fitting.verdicts import FLAT, MOVING
from mupkit.version import __version__
from mupkit.view import html
from mupkit.view.tables import Table

LOOKS = {"transfers": "pass", "drifts": "fail", "inconclusive": "inconclusive"}
"""The check's verdict whose colour each has."""


def _sentences(warnings: Sequence[str]) -> list[str]:
    """Capitalize warnings, but for one that opens with a setting's name."""
    openings = "the ", "some ", "each ", "every "
    return [text[0].upper() + text[1:] if text.startswith(openings) else text for text in warnings]


@dataclass(frozen=True, kw_only=True)
class Display:
    """All that is shown of a fit or a sweep."""

    title: str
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

    def as_page(self) -> bytes:
        verdict = self.conclusion.verdict
        is_clean = verdict != "transfers" or not self.conclusion.doubts
        return html.page(
            "tuning.html",
            shown=self,
            look=LOOKS[verdict if is_clean else "inconclusive"],
            doubts=_sentences(self.conclusion.doubts),
            forecast_tables=fit_tables.forecast_tables(self.forecast),
            forecast_notes=fit_tables.forecast_notes(self.forecast),
            forecast_doubts=_sentences(self.forecast.warnings if self.forecast else ()),
            curves=as_chart(self.panels),
            flat=FLAT,
            moving=MOVING,
            version=__version__,
        )

    def as_cell(self) -> str:
        found = self.conclusion
        lead = [f"Verdict: {found.verdict}", *found.findings, *found.causes, *found.next_runs]
        notes = [*_sentences(found.doubts), *self.notes]
        return html.cell(f"{self.title}: {found.headline}", lead, [*self.best, *self.tables], notes)


def display_fit(analysis: Analysis, conclusion: Conclusion, forecast: Forecast | None) -> Display:
    return Display(
        title="Fit",
        conclusion=conclusion,
        forecast=forecast,
        panels=setting_panels(analysis, forecast, "runs") + loss_panels(analysis, forecast, "runs"),
        tables=[fit_tables.optima_table(analysis)],
        notes=analysis.runs.notes,
    )
