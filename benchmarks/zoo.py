"""Diagnose every case of the zoo over several sets of seeds: `python -m benchmarks.zoo [SETS]`."""

import sys
from collections import Counter

from zoo import cases


def main(sets: int) -> int:
    tally: Counter[str] = Counter()
    for group, table in (("faulty", cases.FAULTS), ("correct", cases.CORRECT)):
        for name, architecture in cases.pairs(table):
            for index in range(sets):
                seeds = range(3 * index, 3 * index + 3)
                report = cases.check(architecture, table[name].dials, seeds=seeds)
                right = report.verdict == "pass"
                if group == "faulty":
                    right = cases.leads_rightly(report, table[name])
                    tally["faulty, right cause and module first"] += right
                tally.update([group, f"{group}, {report.verdict}"])
                if not right:
                    print(f"{name}, {architecture.__name__}, seeds {list(seeds)}: {report}")
    for key, count in sorted(tally.items()):
        print(f"{count:5} {key}")
    caught = tally["faulty, fail"] == tally["faulty"] and not tally["correct, fail"]
    named = tally["faulty, right cause and module first"] >= 0.95 * tally["faulty"]
    return 0 if caught and named else 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10))
