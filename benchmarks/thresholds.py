"""The zoo's nearest correct case and nearest fault for each threshold.

`python -m benchmarks.thresholds [NAME ...]` moves one threshold at a time, up and down, until a
correct model stops passing, and until a fault stops leading with its cause and module.
"""

import math
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from mupkit.check import api, diagnose
from mupkit.check.diagnose.verdict import diagnose as rediagnose
from mupkit.check.records import Axis, RunRecord
from mupkit.check.report import Report
from mupkit.check.thresholds import THRESHOLDS
from mupkit.errors import MupkitError
from zoo import cases, deep

FARTHEST = 100.0
HALVINGS = 8
# Limits on time, which decide no verdict in the zoo.
BUDGETS = ("min_audit_steps", "max_blind_audit_steps", "max_audit_steps")


@dataclass
class Trial:
    suite: ModuleType
    name: str
    architecture: Any
    records: list[RunRecord]
    axis: Axis

    @property
    def is_fault(self) -> bool:
        return self.name in self.suite.FAULTS

    def is_right(self, rerun: bool) -> bool:
        case = (self.suite.FAULTS | self.suite.CORRECT)[self.name]
        try:
            if rerun:
                report = self.suite.check(self.architecture, case.dials, seeds=3, steps=4)
            else:
                diagnosis = rediagnose(self.records, self.axis)
                report = Report(diagnosis.findings, [doubt.text for doubt in diagnosis.doubts])
        except MupkitError:
            return False
        if self.is_fault:
            return bool(self.suite.leads_rightly(report, case, self.architecture))
        return report.verdict == "pass"


@cache
def trials() -> list[Trial]:
    torch.set_num_threads(1)
    listed = []
    for suite in (cases, deep):
        for table in (suite.FAULTS, suite.CORRECT):
            for name, architecture in suite.pairs(table):
                with mock.patch.object(api, "judge", wraps=api.judge) as judge:  # type: ignore[attr-defined]
                    suite.check(architecture, table[name].dials, seeds=3, steps=4)
                records, (axis,), *_ = judge.call_args.args
                listed.append(Trial(suite, name, architecture, records, axis))
    return [trial for trial in listed if trial.is_right(rerun=False)]


@contextmanager
def moved(name: str, factor: float) -> Iterator[None]:
    value = getattr(THRESHOLDS, name)
    scaled = (
        {k: v * factor for k, v in value.items()} if isinstance(value, dict) else value * factor
    )
    with mock.patch.dict(vars(THRESHOLDS), {name: scaled}):
        yield


def nearest(name: str, among: list[Trial], rerun: bool) -> str:
    def holds(trial: Trial, log_factor: float) -> bool:
        with moved(name, math.exp(log_factor)):
            return trial.is_right(rerun)

    distance, found = math.log(FARTHEST), "none"
    for trial in among:
        for sign in (1, -1):
            if holds(trial, sign * distance):
                continue
            right, wrong = 0.0, distance
            for _ in range(HALVINGS):
                middle = (right + wrong) / 2
                right, wrong = (middle, wrong) if holds(trial, sign * middle) else (right, middle)
            if wrong < 0.99 * distance or found == "none":
                found = (
                    f"x{math.exp(sign * wrong):.2g}: {trial.name} ({trial.architecture.__name__})"
                )
            distance = wrong
    return found


def row(name: str) -> str:
    folder = Path(diagnose.__file__).parent
    # The others act while a run is measured, so the checks are repeated, on the quickest model.
    rerun = not any(f"THRESHOLDS.{name}" in path.read_text() for path in folder.glob("*.py"))
    among = [trial for trial in trials() if not rerun or trial.architecture is cases.MLP]  # type: ignore[attr-defined]
    cells = [nearest(name, [t for t in among if t.is_fault == x], rerun) for x in (False, True)]
    return f"| `{name}` | {getattr(THRESHOLDS, name)} | {' | '.join(cells)} |"


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in vars(THRESHOLDS) if name not in BUDGETS]
    print("| Threshold | Value | Nearest correct case | Nearest fault |\n|---|---|---|---|")
    with ProcessPoolExecutor() as pool:
        for line in pool.map(row, names):
            print(line, flush=True)
