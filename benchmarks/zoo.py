"""Diagnose every case of the zoo over several sets of seeds: `python -m benchmarks.zoo [SETS]`."""

import sys
from collections import Counter
from types import ModuleType

from zoo import cases, deep


def measure(suite: ModuleType, sets: int) -> bool:
    tally: Counter[str] = Counter()
    for group, table in (("faulty", suite.FAULTS), ("correct", suite.CORRECT)):
        for name, architecture in suite.pairs(table):
            for index in range(sets):
                seeds = range(3 * index, 3 * index + 3)
                report = suite.check(architecture, table[name].dials, seeds=seeds)
                right = report.verdict == "pass"
                if group == "faulty":
                    right = suite.leads_rightly(report, table[name], architecture)
                    tally["faulty, right cause and module first"] += right
                tally.update([group, f"{group}, {report.verdict}"])
                if not right:
                    print(f"{name}, {architecture.__name__}, seeds {list(seeds)}: {report}")
    for key, count in sorted(tally.items()):
        print(f"{suite.__name__}: {count:5} {key}")
    caught = tally["faulty, fail"] == tally["faulty"] and not tally["correct, fail"]
    return caught and tally["faulty, right cause and module first"] >= 0.95 * tally["faulty"]


if __name__ == "__main__":
    results = [measure(suite, int(sys.argv[1]) if sys.argv[1:] else 10) for suite in (cases, deep)]
    sys.exit(0 if all(results) else 1)
