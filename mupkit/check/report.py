"""The result of a check, and its stored form."""

import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
from pydantic import ConfigDict, SerializerFunctionWrapHandler, field_serializer

from mupkit.check.diagnose.fit_summary import Summary
from mupkit.check.diagnose.projections import Projection
from mupkit.check.diagnose.shares import Share
from mupkit.check.findings import Finding, Verdict
from mupkit.check.report_data import ReportData, caveats, reasons
from mupkit.check.thresholds import THRESHOLDS
from mupkit.errors import MupkitError, MupkitWarning, describe
from mupkit.util import files, folders
from mupkit.util.stored import Data, Versioned
from mupkit.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REPORT = "report.json"
_TABLE = "coords.csv"
_PICTURE = "coord_check.png"
PAGE = "coord_check.html"
_BESIDE = (_TABLE, _PICTURE, PAGE)
_SAVE_WAIT = 60
"""Seconds. Every rank of a job may save its copy of a report."""


class _Content(Data):
    """The stored form of a report, or of its control."""

    model_config = ConfigDict(extra="ignore", from_attributes=True)

    verdict: Verdict
    findings: list[Finding]
    doubts: list[str]
    notes: list[str]
    shares: list[Share]
    skipped: dict[str, str]
    settings: dict[str, Any]
    control: "_Content | None"
    # Version 1 has none of these.
    evidence: Summary | None = None
    thresholds: dict[str, Any] | None = None
    mupkit_version: str | None = None
    # Nor has version 2 these.
    projections: list[Projection] = []
    unseen: list[str] = []

    @field_serializer("findings", mode="wrap")
    def _with_messages(self, findings: list[Finding], dump: SerializerFunctionWrapHandler) -> Any:
        pairs = zip(dump(findings), findings, strict=True)
        return [fields | {"message": finding.message} for fields, finding in pairs]


class _ReportFile(Versioned, _Content):
    FORMAT = "report"
    VERSION = 3
    model_config = _Content.model_config

    checksums: dict[str, str] | None = None
    """Of the files beside this one. Version 1 has none."""

    @property
    def record(self) -> folders.Record:
        """The files that this report wrote, each with any checksum."""
        if self.checksums is None:
            return {name: [] for name in (_REPORT, _TABLE, _PICTURE)}
        return {name: [value] for name, value in self.checksums.items()} | {_REPORT: []}


def require_room(folder: files.PathLike) -> None:
    """Raise if a report would replace anything but the untouched files of an earlier report."""
    record: folders.Record = {}
    with suppress(MupkitError):
        record = _ReportFile.load(Path(folder) / _REPORT).record
    folders.require_ours(Path(folder), (_REPORT, *_BESIDE), record)


def _warn_of_damage(folder: Path, name: str, record: folders.Record) -> None:
    """Warn if the picture or the page is damaged. Both follow from the other files."""
    try:
        fault = folders.obstacle(folder, name, record) if name in record else None
    except MupkitError:
        fault = f"its {name} cannot be read"
    if fault:
        warnings.warn(f"The report in {folder} is whole, but {fault}.", MupkitWarning, 3)


def provenance() -> dict[str, Any]:
    """Return the fields that say what reached a new report's verdict."""
    return {"thresholds": asdict(THRESHOLDS), "mupkit_version": __version__}


@dataclass(repr=False, eq=False)
class Report(ReportData):
    """What `coord_check` or `doctor` found. Printing it gives the verdict and the reasons.

    A notebook shows it as tables, and `save` writes it as a page for a browser.

    Args:
        findings: One for each cause, the root cause first.
        doubts: Why the evidence falls short, and what to raise.
        notes: What was left out, assumed or not examined.
        frame: Mean absolute activations: one row for each width, seed, t and module.
        shares: Each tensor's share of the loss change, with its accepted band.
        skipped: Module outputs that were not measured, each with the reason.
        settings: The sizes, seeds, steps and engine.
        control: The same check of the plain model, where the command line ran one.
        evidence: Each tensor's multiplier, init and learning-rate fits, and the schedule.
        thresholds: The numbers that decided the verdict.
        mupkit_version: The version that reached it.
        projections: Adam's eps, lr times decay, attention logits and rounding to bf16: each at the
            widest width and at `target_width`, with the first width at which it bites.
        unseen: The part of the schedule that was not seen, and how to see it.

    Raises:
        MupkitError: From `save`, if it would replace someone else's file; from `load`, if a file
            is missing or damaged; from `plot`, if there is nothing to draw.

    Example:
        >>> import mupkit, torch
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(4, 64, 8)]
        >>> adamw = lambda model: torch.optim.AdamW(model.parameters())
        >>> mupkit.coord_check(build, [32, 128], data=batches, optimizer=adamw).save("results")
        >>> report = mupkit.Report.load("results")
        >>> report.verdict, round(report.evidence.tensors["1.weight"].init.exponent, 1)
        ('fail', -0.5)
    """

    def __repr__(self) -> str:
        lines = [f"- {line}" for line in caveats(self) + reasons(self) + self.notes]
        return "\n".join([f"Verdict: {self.verdict}", *lines])

    def _repr_html_(self) -> str:
        from mupkit.check.render.page import as_cell

        return as_cell(self)

    def plot(self) -> "Figure":
        """Return a figure of the curves, and of each tensor's exponent against its band."""
        from mupkit.check.render.figure import draw

        if self.frame.empty:
            raise MupkitError("This report has no curves to draw.")
        return draw(self)

    def save(self, folder: files.PathLike) -> None:
        """Write `report.json`, `coords.csv`, `coord_check.html` and `.png`: all, or none."""
        from mupkit.check.render.page import as_page

        parts = {"mup": self.frame}
        if self.control:
            parts["sp"] = self.control.frame
        table = pd.concat(parts, names=["parametrization"]).reset_index(level=0)
        contents = {_TABLE: files.to_csv(table), PAGE: as_page(self)}
        if not self.frame.empty:
            from mupkit.view.picture import as_png

            contents[_PICTURE] = as_png(self.plot())
        checksums = {name: folders.content_checksum(name, c) for name, c in contents.items()}
        stored = _ReportFile.model_validate(self).model_copy(update={"checksums": checksums})
        with folders.locked(files.prepare_folder(folder), "report", _SAVE_WAIT):
            require_room(folder)
            for name in (_REPORT, *_BESIDE):
                files.remove_drafts(Path(folder) / name)
            # Wherever a kill comes, report.json has the checksum of each file beside it.
            earlier = folders.checksums(Path(folder), folders.names_in(Path(folder), *_BESIDE))
            stale = [name for name in earlier if earlier[name] != checksums.get(name)]
            files.write_files(folder, {_REPORT: stored.to_json()} | contents, stale)

    @classmethod
    def _from_content(cls, content: _Content, table: pd.DataFrame, which: str) -> Self:
        rows = table[table["parametrization"] == which].drop(columns="parametrization")
        control = cls._from_content(content.control, table, "sp") if content.control else None
        fields = {k: v for k, v in content if k not in ("verdict", "control", "checksums")}
        return cls(**fields, frame=rows.reset_index(drop=True), control=control)

    @classmethod
    def load(cls, folder: files.PathLike) -> Self:
        """Return the report that `save` wrote to a folder."""
        content = _ReportFile.load(Path(folder) / _REPORT)
        record = content.record
        if _TABLE in record and (fault := folders.obstacle(Path(folder), _TABLE, record)):
            raise MupkitError(f"The report in {folder} fails its checksum: {fault}.")
        for name in (_PICTURE, PAGE):
            _warn_of_damage(Path(folder), name, record)
        try:
            table = files.read_csv(Path(folder) / _TABLE, text=("module",))
            return cls._from_content(content, table, "mup")
        except (KeyError, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
            raise MupkitError(f"The report in {folder} is damaged ({describe(error)}).") from error
