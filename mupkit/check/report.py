"""The result of a check, and its stored form."""

import io
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from mupkit import files
from mupkit.check.diagnose.bands import Share
from mupkit.check.findings import Finding, Verdict
from mupkit.errors import MupkitError, describe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 1


@dataclass(repr=False, eq=False)
class Report:
    """See docs/reports.md."""

    findings: list[Finding]
    """Root cause first."""
    doubts: list[str] = field(default_factory=list)
    """Why the evidence falls short, and what to raise."""
    notes: list[str] = field(default_factory=list)
    frame: pd.DataFrame = field(default_factory=pd.DataFrame)
    """One row per width, seed, t and module."""
    shares: list[Share] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Module outputs that were not measured, each with the reason."""
    settings: dict[str, Any] = field(default_factory=dict)
    control: "Report | None" = None
    """The same check of the plain model, where the command line ran one."""

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.findings else "inconclusive" if self.doubts else "pass"

    def __repr__(self) -> str:
        reasons = [finding.message for finding in self.findings] or self.doubts
        return "\n".join(
            [f"Verdict: {self.verdict}", *(f"- {line}" for line in reasons + self.notes)]
        )

    def plot(self) -> "Figure":
        """The curves, and each tensor's exponent against its band."""
        from mupkit.check.plot import draw

        if self.frame.empty:
            raise MupkitError("This report has no curves to draw.")
        return draw(self)

    def _to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "findings": [asdict(f) | {"message": f.message} for f in self.findings],
            "doubts": self.doubts,
            "notes": self.notes,
            "shares": [asdict(share) for share in self.shares],
            "skipped": self.skipped,
            "settings": self.settings,
            "control": self.control._to_dict() if self.control else None,
        }

    def save(self, folder: files.PathLike) -> None:
        """Write `report.json`, `coords.csv` and `coord_check.png`: all of them, or none."""
        parts = {"mup": self.frame} | ({"sp": self.control.frame} if self.control else {})
        table = pd.concat(parts, names=["parametrization"]).reset_index(level=0)
        contents = {
            "report.json": files.to_json(files.stamp("report", VERSION) | self._to_dict()),
            "coords.csv": files.to_csv(table),
        }
        if not self.frame.empty:
            self.plot().savefig(picture := io.BytesIO(), format="png")
            contents["coord_check.png"] = picture.getvalue()
        files.write_files(folder, contents)
        if self.frame.empty:  # an earlier run's picture would pass for this one's
            (Path(folder) / "coord_check.png").unlink(missing_ok=True)

    @classmethod
    def _from_dict(cls, content: dict[str, Any], table: pd.DataFrame, which: str) -> Self:
        rows = table[table["parametrization"] == which].drop(columns="parametrization")
        findings = [
            {k: tuple(v) if isinstance(v, list) else v for k, v in f.items() if k != "message"}
            for f in content["findings"]
        ]
        return cls(
            findings=[Finding(**finding) for finding in findings],  # type: ignore[arg-type]
            frame=rows.reset_index(drop=True),
            shares=[Share(**share) for share in content["shares"]],
            control=content["control"] and cls._from_dict(content["control"], table, "sp"),
            **{key: content[key] for key in ("doubts", "notes", "skipped", "settings")},
        )

    @classmethod
    def load(cls, folder: files.PathLike) -> Self:
        """Read what `save` wrote."""
        path = Path(folder) / "report.json"
        content = files.unstamp(files.read_json(path), "report", VERSION, path)
        try:
            table = files.read_csv(Path(folder) / "coords.csv", text=("module",))
            return cls._from_dict(content, table, "mup")
        except (KeyError, TypeError, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
            raise MupkitError(f"The report in {folder} is damaged ({describe(error)}).") from error
