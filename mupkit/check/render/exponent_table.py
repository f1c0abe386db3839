"""Each tensor's measured exponents beside the expected ones, as the rows of a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mupkit.check.diagnose.fit_summary import Expected, TensorFits
from mupkit.check.diagnose.shares import Share
from mupkit.check.records import ROOT, Axis
from mupkit.check.render.along_axis import axes_in, over_blocks, shares_along, summary_along
from mupkit.check.report_data import ReportData
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import UPDATE_MODELS
from mupkit.util.power_law import PowerLaw
from mupkit.view.tables import FEW_ROWS, common_name, group_repeats, span

COLUMNS = ("multiplier", "init std", "learning rate", "share")
State = Literal["right", "wrong", "unblamed", "unjudged"]
"""An unblamed exponent is not the expected one, and no finding names it."""
Corrections = dict[tuple[str, str], float]
"""By cause and name."""
_CAUSES = ("multiplier", "init", "learning-rate")
_UNKNOWN = Expected(multiplier=None, init=None, lr=None)


def signed(exponent: float) -> str:
    return f"{exponent:+.2f}" if round(exponent, 2) else "0.00"


@dataclass(frozen=True)
class Reading:
    """One exponent: of one tensor, or of each in a group."""

    values: tuple[float, ...]
    expected: str
    state: State
    module: str = ""
    """Which use of the tensor it is, if there are several."""
    excess: float = 0.0
    """The measured exponent less the expected one."""

    @property
    def measured(self) -> str:
        return span(self.values, signed)


@dataclass(frozen=True)
class Row:
    name: str
    cells: tuple[tuple[Reading, ...], ...]
    """By column. A tied table has two multipliers, and what was not measured has no reading."""
    causes: tuple[str, ...]
    """Of the findings that name it."""
    members: tuple["Row", ...] = ()


def _reading(fit: PowerLaw | None, expected: float | None, blamed: bool) -> tuple[Reading, ...]:
    """Return the cell for one fit: a reading with its state, or nothing if it is unmeasured."""
    if fit is None:
        return ()
    if expected is None:
        return (Reading((fit.exponent,), "", "wrong" if blamed else "unjudged"),)
    gap = abs(fit.exponent - expected)
    state: State = "unblamed" if gap > THRESHOLDS.exponent_tolerance else "right"
    if blamed and gap > THRESHOLDS.min_tolerance:
        state = "wrong"
    return (Reading((fit.exponent,), signed(expected), state, excess=fit.exponent - expected),)


def _is_wrong(cell: Sequence[Reading]) -> bool:
    return any(reading.state == "wrong" for reading in cell)


def _corrected(
    fit: PowerLaw | None, expected: float | None, correction: float | None
) -> float | None:
    """Return the exponent to show as expected.

    A finding weighs the other layers too, so its correction has the last word.
    """
    if fit is None or correction is None:
        return expected
    advised = fit.exponent + correction
    if expected is not None and abs(advised - expected) < THRESHOLDS.max_tolerance:
        return expected  # the advice is rounded, and the measurement has noise
    return advised


def _constants(
    name: str, fits: TensorFits, causes: Sequence[str], corrections: Corrections
) -> list[tuple[Reading, ...]]:
    """Return the cells of the multiplier, the init and the learning rate."""
    multipliers: tuple[Reading, ...] = ()
    inits, lrs = [], []
    for module in fits.multiplier | (fits.expected or {}):
        fit = fits.multiplier.get(module)
        wanted = (fits.expected or {}).get(module, _UNKNOWN)
        # A tied table's second use is corrected under its module's name.
        key = name if len(fits.multiplier) == 1 or name.startswith(f"{module}.") else module
        correction = corrections.get(("multiplier", key))
        is_settled = any((cause, name) in corrections for cause in _CAUSES)
        expected, shift = wanted.multiplier, 0.0
        if correction is not None or (is_settled and expected is not None):
            expected = _corrected(fit, expected, correction or 0.0)
        if expected is not None and wanted.multiplier is not None:
            shift = wanted.multiplier - expected
        for reading in _reading(fit, expected, "multiplier" in causes):
            multipliers += (replace(reading, module=module if len(fits.multiplier) > 1 else ""),)
        if wanted.init is not None:
            inits.append(wanted.init + shift)
        if wanted.lr is not None:
            lrs.append(wanted.lr + shift * UPDATE_MODELS[fits.update_model].power)
    init = _corrected(fits.init, next(iter(inits), None), corrections.get(("init", name)))
    lr = _corrected(fits.lr, next(iter(lrs), None), corrections.get(("learning-rate", name)))
    return [
        multipliers,
        _reading(fits.init, init, "init" in causes),
        _reading(fits.lr, lr, "learning-rate" in causes or "scheduler" in causes),
    ]


def _share(share: Share | None, blamed: bool) -> tuple[Reading, ...]:
    """Return the cell for a share and its band."""
    if share is None:
        return ()
    state: State = "unblamed" if share.excess > share.error else "right"
    if blamed and share.excess > 0:
        state = "wrong"
    return (Reading((share.exponent,), span([share.low, share.high], signed), state),)


def tensor_rows(report: ReportData, axis: Axis) -> list[Row]:
    """Return a row for each tensor. A report of version 1 has only their shares."""
    summary = summary_along(report, axis)
    findings = report.findings
    advice: Corrections = {(f.cause, name): x for f in findings for name, x in f.corrections}
    named = [(finding.cause, set(finding.tensors)) for finding in findings]
    shares = {share.tensor: share for share in shares_along(report, axis)}
    rename = over_blocks(report, axis)
    # A finding does not say along which axis it lies, so with two the exponents must show that.
    has_both_axes = len(axes_in(report)) > 1
    if has_both_axes:
        advice = {}
    rows = []
    for name in summary.tensors if summary else shares:
        causes = [cause for cause, tensors in named if name in tensors]
        cells: list[tuple[Reading, ...]] = [(), (), ()]
        if summary:
            cells = _constants(name, summary.tensors[name], causes, advice)
        if has_both_axes:
            right = [c for c, cell in zip(_CAUSES, cells, strict=True) if not _is_wrong(cell)]
            causes = [cause for cause in causes if cause not in right]
        cells.append(_share(shares.get(name) or shares.get(rename(name)), bool(causes)))
        rows.append(Row(name, tuple(cells), tuple(dict.fromkeys(causes))))
    return rows


def lr_excesses(report: ReportData, axis: Axis) -> dict[str, float]:
    """Return the excess exponent of each learning rate that a finding blames.

    It is 0 for one that is wrong only at other steps than those that were trained.
    """
    return {
        row.name: sum(reading.excess for reading in row.cells[2] if reading.state == "wrong")
        for row in tensor_rows(report, axis)
        if {"learning-rate", "scheduler"} & {*row.causes}
    }


def scale_rows(report: ReportData, axis: Axis) -> list[Row]:
    """Return rows for the constants of no tensor: attention scales, or the branches' multiplier."""
    if not (summary := summary_along(report, axis)):
        return []

    def row(
        name: str, fit: PowerLaw | None, expected: float | None, cause: str, blamed: bool
    ) -> Row:
        cell = _reading(fit, expected, blamed)
        return Row(name, (cell,), (cause,) if _is_wrong(cell) else ())

    if axis == "depth":
        expected = summary.expected_branches
        blamed = expected is not None and any(f.cause == "multiplier" for f in report.findings)
        return [row("residual branches", summary.branches, expected, "multiplier", blamed)]
    wrong = any(finding.cause == "attention-scale" for finding in report.findings)
    wanted = summary.expected_attention or {}
    return [
        row(f"attention scale of {key or ROOT}", fit, wanted.get(key), "attention-scale", wrong)
        for key, fit in summary.attention.items()
    ]


def _merged(rows: Sequence[Row]) -> Row:
    """Return one row that stands for like rows, and holds them as its members."""

    def merge(readings: Sequence[Reading]) -> Reading:
        values = tuple(value for reading in readings for value in reading.values)
        return replace(readings[0], values=values)

    columns = zip(*(row.cells for row in rows), strict=True)
    cells = tuple(tuple(map(merge, zip(*column, strict=True))) for column in columns)
    return Row(common_name([row.name for row in rows]), cells, rows[0].causes, tuple(rows))


def grouped(rows: Sequence[Row]) -> list[Row]:
    """Put the rows at fault first, and merge those of like tensors in repeated blocks."""

    def facts(row: Row) -> tuple[object, ...]:
        cells = (tuple((r.expected, r.state, r.module) for r in cell) for cell in row.cells)
        return row.causes, *cells

    if len(rows) > FEW_ROWS:
        groups = group_repeats(rows, lambda row: row.name, facts)
        rows = [_merged(group) if len(group) > 1 else group[0] for group in groups]
    return sorted(rows, key=lambda row: not row.causes)
