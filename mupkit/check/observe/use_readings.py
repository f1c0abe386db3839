"""Read each use of a parameter, in a form that does not depend on where a constant is kept."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mupkit.check.records import UseReading
from mupkit.trace.flow import downstream, origin, passage, upstream
from mupkit.trace.graph import Op, Value
from mupkit.trace.replay import replay
from mupkit.trace.scale_path import discarding_op
from mupkit.trace.tape import Tape
from mupkit.trace.tensor_utils import rms, sampled_rms
from mupkit.trace.uses import Use, later_labels
from mupkit.util import names

_RECURRENT_KERNELS = {"mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps"}
_CURVES = {"tanh", "sigmoid", "gelu", "silu"}


class _Norm(NamedTuple):
    uses: list[Use]
    """Its gain and biases."""
    size: float
    """The root mean square of its gain, which may hold a constant of what follows."""


def _constants_on(weight: Value) -> set[float]:
    """Return the sizes of the nonzero numbers that a weight was multiplied by, entry by entry."""
    op = weight.producer
    if op is None or op.name != "mul":
        return set()
    factors = [value.tensor for value in op.inputs if not value.weight]
    return {size for factor in factors for size in factor.abs().unique().tolist() if size}


def _reparametrization(use: Use, parameter: torch.Tensor) -> dict[str, Any]:
    """Return the fields that describe a matrix computed from its parameter, as by a mask."""
    end = origin(use.weight)
    inputs = (value for op in upstream(end) for value in op.inputs)
    start = next((v for v in inputs if v.weight == use.parameter and not v.producer), None)
    if start is None or end.tensor.numel() != parameter.numel():
        return {}
    # Where only the queries' rows of a fused weight are scaled, that is attention's constant.
    if len(constants := _constants_on(end)) > 1:
        return {"direct": 1.0 in constants}
    # A parameter that starts at zero shows nothing of what is done to it.
    signal = start.tensor.detach()
    signal = signal if signal.any() else torch.randn_like(signal)
    with torch.no_grad():
        single, double = (replay(start, end, signal * size) for size in (1, 2))
    if not single.any():
        return {}
    density = min(1.0, float(single.count_nonzero() / signal.count_nonzero()))
    computed = rms(single) / rms(signal) / density**0.5
    # Only a map that keeps or ignores the parameter's size passes a step on by the same factor.
    direct = any(rms(double - size * single) < 0.05 * rms(single) for size in (1, 2))
    return {"computed": computed, "density": density, "direct": direct}


def _as_recurrent(use: Use, parameter: torch.Tensor) -> Use:
    """Return a use inside the fused kernel of torch's LSTM, GRU or RNN as what it is there."""
    # A learned first state enters that kernel too, and belongs to another module.
    owned = use.op.call.module.parameters(recurse=False)
    if use.op.name not in _RECURRENT_KERNELS or not any(own is parameter for own in owned):
        return use
    if parameter.ndim == 1:
        return replace(use, kind="bias")
    operand = use.op.arg(0) if "weight_ih_l0" in use.parameter else None
    return replace(use, kind="matmul", fan_in=parameter.shape[1], operand=operand)


def _may_rescale(op: Op) -> bool:
    if step := passage(op):
        return step[1] != 1
    return op.name != "add" or "alpha" in op.kwargs


def _is_before_curve(use: Use) -> bool:
    """Whether a bias, or a layer whose input was seen, goes straight into one of the curves."""
    if not (use.kind == "bias" or use.operand):
        return False
    reached = downstream((use.after or [use.op])[-1].outputs[0], _may_rescale)
    return use.op.name in _RECURRENT_KERNELS or any(op.name in _CURVES for op in reached)


class UseReader:
    """Reads a tape's uses. `branches` are the residual branches, in a check across depths."""

    def __init__(self, tape: Tape, uses: list[Use], branches: list[Value]) -> None:
        self.parameters = tape.parameters
        self._known = {use: _as_recurrent(use, self.parameters[use.parameter]) for use in uses}
        matmuls = [use for use in self._known.values() if use.kind == "matmul"]
        sizes = {use.op: self.parameters[use.parameter].numel() for use in matmuls}
        self.later_weights = later_labels(tape, sizes)
        self.next_fan_ins = later_labels(tape, {u.op: u.fan_in for u in matmuls}, nearest=True)
        self._vectors: dict[Op, list[Use]] = {}
        for use in uses:
            if use.kind in ("gain", "bias"):
                self._vectors.setdefault(use.op, []).append(use)
        # A tied table cannot hold its readout's constant, nor can a weight before a norm.
        tables = {use.parameter for use in uses if use.kind == "lookup"}
        self._tied = {u: u.operand for u in matmuls if u.operand and u.parameter in tables}
        norms = filter(None, map(self._norm_before, [*self._tied.values(), *branches]))
        self._held = {use: norm.size for norm in norms for use in norm.uses}

    def _norm_before(self, value: Value) -> _Norm | None:
        """Return the norm from whose gain and biases a value comes straight, if there is one."""
        chain: list[Use] = []
        while (op := origin(value).producer) in self._vectors:
            chain += self._vectors[op]
            if gain := next((use for use in chain if use.kind == "gain"), None):
                size = sampled_rms(origin(gain.weight).tensor)
                return _Norm(chain, size) if size else None
            if op.name != "add":
                break
            value = next(term for term in op.inputs if term.active)
        return None

    def gain_on(self, value: Value) -> float:
        """Return the size of the gain from which a value comes straight; 1 if there is none."""
        norm = self._norm_before(value)
        return norm.size if norm else 1.0

    def _module(self, use: Use) -> str:
        """Name a use's module. A tied readout is its own, whether it holds the table or not."""
        parameter = self.parameters[use.parameter]
        call = use.op.call
        owner = names.owner(use.parameter)
        is_own = any(p is parameter for p in call.module.parameters(recurse=False))
        is_handed = use in self._tied and call.name and not owner.startswith(f"{call.name}.")
        return call.name if is_own or is_handed else names.layer(use.parameter)

    def read(self, use: Use) -> dict[str, UseReading]:
        """Return the reading of a use, by parameter. A weight-normed layer has two."""
        before = self._norm_before(self._tied[use]) if use in self._tied else None
        taken = before.size if before else 1.0
        held = self._held.get(use, 1.0)
        norm = discarding_op(use.op.outputs[0]) if use.is_layer or use.kind == "bias" else None
        fields: dict[str, Any] = {"direct": use.direct}
        if before:
            fields["norm_before"] = tuple(vector.parameter for vector in before.uses)
        if use.is_layer and not use.direct:
            fields |= _reparametrization(use, self.parameters[use.parameter])
        known = self._known[use]
        reading = UseReading(
            kind=known.kind,
            module=self._module(use),
            fan_in=known.fan_in,
            multiplier=abs(use.multiplier) * taken / held * fields.get("computed", 1.0),
            terms=use.terms,
            holds=held,
            input=sampled_rms(origin(known.operand).tensor) if known.operand else 1.0,
            before_curve=_is_before_curve(known),
            magnitude=use.magnitude,
            norm=norm.index if norm else None,
            later_weights=tuple(sorted(self.later_weights[use.op])),
            next_fan_ins=tuple(sorted(self.next_fan_ins[use.op])),
            **fields,
        )
        if not use.magnitude or not (length := sampled_rms(self.parameters[use.magnitude])):
            return {use.parameter: reading}
        # W = g v / |v| is v times a constant, and a gain that starts at 1.
        gain = UseReading(
            kind="gain",
            module=reading.module,
            multiplier=1 / length,
            later_weights=reading.later_weights,
            next_fan_ins=reading.next_fan_ins,
        )
        return {use.parameter: reading, use.magnitude: gain}
