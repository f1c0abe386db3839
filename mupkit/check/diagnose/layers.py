"""Split each layer's error among its multiplier, its init and its learning rate.

With multiplier, init and lr going as width^a, width^b and width^r, muP fixes a + b, the size
of a layer's output, and a + r (2a + r under SGD), the size of its change. How the work is
divided is free. When both sums are off together, the multiplier is to blame.
"""

from dataclasses import dataclass
from typing import Literal

from mupkit.check.diagnose.evidence import TensorEvidence
from mupkit.check.thresholds import THRESHOLDS

TOLERANCE = THRESHOLDS.exponent_tolerance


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
    lr_error: float | None

    @property
    def power(self) -> int:
        return self.tensor.behaviour.model.power

    @property
    def common_error(self) -> float:
        """The part of both errors that a change of multiplier would remove."""
        init, lr = self.init_error, self.lr_error
        if init is None or lr is None or abs(init - lr / self.power) > TOLERANCE:
            return 0.0
        return init

    def _multiplier_error(self) -> float:
        errors = [self.init_error, self.lr_error and self.lr_error / self.power]
        known = [error for error in errors if error is not None]
        unusual = self.a - self.usual_a
        if not known or abs(unusual) < TOLERANCE or min(map(abs, known)) < TOLERANCE:
            return 0.0
        fixes = any(abs(error - unusual) < TOLERANCE for error in known)
        return unusual if fixes else self.common_error

    def faults(self) -> list[Fault]:
        shift, tensor, module, faults = self._multiplier_error(), self.tensor, self.module, []
        if shift:
            faults.append(Fault("multiplier", tensor, module, self.a, self.a - shift, False))
        certain = not shift and abs(self.common_error) < TOLERANCE and self.init_error is not None
        init, lr = self.b or 0.0, tensor.lr or 0.0
        if self.init_error is not None and abs(error := self.init_error - shift) > TOLERANCE:
            faults.append(Fault("init", tensor, module, init, init - error, certain))
        shift *= self.power
        if self.lr_error is not None and abs(error := self.lr_error - shift) > TOLERANCE:
            faults.append(Fault("learning-rate", tensor, module, lr, lr - error, certain))
        return faults


def _layer(tensor: TensorEvidence, at: int) -> Layer:
    use, last, model = tensor.largest.uses[at], tensor.last[at], tensor.behaviour.model
    fan_in = tensor.exponent(lambda r: r.uses[at].fan_in) or 0.0
    fan_out = (tensor.exponent(lambda r: r.size) or 0.0) - fan_in
    a = tensor.exponent(lambda r: r.uses[at].multiplier) or 0.0
    b, lr = tensor.exponent(lambda r: r.rms), tensor.lr
    narrows = fan_in > TOLERANCE > fan_out

    init_error = None
    if b is not None:
        # An inner layer of fixed output size may start like a hidden layer or like a readout.
        lowest = -fan_in if narrows else -fan_in / 2
        highest = -fan_in if narrows and last else -fan_in / 2
        init_error = a + b - min(max(a + b, lowest), highest)
        smallest = min(reading.size for reading in tensor.readings.values())
        noise = THRESHOLDS.small_tensor_tolerance
        # A bias may start as small as it likes.
        if use.kind == "bias" and (init_error < noise or smallest < THRESHOLDS.tiny_bias_entries):
            init_error = None
        elif smallest < THRESHOLDS.small_tensor_entries and abs(init_error) < noise:
            init_error = 0.0

    lr_error = (
        None if lr is None else model.power * a + lr + model.in_ * fan_in + model.out * fan_out
    )
    usual_a = -fan_in if narrows and last else 0.0
    return Layer(tensor, use.module or tensor.name, a, usual_a, b, init_error, lr_error)


def read_layers(tensor: TensorEvidence) -> list[Layer]:
    """Empty for a tensor whose use the trace could not follow; its share alone speaks for it."""
    kinds = {tuple(use.kind for use in reading.uses) for reading in tensor.readings.values()}
    uses = tensor.largest.uses if len(kinds) == 1 else ()
    return [
        _layer(tensor, at) for at, use in enumerate(uses) if use.direct and use.kind != "opaque"
    ]
