"""A fit's verdict in words. Python, the terminal, the page and tuned.json all show this one."""

import math
from dataclasses import dataclass, replace

from mupkit.tuning.fitting.analysis import Analysis, Cost
from mupkit.tuning.fitting.causes import find_causes
from mupkit.tuning.fitting.doubts import find_doubts, larger_but_worse
from mupkit.tuning.fitting.next_runs import find_next_runs
from mupkit.tuning.fitting.runs import as_text
from mupkit.tuning.fitting.valleys import Valley
from mupkit.tuning.fitting.verdicts import Verdict


@dataclass(frozen=True, kw_only=True)
class Conclusion:
    verdict: Verdict
    headline: str
    verdicts: dict[str, Verdict]
    """By setting."""
    findings: list[str]
    causes: list[str]
    next_runs: list[str]
    doubts: list[str]
    """Reasons not to trust the optima."""
    unshown: list[str]
    """The findings on settings that were compared across sizes, and are not shown to transfer."""

    @property
    def warnings(self) -> list[str]:
        return self.doubts + self.unshown


def _movement(analysis: Analysis, name: str) -> str:
    """Say how a setting's optimum goes with size."""
    judged, runs = analysis.judgements[name], analysis.runs
    if len(judged.valleys) < 2:
        return "it was varied at fewer than two sizes that trained"
    if judged.trend is None:
        sizes = judged.valleys[0].size, judged.valleys[-1].size
        first, last = (
            f"{as_text(analysis.estimates(size)[name].value)} at {runs.describe(size)}"
            for size in sizes
        )
        return f"it is best at {first}, and {last}"
    powers = [judged.trend.describe(axis, size) for axis, size in enumerate(analysis.axes.free)]
    scale = runs.scales[name]
    movement = f"the best {scale.label(name)} goes as {' x '.join(powers)}"
    if scale.kind == "linear":
        movement = f"the best 2^({name} / {as_text(scale.unit)}) goes as {' x '.join(powers)}"
    return f"{movement}, as far as the grid shows" if judged.is_bound else movement


def _price(cost: Cost, valley: Valley) -> str:
    if math.isnan(cost.loss):
        return "was not tried"
    if math.isinf(cost.loss):
        return "diverges, or does not train"
    share = f" ({cost.loss / abs(valley.loss):.2%})" if abs(valley.loss) > cost.loss / 10 else ""
    return f"costs {'at least ' if cost.is_bound else ''}{cost.loss:.4f} in loss{share}"


def _carrying(analysis: Analysis, names: list[str]) -> str:
    """Say what the smallest size's best values of some settings cost at the largest."""
    found = analysis.carrying(names)
    if found is None:
        return ""
    small, large, cost = found
    runs, estimates = analysis.runs, analysis.estimates(small.size)
    values = " and ".join(f"{name} {as_text(estimates[name].value)}" for name in names)
    if len(names) > 2:
        values = "all the settings"
    way = f"from {runs.describe(small.size)} to {runs.describe(large.size)}"
    return f"Carrying {values} {way} {_price(cost, large)}."


def _finding(analysis: Analysis, name: str) -> str:
    verdict = analysis.verdicts[name]
    opening = f"{name} is {verdict}" if verdict == "inconclusive" else f"{name} {verdict}"
    return f"{opening}: {_movement(analysis, name)}. {_carrying(analysis, [name])}".strip()


def _headline(analysis: Analysis) -> str:
    verdict = analysis.verdict
    first, *others = analysis.runs.sizes
    size = first if first in ("width", "depth") and not others else "size"
    if not analysis.valleys:
        return "no settings trained without diverging"
    headline = {
        "transfers": f"the best settings hold across {size}s",
        "drifts": f"the best settings change with the {size}",
        "inconclusive": "the runs cannot tell whether the best settings transfer",
    }[verdict]
    if larger_but_worse(analysis):
        headline += f", {'but' if verdict == 'transfers' else 'and'} a larger model is worse"
    return headline


def conclude(analysis: Analysis) -> Conclusion:
    findings = {name: _finding(analysis, name) for name in analysis.varied if analysis.valleys}
    doubts, axes = find_doubts(analysis), analysis.axes
    more = [_carrying(analysis, analysis.varied)] if len(findings) > 1 else []
    if axes.tied:
        more.append(
            f"{' and '.join(axes.tied)} varied only together with {' and '.join(axes.free)}, so "
            "the exponents are for growing them together."
        )
    unshown = [text for name, text in findings.items() if analysis.verdicts[name] != "transfers"]
    return Conclusion(
        verdict=analysis.verdict,
        headline=_headline(analysis),
        verdicts=analysis.verdicts,
        findings=[*findings.values(), *filter(None, more)],
        causes=find_causes(analysis),
        next_runs=find_next_runs(analysis),
        doubts=doubts,
        unshown=unshown if len(analysis.valleys) > 1 else [],
    )


def with_retest(conclusion: Conclusion, retest: Analysis, what: str) -> Conclusion:
    """Add a second, smaller experiment. It can show a drift, and is too small to clear one."""
    found = conclude(retest)
    findings = [f"{what}, {text}" for text in found.findings]
    conclusion = replace(conclusion, findings=conclusion.findings + findings)
    if found.verdict != "drifts":
        return conclusion
    return replace(
        conclusion,
        verdict="drifts",
        headline=found.headline,
        verdicts=conclusion.verdicts | found.verdicts,
        causes=[*dict.fromkeys(conclusion.causes + found.causes)],
        unshown=conclusion.unshown + [text[0].lower() + text[1:] for text in findings],
    )
