"""The factor that clipping puts on the gradients, and how it depends on the size.

The gradient's norm is a sum over tensors, so one whose own norm grows hardly shows in a narrow
model, and takes over in a wide one.
"""

import math
from collections.abc import Iterator
from statistics import geometric_mean

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.tensor_evidence import TensorEvidence, fit
from mupkit.check.diagnose.trends import Trend, raised
from mupkit.check.diagnose.wording import about, at_size
from mupkit.check.findings import Finding
from mupkit.check.thresholds import THRESHOLDS
from mupkit.util.power_law import PowerLaw


def _factors(evidence: Evidence) -> list[tuple[int, float]]:
    """Return each run's size, and its mean factor."""
    runs = (run for run in evidence.runs if run.clipping and min(run.clipping) > 0)
    return [(run.size(evidence.axis), geometric_mean(run.clipping)) for run in runs]


def _factor_at(evidence: Evidence, size: int) -> float:
    return geometric_mean([factor for at, factor in _factors(evidence) if at == size] or [1.0])


def fit_clipping(evidence: Evidence) -> PowerLaw | None:
    return fit(_factors(evidence))


def _norm_growth(tensor: TensorEvidence) -> float:
    """Return the exponent of a gradient's norm, to a half, or 0 if chance explains it."""
    sizes = {size: math.sqrt(reading.size) for size, reading in tensor.readings.items()}
    line = fit((size, update.gradient * sizes[size]) for size, update in tensor.usual_updates)
    if line is None or tensor.is_tiny or tensor.is_faint:
        return 0.0
    is_clear = abs(line.exponent) > THRESHOLDS.errors_to_fail * line.error
    return round(2 * line.exponent) / 2 if is_clear else 0.0


def _follows_plain_norm(evidence: Evidence) -> bool:
    """Whether all runs' first gradients are clipped to one norm, and not by a weighted one."""
    limits = []
    for run in evidence.runs:
        first = {name: update for name, update in run.updates.items() if update.step == 1}
        norms = (u.gradient * run.structure.tensors[n].size ** 0.5 for n, u in first.items())
        if run.clipping and run.clipping[0] < THRESHOLDS.unclipped:
            limits.append(run.clipping[0] * math.hypot(*norms))
    return bool(limits) and max(limits) < THRESHOLDS.same_limit * min(limits)


def _stepping_with_it(evidence: Evidence) -> list[TensorEvidence]:
    return [t for t in evidence.tensors.values() if t.updates and t.behaviour.model.power == 2]


def trend(evidence: Evidence) -> Iterator[Trend]:
    """Yield the factor's trend, named after the gradient that grows most, if any run is clipped."""
    narrowest, widest = evidence.sizes[0], evidence.sizes[-1]
    first, last = _factor_at(evidence, narrowest), _factor_at(evidence, widest)
    tensors = [t for t in evidence.tensors.values() if t.mean_at(widest, lambda u: u.gradient)]
    if last > THRESHOLDS.unclipped or not (tensors and _follows_plain_norm(evidence)):
        return
    norms = {t: t.mean_at(widest, lambda u: u.gradient) * t.largest.size**0.5 for t in tensors}
    growths = {tensor: _norm_growth(tensor) for tensor in tensors}
    fastest = max(tensors, key=lambda tensor: (growths[tensor], norms[tensor]))
    matters = growths[fastest] > 0 and bool(_stepping_with_it(evidence))

    def factor(size: float) -> float:
        norm = math.hypot(*(norms[t] * raised(size / widest, growths[t]) for t in tensors))
        return min(1.0, last * math.hypot(*norms.values()) / norm)

    def bites(size: float) -> bool:
        return matters and size >= widest and factor(size) < THRESHOLDS.min_clipped_step * first

    yield Trend(fastest.name, -growths[fastest], factor, bites)


def shrunk_steps(evidence: Evidence, width: int) -> Finding | None:
    """Return a finding if clipping shrinks the steps of a model of this width."""
    clipping = next(trend(evidence), None)
    if clipping is None or not clipping.bites(width):
        return None
    narrowest = evidence.sizes[0]
    return about(
        evidence,
        "clipping",
        [evidence.tensors[clipping.name]],
        f"the gradient of {{}} grows with the width, and takes over the norm. So clipping "
        f"multiplies every step by {_factor_at(evidence, narrowest):.2g} at width {narrowest}, and "
        f"by {clipping.at(width):.2g} {at_size(evidence, width)}.",
        "If its 1/m is in its weight, apply that in the forward pass, or clip with "
        "mupkit.clip_grad_norm_.",
        clipping.exponent,
        0.0,
    )


def notes(evidence: Evidence) -> Iterator[str]:
    """Yield a note if the factor depends on the size, or will in a larger model."""
    line = fit_clipping(evidence)
    growing = [clipping.name for clipping in trend(evidence) if clipping.exponent < 0]
    moves = line and abs(line.exponent) - line.error > THRESHOLDS.exponent_tolerance
    if not (growing or moves):
        return
    axis, ends = evidence.axis, (evidence.sizes[0], evidence.sizes[-1])
    first, last = (_factor_at(evidence, size) for size in ends)
    parts = [
        f"Clipping depends on the {axis}: it multiplies the gradients by {first:.2g} at {ends[0]} "
        f"and by {last:.2g} at {ends[1]}."
    ]
    if growing:
        parts.append(f"The gradient of {growing[0]} grows, and will take over the norm.")
    if _stepping_with_it(evidence):
        parts.append("This optimizer's steps follow that factor.")
    else:
        parts.append("This optimizer's steps ignore it, but a tuned limit will not carry over.")
    yield " ".join(parts)
