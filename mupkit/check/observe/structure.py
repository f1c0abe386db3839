"""Read a model from a tape: its tensors, the constants around them, and its attention."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from mupkit.check.observe.constant_factors import read_loose_constants, read_onward, read_products
from mupkit.check.observe.use_readings import UseReader
from mupkit.check.records import AttentionReading, Structure, TensorReading, UseReading
from mupkit.errors import describe
from mupkit.trace.attention import AttentionSite, find_attention, unread_head_size
from mupkit.trace.flow import downstream, factor_of, lineage, upstream
from mupkit.trace.fused_attention import is_fused_attention
from mupkit.trace.graph import Op, Value
from mupkit.trace.identity import stand_ins
from mupkit.trace.residual import find_branches
from mupkit.trace.simplify import simplify
from mupkit.trace.state import forked_rng
from mupkit.trace.tape import Tape
from mupkit.trace.tensor_utils import sample, sampled_rms
from mupkit.trace.uses import Use, find_uses
from mupkit.util import names

_ENOUGH_TO_VARY = 1024  # entries


def _beside_scores(
    tape: Tape, uses: list[Use], attention: dict[str, AttentionSite], loss: Any
) -> set[Op]:
    """Return the operators that reach the loss other than through attention scores."""
    matmuls = {site.op for site in attention.values()}
    reaching = {op for op in tape.ops if any(value.tensor is loss for value in op.outputs)}
    # An unseen kernel may cut the way to the loss. What leads to no attention is no score's.
    scored = {op for site in attention.values() for op in upstream(site.op.outputs[0])}
    reaching |= {use.op for use in uses if use.op not in scored}
    for op in reversed(tape.ops):
        if op in reaching:
            inputs = op.inputs
            if op in matmuls:
                values = op.arg(2) if is_fused_attention(op.function) else None
                inputs = [values] if values else []
            reaching.update(value.producer for value in inputs if value.producer)
    return reaching


def _last_gains(site: AttentionSite, uses: list[Use]) -> Iterator[str]:
    """Yield the last gain between each projection and the product, if there is one."""
    for side in (site.query, site.key):
        since = upstream(side.value, since=side.source.op.index + 1) if side.source else set()
        if gains := [use for use in uses if use.kind == "gain" and use.op in since]:
            yield gains[-1].parameter


def _read_attention(site: AttentionSite, uses: list[Use]) -> AttentionReading:
    matmuls = {use.op: use.parameter for use in uses if use.kind == "matmul"}
    try:
        sides = [side for side in (site.query, site.key) if side.proportional]
        scale = site.scale
    except Exception:  # an operator on the way cannot be rerun
        sides, scale = [], 0.0
    projections = tuple(side.source.parameter for side in sides if side.source)
    reached = downstream(site.op.outputs[0], matmuls.__contains__)
    return AttentionReading(
        module=site.module,
        head_size=site.head_size,
        scale=abs(scale),
        projections=projections,
        outputs=tuple(name for op, name in matmuls.items() if op in reached),
        normalizer=site.normalizer,
        gains=tuple(_last_gains(site, uses)),
    )


def _read_branches(values: list[Value], reader: UseReader) -> dict[str, float]:
    """Return the constant on each residual branch, by the module that returns it."""
    branches = {}
    for value in values:
        links = list(lineage(value))
        call = next((call for link in links for call in link.returned_by), None)
        constant = factor_of(link.producer for link in links)
        branches[call.name if call else ""] = constant * reader.gain_on(value)
    return branches


def _read_tensor(
    parameter: Tensor, uses: Iterable[UseReading] = (), scores_only: bool = False
) -> TensorReading:
    return TensorReading(
        shape=tuple(parameter.shape),
        rms=sampled_rms(parameter),
        trainable=parameter.requires_grad,
        uses=tuple(uses),
        scores_only=scores_only,
        constant=len(sample(parameter, _ENOUGH_TO_VARY).unique()) == 1,
    )


def untraced(parameters: Mapping[str, Tensor], error: Exception) -> Structure:
    """Return what is known of a model whose forward pass could not be read."""
    tensors = {name: _read_tensor(parameter) for name, parameter in parameters.items()}
    return Structure(tensors=tensors, attention={}, matmuls={}, branches={}, error=describe(error))


def _foreign_attention(tape: Tape) -> dict[str, list[int]]:
    """Return, by module, the head sizes of attention kernels whose scale cannot be read."""
    head_sizes: dict[str, list[int]] = {}
    for op in tape.ops:
        if size := unread_head_size(op):
            head_sizes.setdefault(op.call.name, []).append(size)
    return head_sizes


def _describe(tape: Tape, loss: Any, by_depth: bool) -> Structure:
    simplify(tape)
    uses = find_uses(tape)
    attention = find_attention(tape, uses)
    branches = find_branches(tape, uses) if by_depth else []
    reader = UseReader(tape, uses, branches)
    beside = _beside_scores(tape, uses, attention, loss)
    first_uses: dict[tuple[str, str], Use] = {}
    for use in uses:
        first_uses.setdefault((use.parameter, use.kind), use)
    readings: dict[str, list[UseReading]] = {}
    for use in first_uses.values():
        for name, reading in reader.read(use).items():
            readings.setdefault(name, []).append(reading)
    elsewhere = {use.parameter for use in uses if use.op in beside}
    elsewhere |= {u.magnitude for u in first_uses.values() if u.op in beside and u.magnitude}

    # An expert that got no token is used as the others are.
    shapes = {name: tuple(parameter.shape) for name, parameter in tape.parameters.items()}
    for name, (peer, *_) in stand_ins(shapes, set(readings)).items():
        readings[name] = [
            replace(reading, module=names.layer(name), norm=None, magnitude=None)
            for reading in readings[peer]
        ]
        if peer in elsewhere:
            elsewhere.add(name)

    tensors = {}
    for name in readings | tape.parameters:
        scores_only = name in readings and name not in elsewhere
        tensors[name] = _read_tensor(tape.parameters[name], readings.get(name, ()), scores_only)
    return Structure(
        tensors=tensors,
        attention={key: _read_attention(site, uses) for key, site in attention.items()},
        matmuls=_foreign_attention(tape),
        branches=_read_branches(branches, reader),
        products=read_products(tape, uses, attention),
        onward=read_onward(tape),
        loose=read_loose_constants(tape, uses, attention),
    )


def describe_tape(tape: Tape, loss: Any, *, by_depth: bool) -> Structure:
    """Read a model from the tape of a pass that ended in `loss`."""
    try:
        with forked_rng(0):
            return _describe(tape, loss, by_depth)
    except Exception as error:  # an operator that cannot be rerun, for one
        return untraced(tape.parameters, error)
