"""Diagnose every case of the zoo over several sets of seeds, on the GPU if there is one.

`python -m benchmarks.zoo [SETS [PRECISION]]`
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from mupkit import Report
from mupkit.engines import Engine
from mupkit.engines.world import local_device
from zoo import cases, deep


def outcome(report: Report) -> tuple[str, list[str]]:
    return report.verdict, [finding.cause for finding in report.findings[:1]]


def diagnose(job: tuple[str, str, Any, int, str]) -> list[str]:
    """What to count one check as."""
    torch.set_num_threads(1)
    module, name, architecture, index, precision = job
    suite, seeds = import_module(module), range(3 * index, 3 * index + 3)
    case = (suite.FAULTS | suite.CORRECT)[name]
    options = {"seeds": seeds, "engine": Engine(device=local_device(), precision=precision)}
    report = suite.check(architecture, case.dials, **options)
    group = "faulty" if name in suite.FAULTS else "correct"
    counts, right = [group, f"{group}, {report.verdict}"], report.verdict == "pass"
    if group == "faulty":
        right = suite.leads_rightly(report, case, architecture)
        if right:
            counts.append("faulty, right cause and module first")
    quick = suite.check(architecture, case.dials, quick=True, **options)
    if outcome(quick) != outcome(report):
        counts.append("quick, another verdict or first cause")
        print(f"{name}, {architecture.__name__}, seeds {list(seeds)}, quick: {quick}", flush=True)
    if len(quick.settings["seeds"]) == 1:
        counts.append(f"quick, {group}, stopped early")
    if not right:
        print(f"{name}, {architecture.__name__}, seeds {list(seeds)}: {report}", flush=True)
    return counts


def measure(suite: ModuleType, sets: int, precision: str) -> bool:
    pairs = [*suite.pairs(suite.FAULTS), *suite.pairs(suite.CORRECT)]
    jobs = [(suite.__name__, *pair, index, precision) for pair in pairs for index in range(sets)]
    with ProcessPoolExecutor() as pool:
        tally = Counter(key for keys in pool.map(diagnose, jobs) for key in keys)
    print(f"{suite.__name__}: {len(suite.FAULTS)} faults, {len(suite.CORRECT)} correct variants")
    for key, count in sorted(tally.items()):
        print(f"{suite.__name__}: {count:5} {key}", flush=True)
    caught = tally["faulty, fail"] == tally["faulty"] and not tally["correct, fail"]
    caught = caught and not tally["quick, another verdict or first cause"]
    return caught and tally["faulty, right cause and module first"] >= 0.95 * tally["faulty"]


if __name__ == "__main__":
    sets = int(sys.argv[1]) if sys.argv[1:] else 5
    precision = sys.argv[2] if sys.argv[2:] else "fp32"
    results = [measure(suite, sets, precision) for suite in (cases, deep)]
    sys.exit(0 if all(results) else 1)
