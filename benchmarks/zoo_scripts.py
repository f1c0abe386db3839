"""Check each case of the zoo as an unedited script: `python -m benchmarks.zoo_scripts`."""

import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.zoo import outcome
from mupkit import Report
from mupkit.check.defaults import SEEDS, STEPS
from mupkit.check.script.check import ScriptCheck
from zoo import cases, deep


def diagnose(suite: ModuleType, name: str, architecture: Any) -> list[str]:
    """What to count this case as."""
    widths, depths = ([], deep.DEPTHS) if suite is deep else (cases.WIDTHS, [])
    command = [sys.executable, "-m", "zoo.script", name, architecture.__name__, "--seed={seed}"]
    command.append("--size={depth}" if depths else "--size={width}")

    def check(seeds: int) -> Report:
        with tempfile.TemporaryDirectory() as folder:
            script = ScriptCheck(command, widths, depths, seeds, STEPS, timeout=300)
            return script.run(Path(folder), lambda text: None)

    report = check(SEEDS)
    group = "faulty" if name in suite.FAULTS else "correct"
    counts, right = [group, f"{group}, {report.verdict}"], report.verdict == "pass"
    if group == "faulty":
        right = suite.leads_rightly(report, suite.FAULTS[name], architecture)
        if right:
            counts.append("faulty, right cause and module first")
    if len(report.settings["seeds"]) == 1:
        counts.append(f"{group}, one seed")
        if outcome(fuller := check(int(SEEDS))) != outcome(report):
            counts.append("another verdict or first cause with three seeds")
            print(f"{name}, {architecture.__name__}, three seeds: {fuller}", flush=True)
    if not right:
        print(f"{name}, {architecture.__name__}: {report}", flush=True)
    return counts


def measure(suite: ModuleType) -> bool:
    """Each case runs on one of its architectures, in turn."""
    jobs = []
    for table in (suite.FAULTS, suite.CORRECT):
        for index, name in enumerate(table):
            architectures = [kind for other, kind in suite.pairs(table) if other == name]
            jobs.append((suite, name, architectures[index // 2 % len(architectures)]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tally = Counter(key for keys in pool.map(lambda job: diagnose(*job), jobs) for key in keys)
    for key, count in sorted(tally.items()):
        print(f"{suite.__name__}: {count:5} {key}", flush=True)
    named = tally["faulty, right cause and module first"] >= 0.95 * tally["faulty"]
    is_steady = not tally["another verdict or first cause with three seeds"]
    return named and is_steady and not tally["correct, fail"]


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    results = [measure(suite) for suite in (cases, deep)]
    sys.exit(0 if all(results) else 1)
