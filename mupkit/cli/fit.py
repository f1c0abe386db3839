"""`mupkit fit`."""

from argparse import Namespace
from pathlib import Path

from mupkit.cli import fit_output, terminal
from mupkit.errors import MupkitError
from mupkit.tuning.display.page import display_fit
from mupkit.tuning.fitting.cells import as_value
from mupkit.tuning.fitting.conclusion import conclude
from mupkit.tuning.fitting.forecast import Forecast, default_forecast, forecast_at
from mupkit.tuning.table_fit import analyse_table
from mupkit.tuning.tuned import tuned_from_fit
from mupkit.util import files
from mupkit.util.folders import RUNS, replace_outputs

_PAGE = "fit.html"


def run(args: Namespace) -> int:
    where, scales = dict(args.where), dict(args.scales)
    analysis = analyse_table(
        args.table, args.sizes, args.settings, args.metric, where, scales, args.encoding
    )
    conclusion = conclude(analysis)
    if not analysis.valleys:
        raise MupkitError(
            " ".join([f"There is nothing to fit: {conclusion.doubts[0]}", *analysis.runs.notes])
        )
    forecast: Forecast | None
    if args.at:
        size = analysis.axes.target({name: as_value(text, ".") for name, text in args.at})
        forecast = forecast_at(analysis, size)
    else:
        forecast = default_forecast(analysis)
    shown = display_fit(analysis, conclusion, forecast, Path(args.table).name)
    folder = Path(args.out or RUNS / "fit")
    contents = {
        _PAGE: shown.as_page(),
        "fit.png": shown.as_png(),
        "optima.csv": files.to_csv(analysis.optima()),
        "tuned.json": tuned_from_fit(analysis, conclusion, forecast).to_json(),
    }
    replace_outputs(folder, contents, marker=_PAGE)
    fit_output.show_findings(shown)
    fit_output.show_verdict(shown)
    terminal.say(f"Results: {folder}", f"Open in a browser: {folder / _PAGE}")
    return 0
