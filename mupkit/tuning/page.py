"""A sweep's result as one HTML page, and as a notebook's cell."""

import math
from collections import Counter
from collections.abc import Mapping

from mupkit.tuning.chart import as_chart, as_text
from mupkit.tuning.fits import Estimate
from mupkit.tuning.panels import read_panels, varied_settings
from mupkit.tuning.stages import Findings
from mupkit.tuning.transfer_verdict import carried_losses, judge_transfer
from mupkit.version import __version__
from mupkit.view import html
from mupkit.view.tables import Table


def _loss(loss: float) -> str:
    return f"{loss:.5g}" if math.isfinite(loss) else "diverged"


def _interval(estimate: Estimate) -> str:
    if estimate.low is None or estimate.low == estimate.high:
        return "-"
    return f"{as_text(estimate.low)} to {as_text(estimate.high)}"


def _optimum(estimate: Estimate) -> str:
    return f"{as_text(estimate.value)} ({_interval(estimate)})".removesuffix(" (-)")


def _sentences(warnings: list[str]) -> list[str]:
    """Capitalize the warnings, but for one that opens with a setting's name."""
    return [f"T{text[1:]}" if text.startswith("the ") else text for text in warnings]


def _best(found: Findings) -> Table:
    axis, size = found.design.grid.axis, next(iter(found.fits["mup"]))
    rows = []
    for name, best in found.best.items():
        is_tuned = best.low is not None or name in found.design.grid.space
        rows.append((name, as_text(best.value), _interval(best) if is_tuned else "not tuned"))
    rows.sort(key=lambda row: row[-1] == "not tuned")
    return Table(f"Best settings, tuned at {axis} {size}", ("setting", "value", "interval"), rows)


def _optima(found: Findings, parametrization: str) -> Table:
    grid, fits, varied = found.design.grid, found.fits[parametrization], varied_settings(found)
    carried, rows = carried_losses(found, parametrization), []
    for size, fit in fits.items():
        optima = [_optimum(fit.estimates[n]) if math.isfinite(fit.loss) else "-" for n in varied]
        rows.append([str(size), *optima, _loss(fit.loss), _loss(carried[size])])
    header = [grid.axis, *(f"best {name}" for name in varied)]
    caption = f"The grid, with {grid.label(parametrization)}" if grid.control else "The grid"
    return Table(caption, [*header, "best loss", "carried loss"], rows)


def _candidates(found: Findings) -> Table:
    sizes = found.candidates[0].losses if found.candidates else {}
    header = ["candidate", *(f"{found.design.grid.axis} {size}" for size in sizes)]
    rows = [[c.name, *map(_loss, c.losses.values())] for c in found.candidates]
    return Table("Loss on fresh seeds", header, rows)


def _exponents(found: Findings) -> Table:
    rows = [
        (name, ratio, f"{x.value:+.2f} +- {x.error:.2f}", " to ".join(map(as_text, x.measured)))
        for name, by_ratio in found.exponents.items()
        for ratio, x in by_ratio.items()
    ]
    header = "setting", "ratio", "exponent", "ratios tried"
    return Table("An optimum against batch size and tokens", header, rows)


def _tables(found: Findings) -> list[Table]:
    grids = [_optima(found, name) for name in found.design.grid.parametrizations]
    return [*grids, _candidates(found), _exponents(found)]


def _trials(found: Findings) -> Table:
    counts: dict[str, Counter[str]] = {}
    for stage, result in found.by_stage():
        tally = {"trials": 1, "diverged": int(result.diverged), "pruned": int(result.pruned)}
        counts.setdefault(stage, Counter()).update(tally)
    rows = [(stage, *map(str, tally.values())) for stage, tally in counts.items()]
    return Table("", ("stage", "trials", "diverged", "pruned"), rows)


def _not_examined(found: Findings) -> list[str]:
    design, grid = found.design, found.design.grid
    searched = ", ".join(name for name in design.ranges if name not in grid.space)
    subjects = {
        f"{grid.axis}s above {max(found.fits['mup'])}": False,
        f"other {'widths' if grid.depths else 'depths'}": False,
        f"whether {searched} would be best at other {grid.axis}s too": not searched,
        "the noise between seeds": grid.seeds > 1 or grid.confirm > 1,
        "the winner on fresh seeds": grid.confirm > 0,
        f"batch sizes other than {design.batch_size or 'that of the trials'}": bool(
            grid.vary_batch
        ),
        f"step counts other than {design.steps or 'that of the trials'}": bool(grid.vary_steps),
        "whether the model is in muP, which a coordinate check shows": False,
    }
    return [subject for subject, done in subjects.items() if not done]


def as_page(found: Findings, commands: Mapping[str, str]) -> bytes:
    """Return the page. `commands` use the best settings, and are left out if there are none."""
    return html.page(
        "sweep.html",
        outcome=judge_transfer(found),
        best=_best(found),
        doubts=_sentences(found.warnings),
        commands=commands if found.best else {},
        curves=as_chart(read_panels(found)),
        tables=_tables(found),
        control_doubts=_sentences(found.grid_warnings.get("sp", [])),
        not_examined=_not_examined(found),
        trials=_trials(found),
        version=__version__,
    )


def as_cell(found: Findings) -> str:
    outcome = judge_transfer(found)
    tables = [_best(found), *_tables(found)]
    title = f"Sweep: {outcome.headline}"
    return html.cell(title, outcome.reasons, tables, _sentences(found.warnings))
