"""Split each layer's error among its multiplier, its init and its rate.

With multiplier, init and rate going as width^a, width^b and width^r, muP fixes a + b, the size
of a layer's output, and a + r (2a + r under SGD), the size of its change. How the work is
divided is free. When both sums are off together, the multiplier is to blame.
"""

from dataclasses import dataclass
from typing import Literal

from mupkit.check.fit import TensorEvidence

TOLERANCE = 0.2
_SMALL_TENSOR = 0.35  # the size of a short random vector is a noisy figure


@dataclass(frozen=True)
class Fault:
    cause: Literal["multiplier", "init", "learning-rate"]
    tensor: TensorEvidence
    module: str
    measured: float
    expected: float
    certain: bool
    """False if a constant that the trace missed could explain it away."""

    @property
    def excess(self) -> float:
        return self.measured - self.expected


@dataclass(frozen=True)
class Layer:
    """One use of one tensor. An error is None where nothing could be measured."""

    tensor: TensorEvidence
    module: str
    a: float
    usual_a: float
    b: float | None
    init_error: float | None
    rate_error: float | None

    @property
    def power(self) -> int:
        return 2 if self.tensor.behaviour.style == "sgd" else 1

    @property
    def common_error(self) -> float:
        """The part of both errors that a change of multiplier would remove."""
        init, rate = self.init_error, self.rate_error
        if init is None or rate is None or abs(init - rate / self.power) > TOLERANCE:
            return 0.0
        return init

    def _multiplier_error(self) -> float:
        errors = [self.init_error, self.rate_error and self.rate_error / self.power]
        known = [error for error in errors if error is not None]
        unusual = self.a - self.usual_a
        if not known or abs(unusual) < TOLERANCE or min(map(abs, known)) < TOLERANCE:
            return 0.0
        mends = any(abs(error - unusual) < TOLERANCE for error in known)
        return unusual if mends else self.common_error

    def faults(self) -> list[Fault]:
        shift, tensor, module, found = self._multiplier_error(), self.tensor, self.module, []
        if shift:
            found.append(Fault("multiplier", tensor, module, self.a, self.a - shift, False))
        certain = not shift and abs(self.common_error) < TOLERANCE and self.init_error is not None
        init, rate = self.b or 0.0, tensor.rate or 0.0
        if self.init_error is not None and abs(error := self.init_error - shift) > TOLERANCE:
            found.append(Fault("init", tensor, module, init, init - error, certain))
        shift *= self.power
        if self.rate_error is not None and abs(error := self.rate_error - shift) > TOLERANCE:
            found.append(Fault("learning-rate", tensor, module, rate, rate - error, certain))
        return found


def _layer(tensor: TensorEvidence, at: int) -> Layer:
    use = tensor.largest.uses[at]
    fan_in = tensor.exponent(lambda r: r.uses[at].fan_in) or 0.0
    fan_out = (tensor.exponent(lambda r: r.size) or 0.0) - fan_in
    a = tensor.exponent(lambda r: r.uses[at].multiplier) or 0.0
    b, rate = tensor.exponent(lambda r: r.rms), tensor.rate
    narrows = fan_in > TOLERANCE > fan_out

    init_error = None
    if b is not None:
        # An inner layer of fixed output size may start like a hidden layer or like a readout.
        lowest = -fan_in if narrows else -fan_in / 2
        highest = -fan_in if narrows and use.last else -fan_in / 2
        init_error = a + b - min(max(a + b, lowest), highest)
        smallest = min(reading.size for reading in tensor.readings.values())
        # A bias may start as small as it likes.
        if use.kind == "bias" and (init_error < _SMALL_TENSOR or smallest < 16):
            init_error = None
        elif smallest < 256 and abs(init_error) < _SMALL_TENSOR:
            init_error = 0.0

    rate_error = None
    if rate is not None:
        rate_error = {
            "adam": a + rate + fan_in,
            "sgd": 2 * a + rate + fan_in - fan_out,
            "muon": a + rate + (fan_in - fan_out) / 2,
        }[tensor.behaviour.style]
    usual_a = -fan_in if narrows and use.last else 0.0
    return Layer(tensor, use.module or tensor.name, a, usual_a, b, init_error, rate_error)


def read_layers(tensor: TensorEvidence) -> list[Layer]:
    """Empty for a tensor whose use the trace could not follow; its share alone speaks for it."""
    kinds = {tuple(use.kind for use in reading.uses) for reading in tensor.readings.values()}
    uses = tensor.largest.uses if len(kinds) == 1 else ()
    return [
        _layer(tensor, at) for at, use in enumerate(uses) if use.direct and use.kind != "opaque"
    ]
