"""Diagnose every case of the zoo over several sets of seeds: `python -m benchmarks.zoo [SETS]`."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from zoo import cases, deep


def diagnose(job: tuple[str, str, Any, int]) -> list[str]:
    """What to count one check as."""
    torch.set_num_threads(1)
    module, name, architecture, index = job
    suite, seeds = import_module(module), range(3 * index, 3 * index + 3)
    case = (suite.FAULTS | suite.CORRECT)[name]
    report = suite.check(architecture, case.dials, seeds=seeds)
    group = "faulty" if name in suite.FAULTS else "correct"
    counts, right = [group, f"{group}, {report.verdict}"], report.verdict == "pass"
    if group == "faulty":
        right = suite.leads_rightly(report, case, architecture)
        if right:
            counts.append("faulty, right cause and module first")
    if not right:
        print(f"{name}, {architecture.__name__}, seeds {list(seeds)}: {report}", flush=True)
    return counts


def measure(suite: ModuleType, sets: int) -> bool:
    pairs = [*suite.pairs(suite.FAULTS), *suite.pairs(suite.CORRECT)]
    jobs = [(suite.__name__, *pair, index) for pair in pairs for index in range(sets)]
    with ProcessPoolExecutor() as pool:
        tally = Counter(key for keys in pool.map(diagnose, jobs) for key in keys)
    print(f"{suite.__name__}: {len(suite.FAULTS)} faults, {len(suite.CORRECT)} correct variants")
    for key, count in sorted(tally.items()):
        print(f"{suite.__name__}: {count:5} {key}", flush=True)
    caught = tally["faulty, fail"] == tally["faulty"] and not tally["correct, fail"]
    return caught and tally["faulty, right cause and module first"] >= 0.95 * tally["faulty"]


if __name__ == "__main__":
    results = [measure(suite, int(sys.argv[1]) if sys.argv[1:] else 5) for suite in (cases, deep)]
    sys.exit(0 if all(results) else 1)
