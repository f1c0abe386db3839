"""Check a command, correct what is wrong, and check it again under the file that does so."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.record_files import load_records
from mupkit.check.report import Report, require_room
from mupkit.errors import MupkitError
from mupkit.fix.corrections import Correction, derive
from mupkit.fix.kernels import assume_hidden_layers
from mupkit.fix.kinds import Heads, Kind, heads_of, kinds_of
from mupkit.fix.plan_text import plan_text
from mupkit.standalone.writer import SETUP, setup_text
from mupkit.util.folders import OutputFolder

BEFORE = "before"
_RECORDS = "records"
_ROUNDS = 3  # one fault can hide another, as a wrong multiplier hides a large eps

RunCheck = Callable[[Path, Sequence[str]], Report]
"""Takes the folder for its records, and the words that go before the command."""


@dataclass(frozen=True)
class Fix:
    base_width: int
    kinds: list[Kind]
    heads: list[Heads]
    one_rate: bool
    """The corrections assume that the schedule always writes one rate into all groups."""
    after: Report
    """The check under the file. Its `control` is the check without."""

    @property
    def text(self) -> str:
        """That of `mup_setup.py`."""
        causes = ", ".join(dict.fromkeys(finding.cause for finding in self.after.findings))
        widths = ", ".join(map(str, self.after.settings["widths"]))
        checked = f"At widths {widths}, the check under this file gave: {self.after.verdict}"
        checked += f" ({causes})." if causes else "."
        plan = plan_text(self.kinds, self.heads, self.base_width, checked)
        return setup_text(replace(plan, one_rate=self.one_rate))

    def save(self, folder: Path) -> None:
        self.after.save(folder)
        OutputFolder(folder).write({SETUP: self.text.encode()})


def require_room_for_fix(folder: Path) -> None:
    """Raise if a fix would replace anything but the untouched files of an earlier one."""
    output = OutputFolder(folder)
    if others := sorted(output.record.keys() - {SETUP}):
        raise MupkitError(
            f"{folder} holds the {others[0]} of another command. Choose another --out."
        )
    output.require_ours([SETUP])
    require_room(folder)
    require_room(folder / BEFORE)


def _evidence(report: Report, folder: Path) -> Evidence:
    if report.settings["interrupted"]:
        raise KeyboardInterrupt
    accepted, target = report.settings["embedding_lr_exponent"], report.settings["target_width"]
    evidence = Evidence(load_records(folder / _RECORDS), "width", accepted, target_width=target)
    assume_hidden_layers(evidence)
    return evidence


def check_before(run_check: RunCheck, folder: Path) -> Report:
    report = run_check(folder / BEFORE / _RECORDS, ())
    report.save(folder / BEFORE)
    return report


def _require_fixable(evidence: Evidence) -> None:
    if not evidence.tensors:
        raise MupkitError(
            "Fewer than two widths trained, so nothing shows how the tensors scale. Follow the "
            "findings above, or give narrower --widths."
        )
    if by_hand := evidence.watched[-1].by_hand:
        raise MupkitError(
            f"No torch optimizer holds {by_hand[0]}, so its step cannot be scaled from outside. "
            "Step it with a torch.optim.Optimizer, or make the edits that the findings above name."
        )


def _check_under(text: str, run_check: RunCheck, folder: Path) -> Report:
    """Check the command as it will be run. A draft of the file replaces no earlier one."""
    with tempfile.TemporaryDirectory(prefix="mupkit-") as drafts:
        file = Path(drafts, SETUP)
        file.write_text(text)
        # With -E, the watcher does not enter the launcher, and does enter the command.
        return run_check(folder / _RECORDS, [sys.executable, "-E", str(file), "--exec", "--"])


def fix_command(run_check: RunCheck, before: Report, base_width: int, folder: Path) -> Fix:
    """Return the fix of a command, of which `check_before` has made the report."""
    evidence = _evidence(before, folder / BEFORE)
    _require_fixable(evidence)
    heads = heads_of(evidence)
    corrections: dict[str, Correction] = {}
    more = derive(evidence, before.findings, is_first=True)
    for _ in range(_ROUNDS):
        corrections |= {name: corrections.get(name, Correction()) + c for name, c in more.items()}
        kinds = kinds_of(evidence, base_width, corrections)
        after = _check_under(setup_text(plan_text(kinds, heads, base_width, "")), run_check, folder)
        more = derive(_evidence(after, folder), after.findings, is_first=False)
        if not more:
            break
    after.control = before
    after.settings["base_width"], after.settings["fixed"] = base_width, True
    is_overwritten = any(finding.cause == "scheduler" for finding in before.findings)
    one_rate = is_overwritten and len(set(evidence.runs[-1].rates.values())) == 1
    return Fix(base_width, kinds, heads, one_rate, after)
