"""How far an exponent that is read almost exactly may be off: by its own error, and the span."""

import math
from collections.abc import Iterable

from mupkit.check.diagnose.evidence import TensorEvidence
from mupkit.check.diagnose.fit import Fit, fit
from mupkit.check.thresholds import THRESHOLDS


def curvature(points: Iterable[tuple[int, float]]) -> float:
    """The standard error of a constant that is no pure power. Two points cannot show any."""
    points = list(points)
    line = fit(points)
    return line.error if line and len(points) > 2 else 0.0


def tolerance(span: float, error: float = 0.0, drift: float = 0.0) -> float:
    """For a standard error of the exponent, and a known bias in the logarithm of one reading."""
    least = max(THRESHOLDS.min_tolerance, math.log1p(THRESHOLDS.max_drift) / span)
    by_fit = min(THRESHOLDS.exponent_tolerance, least + THRESHOLDS.constant_errors * error)
    return min(THRESHOLDS.max_tolerance, by_fit + drift / span)


def sampling_noise(tensor: TensorEvidence, line: Fit) -> float:
    """The RMS of n random entries has a relative error of (2n)^-1/2."""
    entries = min(reading.size for reading in tensor.readings.values())
    leverage = line.leverage / tensor.stretch
    return THRESHOLDS.init_noise_errors * leverage / math.sqrt(2 * max(entries, 1))


def lr_tolerance(tensor: TensorEvidence, error: float = 0.0, drift: float = 0.0) -> float:
    """`error` and `drift` are those of the constants that the learning rate is held to."""
    # Newton-Schulz leaves singular values between 0.7 and 1.2. An uneven step reads by how the
    # gradient's entries are distributed.
    if tensor.lr_fit is None or tensor.behaviour.model.spectral or tensor.behaviour.uneven:
        return THRESHOLDS.exponent_tolerance * tensor.leverage
    updates = [update for _, update in tensor.moved]
    if any(update.has_momentum for update in updates):
        return THRESHOLDS.max_tolerance
    damped = max(1 / update.damping - 1 for update in updates)
    drift += max(update.rounding for update in updates)
    drift += math.log1p(THRESHOLDS.eps_uncertainty * max(damped, 0.0))
    own = curvature((size, update.lr) for size, update in tensor.usual_updates)
    return tolerance(tensor.span, error + own, drift)
