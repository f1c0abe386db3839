"""Split each layer's error among its multiplier, its init and its learning rate.

With multiplier, init and lr going as width^a, width^b and width^r, muP fixes a + b, the size
of a layer's output, and a + r (2a + r under SGD), the size of its change. How the work is
divided is free. When both sums are off together, the multiplier is to blame.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mupkit.check.diagnose.evidence import Evidence
from mupkit.check.diagnose.tensor_evidence import TensorEvidence, fit
from mupkit.check.findings import Finding
from mupkit.check.records import UseReading
from mupkit.check.thresholds import THRESHOLDS
from mupkit.check.update_models import ROTATED
from mupkit.util.power_law import PowerLaw, undivided


class Deviation(NamedTuple):
    """How far an exponent is from muP's, and how far it may be."""

    value: float
    tolerance: float

    def is_about(self, exponent: float) -> bool:
        return abs(self.value - exponent) <= self.tolerance


@dataclass(frozen=True)
class Fault:
    """One exponent of one tensor that is off by `excess`."""

    cause: Literal["multiplier", "init", "learning-rate"]
    tensor: TensorEvidence
    module: str
    measured: float
    excess: float
    tolerance: float
    is_tied_readout: bool = False

    @property
    def expected(self) -> float:
        return self.measured - self.excess


@dataclass(frozen=True)
class ConstantFaults:
    """What the multipliers, the inits and the learning rates show."""

    forward: list[Finding]
    lr_faults: list[Fault]
    read: set[str]
    """The tensors whose learning rate could be held to their constants."""
    made_up_for: tuple[str, ...] = ()
    """Those that read as off by one factor, which nothing else bears out."""
    forward_faults: tuple[Fault, ...] = ()
    """Across widths, the faults behind the findings on multipliers and inits."""


@dataclass(frozen=True, eq=False)
class Layer:
    """One use of one tensor. An error is None where nothing could be measured."""

    tensor: TensorEvidence
    at: int
    """The index of the use."""
    a: float
    usual_a: float
    b: float | None
    init_error: Deviation | None
    lr_error: Deviation | None

    @property
    def use(self) -> UseReading:
        return self.tensor.largest.uses[self.at]

    @property
    def module(self) -> str:
        return self.use.module or self.tensor.name

    @property
    def power(self) -> int:
        return self.tensor.behaviour.model.power

    def exponent(self, field: str) -> float:
        """Return the exponent of one field of the use's readings."""
        return self.tensor.exponent(lambda r: getattr(r.uses[self.at], field) or 0.0) or 0.0

    @property
    def errors(self) -> list[Deviation]:
        """The errors that were measured, each as the error of a multiplier that would cause it."""
        errors = [self.init_error] if self.init_error else []
        if self.lr_error:
            errors.append(Deviation(self.lr_error.value / self.power, self.lr_error.tolerance))
        return errors

    def carries(self, exponent: float) -> bool:
        """Whether all that was measured is as a multiplier of this exponent would leave it."""
        return all(error.is_about(exponent) for error in self.errors)

    @property
    def common_error(self) -> float:
        """The part of both errors that a change of multiplier would remove."""
        if len(self.errors) < 2 or self.carries(0.0):
            return 0.0
        sharper = min(self.errors, key=lambda error: error.tolerance).value
        return sharper if self.carries(sharper) else 0.0

    @property
    def is_certain(self) -> bool:
        """Whether no constant that the trace missed, or that a later layer has, explains it.

        None does if its init and lr disagree, or if a curve gets its result at the wrong scale.
        """
        if self.carries(0.0):
            return False
        if len(self.errors) == 2 and not self.common_error:
            return True
        return self.use.before_curve and not self.suits_input

    @property
    def suits_input(self) -> bool:
        """Whether its error only makes up for the size of its input."""
        return abs(self.errors[-1].value + self.exponent("input")) < THRESHOLDS.exponent_tolerance

    def _multiplier_error(self) -> float:
        """Return the part of the errors that is the multiplier's fault."""
        unusual = self.a - self.usual_a
        errors = self.errors
        if self.carries(0.0) or abs(unusual) < min(error.tolerance for error in errors):
            return 0.0
        if any(error.is_about(0.0) and not error.is_about(unusual) for error in errors):
            return 0.0
        return unusual if any(error.is_about(unusual) for error in errors) else self.common_error

    def faults(self) -> list[Fault]:
        """Return the multiplier's fault, and those of the init and the lr that it leaves."""
        shift = self._multiplier_error()
        place = self.tensor, self.module
        faults = []
        if shift:
            sharpest = min(error.tolerance for error in self.errors)
            is_tied = bool(self.usual_a) and len(self.tensor.largest.uses) > 1
            faults.append(Fault("multiplier", *place, self.a, shift, sharpest, is_tied))
        if (init := self.init_error) and not init.is_about(shift):
            faults.append(Fault("init", *place, self.b or 0.0, init.value - shift, init.tolerance))
        shift *= self.power
        if (lr := self.lr_error) and not lr.is_about(shift):
            measured = self.tensor.lr or 0.0
            faults.append(Fault("learning-rate", *place, measured, lr.value - shift, lr.tolerance))
        return faults


def _unevenness(exponent: float) -> float:
    """Return how far a size's exponent is from a whole number, if it is near one.

    A size that is rounded, or has a fixed part, keeps pace with the width only in the end.
    """
    gap = abs(exponent - round(exponent))
    return gap if gap < THRESHOLDS.exponent_tolerance else 0.0


def _init_error(
    tensor: TensorEvidence, use: UseReading, error: float, allowed: float
) -> Deviation | None:
    """Return an init's error with its sampling noise allowed for, or None if it is no fault."""
    line = tensor.fit(lambda reading: reading.rms)
    assert line
    limit = THRESHOLDS.max_tolerance
    # A bias may start as small as it likes, and a vector in an opaque kernel may be one.
    if use.kind in ("bias", "opaque") and (error < limit or tensor.is_tiny):
        return None
    return Deviation(
        error, max(allowed, min(limit * tensor.leverage, sampling_noise(tensor, line)))
    )


def _open_range(
    tensor: TensorEvidence, at: int, fan_in: float, fan_out: float
) -> tuple[float, float]:
    """Return the range of lr errors that the model of the optimizer's step cannot vouch for."""
    if not tensor.is_probed:
        # An orthogonalized step, taken for Adam's, reads too high.
        return 0.0, fan_in / 2
    if tensor.behaviour.update_model == ROTATED:
        # The probe cannot see blocks, or sides too long to rotate. Both bring it nearer to Adam.
        return -fan_in / 2, 0.0
    if tensor.behaviour.rank_unread:
        # The optimizer or the batch may have held its rank fixed.
        return -max(fan_in, fan_out) / 2, 0.0
    if tensor.experts > 0 and tensor.behaviour.model.power == 2:
        # An expert's gradient falls with their count, if the batch is large enough.
        return (-tensor.experts, 0.0) if tensor.is_fused else (0.0, tensor.experts)
    few_rows = any(r.size < r.uses[at].fan_in ** 2 for r in tensor.readings.values())
    if tensor.behaviour.model.spectral and few_rows and fan_in < THRESHOLDS.exponent_tolerance:
        # While there are fewer rows than fixed columns, each row of the step has length 1.
        return -fan_out / 2, 0.0
    return 0.0, 0.0


def _layer(tensor: TensorEvidence, at: int, embedding_lr: float) -> Layer:
    """Measure the errors of one use of a tensor."""
    use = tensor.largest.uses[at]
    model = tensor.behaviour.model
    dense_fan_in = tensor.exponent(lambda r: r.uses[at].fan_in) or 0.0
    fan_out = (tensor.exponent(lambda r: r.size) or 0.0) - dense_fan_in
    fan_in = dense_fan_in
    if use.kind == "matmul":
        fan_in += tensor.exponent(lambda r: r.uses[at].density) or 0.0
    a = tensor.exponent(lambda r: r.uses[at].multiplier) or 0.0
    a = undivided(a, tensor.exponent(lambda r: r.uses[at].terms) or 0.0)
    a_error = curvature((size, r.uses[at].multiplier) for size, r in tensor.readings.items())
    b = tensor.exponent(lambda r: r.rms)
    lr = tensor.lr
    narrows = fan_in > THRESHOLDS.exponent_tolerance > fan_out
    is_readout = narrows and tensor.last[at]
    slack = max(_unevenness(fan_in), _unevenness(fan_out)) * tensor.span

    # Before its first power iteration, a spectral norm divides by a random number.
    is_read = not use.computed or a_error < THRESHOLDS.min_tolerance

    init_error = None
    if b is not None and is_read and (use.direct or use.computed):
        # An inner layer of fixed output size may start like a hidden layer or like a readout.
        lowest = -fan_in if narrows else -fan_in / 2
        highest = -fan_in if is_readout else -fan_in / 2
        b_error = curvature((size, r.rms) for size, r in tensor.readings.items())
        error = a + b - min(max(a + b, lowest), highest)
        allowed = tolerance(tensor.span, a_error + b_error, slack)
        init_error = _init_error(tensor, use, error, allowed)

    lr_error = None
    if lr is not None and is_read and (use.direct or tensor.is_vector):
        error = model.power * a + lr + model.in_ * fan_in + model.out * fan_out
        if model.power == 2 and tensor.rescaled:
            error += tensor.backward
        low, high = _open_range(tensor, at, fan_in, fan_out)
        error -= min(max(error, low), high)
        if use.kind == "lookup" and abs(error - embedding_lr) < abs(error):
            error -= embedding_lr
        lr_error = Deviation(error, lr_tolerance(tensor, model.power * a_error, slack))
    usual_a = -fan_in if is_readout else 0.0
    return Layer(tensor, at, a, usual_a, b, init_error, lr_error)


def read_layers(tensor: TensorEvidence, embedding_lr: float = 0.0) -> list[Layer]:
    """Return a layer for each use of a tensor.

    A matrix whose use the trace could not follow has none, and its share alone speaks for it.
    """
    if len(tensor.use_kinds) > 1:
        return []
    uses = tensor.largest.uses
    return [
        _layer(tensor, at, embedding_lr)
        for at, use in enumerate(uses)
        if use.kind != "opaque" or (tensor.is_vector and len(uses) == 1)
    ]


def layers_of(evidence: Evidence) -> list[Layer]:
    accepted = evidence.embedding_lr_exponent
    return [x for tensor in evidence.tensors.values() for x in read_layers(tensor, accepted)]


def curvature(points: Iterable[tuple[int, float]]) -> float:
    """Return the standard error of a constant that is no pure power. Two points show none."""
    points = list(points)
    line = fit(points)
    return line.error if line and len(points) > 2 else 0.0


def tolerance(span: float, error: float = 0.0, drift: float = 0.0) -> float:
    """Return how far an exponent that is read almost exactly may be off.

    `span` is the logarithm of the range of sizes, `error` the exponent's standard error, and
    `drift` a known bias in the logarithm of one reading.
    """
    least = max(THRESHOLDS.min_tolerance, math.log1p(THRESHOLDS.max_drift) / span)
    by_fit = min(THRESHOLDS.exponent_tolerance, least + THRESHOLDS.constant_errors * error)
    return min(THRESHOLDS.max_tolerance, by_fit + drift / span)


def sampling_noise(tensor: TensorEvidence, line: PowerLaw) -> float:
    """Return how far chance may move an init's exponent.

    The RMS of n random entries has a relative error of (2n)^-1/2.
    """
    entries = min(reading.size for reading in tensor.readings.values())
    leverage = line.leverage / tensor.stretch
    return THRESHOLDS.init_noise_errors * leverage / math.sqrt(2 * max(entries, 1))


def lr_tolerance(tensor: TensorEvidence, error: float = 0.0, drift: float = 0.0) -> float:
    """Return how far a learning rate's exponent may be off.

    `error` and `drift` are those of the constants that the learning rate is held to.
    """
    # Newton-Schulz leaves singular values between 0.7 and 1.2. An uneven step reads by how the
    # gradient's entries are distributed.
    is_rough = tensor.behaviour.model.spectral or tensor.behaviour.uneven
    if tensor.lr_fit is None or tensor.inferred_lr or is_rough:
        return THRESHOLDS.exponent_tolerance * tensor.leverage
    updates = [update for _, update in tensor.moved]
    if any(update.has_momentum for update in updates):
        return THRESHOLDS.max_tolerance
    damped = max(1 / update.damping - 1 for update in updates)
    drift += max(update.rounding for update in updates)
    drift += math.log1p(THRESHOLDS.eps_uncertainty * max(damped, 0.0))
    own = curvature((size, update.lr) for size, update in tensor.usual_updates)
    return tolerance(tensor.span, error + own, drift)
