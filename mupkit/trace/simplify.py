"""Rewrite a tape so that it shows what the forward pass computes, and no more."""

import torch

from mupkit.trace.flow import upstream
from mupkit.trace.graph import LOOKUPS, MATMULS, Op, Value
from mupkit.trace.scale_path import stretch
from mupkit.trace.tape import Tape


def _constant_between(start: Value, end: Value) -> float | None:
    """Return c, if `end` is c times `start`."""
    before, after = start.tensor.detach().float(), end.tensor.detach().float()
    if before.shape != after.shape or not before.any():
        return None
    factor = float((before * after).sum() / before.square().sum())
    rounding = max(1e-4, 4 * torch.finfo(end.tensor.dtype).eps)
    return factor if (after - factor * before).norm() < rounding * after.norm() else None


def _collapse_detours(tape: Tape) -> None:
    """Turn `(c * x).detach() + b * (x - x.detach())` into `c * x`: only their gradients differ."""
    removed: set[Op] = set()
    for value in [value for op in tape.ops for value in op.outputs]:
        if not value.active or len(value.consumers) < 2 or value.producer in removed:
            continue
        ops = stretch(value)
        learned = any(v.weight for op in ops for v in op.inputs)
        if learned or not any(op.name == "detach" for op in ops):
            continue
        last = ops[-1]
        if factor := _constant_between(value, last.outputs[0]):
            last.function = torch.ops.aten.mul.Tensor
            last.args, last.kwargs = (value.tensor, factor), {}
            last.inputs = [value]
            value.consumers = [last]
            removed.update(ops[:-1])
    tape.ops = [op for op in tape.ops if op not in removed]


def _from_data(tape: Tape) -> set[Value]:
    """Return the values that depend on more than parameters, buffers and constants."""
    values: set[Value] = set()
    for op in tape.ops:
        for value in op.inputs:
            if not (value.producer or value.weight or id(value.tensor) in tape.buffers):
                values.add(value)
        # An unseen kernel may have filled an empty tensor.
        if op.name in LOOKUPS or "empty" in op.name or values.intersection(op.inputs):
            values.update(op.outputs)
    return values


def _mark_computed_weights(tape: Tape) -> None:
    """Mark a matrix that is computed from one parameter, as by spectral norm, as that weight."""
    data = _from_data(tape)
    for op in tape.ops:
        factors = [op.arg(position) for position in MATMULS.get(op.name, ())]
        fixed = [value for value in factors if value and value not in data]
        if len(fixed) != 1 or not fixed[0].active:
            continue
        ops = upstream(fixed[0])
        size = fixed[0].tensor.numel()
        inputs = (value for earlier in ops for value in earlier.inputs)
        sources = {v.weight for v in inputs if v.weight and v.tensor.numel() == size}
        if len(sources) == 1:
            name = sources.pop()
            for value in (v for earlier in ops for v in earlier.outputs if v.active):
                value.weight, value.active = name, False


def simplify(tape: Tape) -> None:
    _collapse_detours(tape)
    _mark_computed_weights(tape)
