"""Read one built model: its tensors, the constants around them, and its attention."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from mupkit import names
from mupkit.check.records import AttentionReading, Structure, TensorReading, UseReading
from mupkit.compat import gathered
from mupkit.engines.batches import Loss, first_rows, place
from mupkit.trace.attention import Attention, find_attention, is_fused_attention, other_matmuls
from mupkit.trace.flow import factor_of, lineage, origin
from mupkit.trace.residual import find_branches
from mupkit.trace.tape import Op, Tape, record
from mupkit.trace.uses import Use, find_uses, later_labels

_SAMPLE = 1 << 18
_TRACED_ENTRIES = 64


def sample(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced entries. An odd stride walks through every column."""
    flat = tensor.detach().reshape(-1)
    stride = flat.numel() // _SAMPLE | 1
    while stride > 1 and any(size % stride == 0 for size in tensor.shape):
        stride += 2
    return flat[::stride].to(torch.promote_types(flat.dtype, torch.float32), copy=True)


def _beside_scores(tape: Tape, attention: dict[str, Attention], loss: Any) -> set[Op]:
    """The operators that reach the loss other than through attention scores."""
    matmuls = {site.op for site in attention.values()}
    reaching = {op for op in tape.ops if any(value.tensor is loss for value in op.outputs)}
    for op in reversed(tape.ops):
        if op in reaching:
            inputs = op.inputs
            if op in matmuls:
                values = op.arg(2) if is_fused_attention(op.function) else None
                inputs = [values] if values else []
            reaching.update(value.producer for value in inputs if value.producer)
    return reaching


def _read_attention(site: Attention) -> AttentionReading:
    try:
        sides, scale = [s for s in (site.query, site.key) if s.proportional], site.scale
    except RuntimeError:  # an operator on the way cannot be rerun
        sides, scale = [], 0.0
    projections = tuple(side.source.parameter for side in sides if side.source)
    return AttentionReading(
        module=site.module,
        head_size=site.head_size,
        scale=abs(scale),
        projections=projections,
        normalizer=site.normalizer,
    )


def _read_branches(tape: Tape, uses: list[Use]) -> dict[str, float]:
    branches = {}
    for value in find_branches(tape, uses):
        links = list(lineage(value))
        call = next((call for link in links for call in link.returned_by), None)
        branches[call.name if call else ""] = factor_of(link.producer for link in links)
    return branches


def _trace(model: nn.Module, batch: Any, loss: Loss) -> tuple[Tape, list[Use], Any]:
    """A tape holds every activation, so try a few rows of the batch before all of it."""
    result: list[Any] = []
    if (rows := first_rows(batch, _TRACED_ENTRIES)) is not None:
        with suppress(Exception):  # the loss may need the whole batch; a real fault will recur
            tape = record(model, lambda: result.append(loss(model, rows)))
            uses = find_uses(tape)
            # More rows may reach more experts.
            if {use.parameter for use in uses} >= tape.parameters.keys():
                return tape, uses, result[-1]
            tape.release()
    try:
        tape = record(model, lambda: result.append(loss(model, batch)))
    except Exception:  # some losses exist in training mode only
        tape = record(model, lambda: result.append(loss(model.train(), batch)))
    return tape, find_uses(tape), result[-1]


def _rms(tensor: Tensor) -> float:
    return float(torch.square(sample(tensor)).mean().sqrt())


class _UseReader:
    def __init__(self, tape: Tape, uses: list[Use]) -> None:
        self.parameters = tape.parameters
        matmuls = [use for use in uses if use.kind == "matmul"]
        sizes = {use.op: self.parameters[use.parameter].numel() for use in matmuls}
        self.later_weights = later_labels(tape, sizes)
        self.next_fan_ins = later_labels(tape, {u.op: u.fan_in for u in matmuls}, nearest=True)

    def read(self, use: Use) -> dict[str, UseReading]:
        """By parameter. A weight-normed layer has two."""
        parameter = self.parameters[use.parameter]
        # A tied readout is its own module, though its weight is the embedding's.
        held = any(p is parameter for p in use.op.call.module.parameters(recurse=False))
        reading = UseReading(
            kind=use.kind,
            module=use.op.call.name if held else names.owner(use.parameter),
            fan_in=use.fan_in,
            multiplier=abs(use.multiplier),
            direct=use.direct,
            later_weights=tuple(sorted(self.later_weights[use.op])),
            next_fan_ins=tuple(sorted(self.next_fan_ins[use.op])),
        )
        if not use.magnitude or not (length := _rms(self.parameters[use.magnitude])):
            return {use.parameter: reading}
        # W = g v / |v| is v times a constant, and a gain that starts at 1.
        constant = _rms(origin(use.weight).tensor) / _rms(parameter)
        as_weight = {"direct": True, "multiplier": reading.multiplier * constant}
        as_gain = {"direct": True, "multiplier": 1 / length, "kind": "gain", "fan_in": 1}
        return {
            use.parameter: reading.model_copy(update=as_weight),
            use.magnitude: reading.model_copy(update=as_gain),
        }


def read_structure(model: nn.Module, batch: Any, loss: Loss, *, by_depth: bool) -> Structure:
    with gathered(model.parameters()):
        tape, uses, result = _trace(model, place(batch, next(model.parameters()).device), loss)
        attention = find_attention(tape, uses)
        reader, beside = _UseReader(tape, uses), _beside_scores(tape, attention, result)
        first_uses: dict[tuple[str, str], Use] = {}
        for use in uses:
            first_uses.setdefault((use.parameter, use.kind), use)
        readings: dict[str, list[UseReading]] = {}
        for use in first_uses.values():
            for name, reading in reader.read(use).items():
                readings.setdefault(name, []).append(reading)
        elsewhere = {use.parameter for use in uses if use.op in beside}
        elsewhere |= {u.magnitude for u in first_uses.values() if u.op in beside and u.magnitude}

        tensors = {}
        for name in readings | tape.parameters:
            parameter = tape.parameters[name]
            tensors[name] = TensorReading(
                shape=tuple(parameter.shape),
                rms=_rms(parameter),
                trainable=parameter.requires_grad,
                uses=tuple(readings.get(name, ())),
                scores_only=name in readings and name not in elsewhere,
            )
        structure = Structure(
            tensors=tensors,
            attention={key: _read_attention(site) for key, site in attention.items()},
            matmuls=other_matmuls(tape, attention),
            branches=_read_branches(tape, uses) if by_depth else {},
        )
    tape.release()
    return structure
