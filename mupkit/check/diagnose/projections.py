"""Say which trends bite at the target's width, and from which width each would."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from mupkit.check.diagnose import clipping, trends
from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.trends import Trend
from mupkit.check.diagnose.wording import about, at_size, correction, power, snapped
from mupkit.check.findings import Finding
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util import limits, names

Quantity = Literal["eps", "decay", "logits", "bf16", "clipping"]
_SUBJECTS: dict[Quantity, str] = {
    "eps": "Adam's eps",
    "decay": "lr times decay",
    "logits": "attention logits",
    "bf16": "rounding to bf16",
    "clipping": "clipping",
}


@dataclass(frozen=True)
class Projection:
    """One row of `Report.projections`: a quantity, in the tensor or module where it bites first."""

    quantity: Quantity
    name: str
    widest_width: int
    widest: float
    """Its value at that width, the widest that was run."""
    target: float | None
    """Its value at the target's width, if one was given."""
    bites_from: int | None
    """The first width at which it does harm, if there is one."""
    applies: bool = True
    """False for bf16 where the weights are kept in float32, or the optimizer keeps small steps."""


def _first_biting(trend: Trend, least: int) -> int | None:
    """Return the first size at which a trend bites, to two digits."""
    sizes = range(least, limits.TARGET_WIDTH + 1)
    if not (sizes and trend.bites(sizes[-1])):
        return None
    size = sizes[bisect_left(sizes, True, key=trend.bites)]
    unit = 10 ** max(0, len(str(size)) - 2)
    return size if size == least else math.ceil(size / unit) * unit


def _rounds_in_bf16(evidence: Evidence, trend: Trend) -> bool:
    """Whether a tensor is kept in bf16, by an optimizer that rounds each step to the nearest."""
    tensor = evidence.tensors[trend.name]
    in_bf16 = any(update.precision == trends.BF16_EPS for _, update in tensor.updates)
    return in_bf16 and not tensor.behaviour.keeps_small_steps


def project(evidence: Evidence, target: int | None) -> list[Projection]:
    """Return a row for each quantity that the model has."""
    narrowest, widest = evidence.sizes[0], evidence.sizes[-1]
    size = max(target or 0, widest)
    # Each with how bad a value is, for where none bites.
    found: dict[Quantity, tuple[Iterator[Trend], Callable[[Trend], float]]] = {
        "eps": (trends.eps(evidence), lambda trend: -trend.at(size)),
        "decay": (trends.decay(evidence), lambda trend: abs(trend.exponent)),
        "logits": (trends.logits(evidence), lambda trend: trend.at(size)),
        "bf16": (trends.rounding(evidence), lambda trend: -trend.at(size)),
        "clipping": (clipping.trend(evidence), lambda trend: -trend.at(size)),
    }
    rows = []
    for quantity, (series, badness) in found.items():
        firsts = {
            trend: _first_biting(trend, narrowest)
            for trend in series
            if math.isfinite(trend.at(size))
        }
        if firsts:
            worst = min(firsts, key=lambda trend: (firsts[trend] or math.inf, -badness(trend)))
            applies = quantity != "bf16" or _rounds_in_bf16(evidence, worst)
            values = worst.at(widest), worst.at(target) if target else None
            rows.append(Projection(quantity, worst.name, widest, *values, firsts[worst], applies))
    return rows


def projection_notes(rows: Collection[Projection]) -> Iterator[str]:
    """Yield one note on what would bite in a wider model."""
    biting = [row for row in rows if row.bites_from and row.applies]
    parts = [f"{_SUBJECTS[r.quantity]} from width {r.bites_from} ({r.name})" for r in biting]
    if parts:
        yield (
            f"Would bite in a wider model: {'; '.join(parts)}. To judge the width that you will "
            "run, give --target-width, or target_width=."
        )


def _biting(series: Iterator[Trend], size: int) -> list[Trend]:
    return [trend for trend in series if trend.bites(size)]


def epsilon(evidence: Evidence, size: int, *, forward_is_wrong: bool) -> Finding | None:
    """Return a finding if Adam's eps shrinks the steps of a model of this size."""
    damped = _biting(trends.eps(evidence), size)
    if forward_is_wrong:  # gradients that are small for another reason are no fault of eps
        damped = [t for t in damped if t.at(evidence.sizes[0]) <= THRESHOLDS.undamped_step]
    if not damped:
        return None
    tensors = [evidence.tensors[trend.name] for trend in damped]
    worst = min(damped, key=lambda trend: trend.at(size))
    widest = evidence.sizes[-1]
    gradient = min(
        t.mean_at(widest, lambda u: u.gradient * trends.later_growth(u)) for t in tensors
    )
    advised = 10.0 ** math.floor(
        math.log10(gradient * trends.raised(size / widest, worst.exponent)) - 2
    )
    exponent = math.log(worst.at(size) / worst.at(evidence.sizes[0]), size / evidence.sizes[0])
    return about(
        evidence,
        "epsilon",
        tensors,
        f"Adam's eps outweighs the gradients of {{}}: their steps shrink as "
        f"{power(evidence.axis, exponent, 0.1)}, to {worst.at(size):.2g} of the lr "
        f"{at_size(evidence, size)}.",
        f"Lower eps to {advised:g}, and divide it by width / base width.",
        exponent,
        0.0,
    )


def decay_shift(evidence: Evidence, size: int, wrong_lrs: Collection[str]) -> Finding | None:
    """Return a finding if decay has another timescale at this width than where it is tuned."""
    shifted = [t for t in _biting(trends.decay(evidence), size) if t.name not in wrong_lrs]
    if not shifted:
        return None
    worst, widest = max(shifted, key=lambda trend: abs(trend.exponent)), evidence.sizes[-1]
    finding = about(
        evidence,
        "weight-decay",
        [evidence.tensors[trend.name] for trend in shifted],
        f"learning rate times decay of {{}} goes as {power('width', worst.exponent)}, from "
        f"{worst.at(widest):.2g} at width {widest} to {worst.at(size):.2g} "
        f"{at_size(evidence, size)}. Decay then acts over another number of steps than in tuning.",
        f"Keep lr times decay fixed: take the decay and {correction('width', worst.exponent)}.",
        worst.exponent,
        0.0,
    )
    return replace(finding, corrections=tuple((t.name, -snapped(t.exponent)) for t in shifted))


def large_logits(evidence: Evidence, size: int) -> Finding | None:
    """Return a finding if attention's logits grow until its softmax saturates."""
    if not (growing := _biting(trends.logits(evidence), size)):
        return None
    worst = max(growing, key=lambda trend: trend.at(size))
    modules = tuple(dict.fromkeys(trend.name for trend in growing))
    return Finding(
        "attention-scale",
        modules,
        f"the attention logits of {names.summarize(modules)} grow as "
        f"{power('width', worst.exponent, 0.1)}, to a mean of {worst.at(size):.2g} "
        f"{at_size(evidence, size)}, where the softmax saturates.",
        "Look for a temperature or a bias on the logits that depends on the width, or normalize "
        "the queries and keys.",
        measured=worst.exponent,
        expected=0.0,
    )


def lost_updates(evidence: Evidence, size: int) -> Finding | None:
    """Return a finding if weights that are kept in bf16 round most of a step away."""
    lost = [t for t in _biting(trends.rounding(evidence), size) if _rounds_in_bf16(evidence, t)]
    if not lost:
        return None
    worst = min(lost, key=lambda trend: trend.at(size))
    return about(
        evidence,
        "precision",
        [evidence.tensors[trend.name] for trend in lost],
        f"the weights of {{}} are kept in bf16, and their steps shrink against them as "
        f"{power('width', worst.exponent, 0.1)}. A step moves only {worst.at(size):.0%} of them "
        f"{at_size(evidence, size)}.",
        "Keep master weights in float32.",
        worst.exponent,
        0.0,
    )
