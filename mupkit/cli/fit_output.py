"""Print a fit or a sweep."""

from mupkit.cli import terminal
from mupkit.tuning.display.fit_tables import forecast_notes, forecast_tables
from mupkit.tuning.display.page import Display


def show_findings(shown: Display) -> None:
    found, forecast = shown.conclusion, shown.forecast
    for table in (*shown.tables, *shown.best, *forecast_tables(forecast)):
        if table.rows:
            terminal.table(table.header, table.rows, table.caption)
    terminal.notes([*shown.notes, shown.on_intervals, *forecast_notes(forecast)])
    terminal.say(*(f"- {text}" for text in found.findings + found.causes + found.next_runs))
    doubts = found.doubts + (forecast.warnings if forecast else [])
    terminal.say(*(f"warning: {text}" for text in doubts), style="yellow")


def show_verdict(shown: Display) -> None:
    found = shown.conclusion
    style = terminal.STYLES[shown.heading.look]
    terminal.say(f"Verdict: {found.verdict} ({found.headline})", style=style)
