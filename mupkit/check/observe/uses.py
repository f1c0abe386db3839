"""Read each use of a parameter, in a form that does not depend on where a constant is kept."""

from typing import NamedTuple

from mupkit import names
from mupkit.check.observe.samples import sampled_rms
from mupkit.check.records import UseReading
from mupkit.trace.flow import origin
from mupkit.trace.tape import Op, Tape, Value
from mupkit.trace.uses import Use, later_labels


class _Norm(NamedTuple):
    uses: list[Use]
    """Its gain and biases."""
    size: float
    """The root mean square of its gain, which may hold a constant of what follows."""


class UseReader:
    """`branches` are the residual branches, in a check across depths."""

    def __init__(self, tape: Tape, uses: list[Use], branches: list[Value]) -> None:
        self.parameters = tape.parameters
        matmuls = [use for use in uses if use.kind == "matmul"]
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
        """The size of the gain from which a value comes straight; 1 if there is none."""
        norm = self._norm_before(value)
        return norm.size if norm else 1.0

    def read(self, use: Use) -> dict[str, UseReading]:
        """By parameter. A weight-normed layer has two."""
        parameter = self.parameters[use.parameter]
        # A tied readout is its own module, though its weight is the embedding's.
        is_own = any(p is parameter for p in use.op.call.module.parameters(recurse=False))
        taken = self.gain_on(self._tied[use]) if use in self._tied else 1.0
        held = self._held.get(use, 1.0)
        reading = UseReading(
            kind=use.kind,
            module=use.op.call.name if is_own else names.owner(use.parameter),
            fan_in=use.fan_in,
            multiplier=abs(use.multiplier) * taken / held,
            holds=held,
            direct=use.direct,
            later_weights=tuple(sorted(self.later_weights[use.op])),
            next_fan_ins=tuple(sorted(self.next_fan_ins[use.op])),
        )
        if not use.magnitude or not (length := sampled_rms(self.parameters[use.magnitude])):
            return {use.parameter: reading}
        # W = g v / |v| is v times a constant, and a gain that starts at 1.
        constant = sampled_rms(origin(use.weight).tensor) / sampled_rms(parameter)
        as_weight = {"direct": True, "multiplier": reading.multiplier * constant}
        as_gain = {"direct": True, "multiplier": 1 / length, "kind": "gain", "fan_in": 1}
        return {
            use.parameter: reading.model_copy(update=as_weight),
            use.magnitude: reading.model_copy(update=as_gain),
        }
