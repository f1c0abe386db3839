"""Find where in an unedited model a factor can be applied, and which weights can absorb it."""

from typing import Any

from mupkit import names
from mupkit.errors import MupkitError
from mupkit.scaling.model_trace import ModelTrace
from mupkit.scaling.plan import Columns, Multiplier, Part
from mupkit.trace.flow import lineage, passage
from mupkit.trace.tape import Call, Op, Value
from mupkit.trace.uses import Use

# Operators through which a factor on a layer's weights reaches a module's output unchanged.
_LINEAR = {"add", "sum", "cat", "stack", "index_add", "index_put", "masked_fill", "where"}


def uses_within(traced: ModelTrace, call: Call) -> list[Use]:
    return [use for use in traced.uses if call.start <= use.op.index < call.end]


def part_of(use: Use, columns: Columns | None = None) -> Part:
    axis = 1 - use.in_axis if columns and use.in_axis is not None else 0
    return Part(parameter=use.parameter, axis=axis, columns=columns, offset=use.offset or 0.0)


def _linear_path(value: Value, call: Call, weighted: set[Op]) -> set[Op]:
    """Operators from a module's last weights to its output; empty unless all are linear."""
    path: set[Op] = set()
    pending = [value]
    while pending:
        op = pending.pop().producer
        if op is None or op.index < call.start:
            return set()  # the module's input reaches its output past every weight
        if op in path or op in weighted:
            path.add(op)
            continue
        path.add(op)
        terms = [v for v in op.inputs if v.active and v.tensor.is_floating_point()]
        if step := passage(op):
            terms = [step[0]]
        elif op.name == "mul":  # an expert's output, weighted by its router
            terms = [max(terms, key=lambda term: term.tensor.numel())]
        elif op.name not in _LINEAR:
            return set()
        pending += terms
    return path


def output_parts(
    traced: ModelTrace, call: Call, value: Value, columns: Columns | None = None
) -> tuple[Part, ...]:
    """The parameters that, scaled together, scale one output of a module; () if none do."""
    inside = uses_within(traced, call)
    path = _linear_path(value, call, {use.op for use in inside if use.kind != "bias"})
    final = [use for use in inside if use.op in path]
    if any(use.offset is None or use.kind == "opaque" for use in final):
        return ()
    parts = {use.parameter: part_of(use, columns) for use in final}
    prefix = f"{call.name}." if call.name else ""
    touched = {use.parameter for use in inside}
    for name, shape in traced.shapes.items():
        if parts and name.startswith(prefix) and name not in touched:
            # Experts that the example missed, and a bias that is returned for the caller to add.
            returned_bias = names.owner(name) == call.name and len(shape) == 1
            peers = [peer for peer in traced.stand_ins.get(name, ()) if peer.startswith(prefix)]
            if (peers and all(peer in parts for peer in peers)) or returned_bias:
                parts[name] = Part(parameter=name, columns=columns)
    return tuple(parts.values())


def nearest_output(traced: ModelTrace, value: Value) -> tuple[Call, Value] | None:
    """The innermost module with weights that returned this value, or what it was made from."""
    links = list(lineage(value))
    op = links[-1].producer
    if op and op.name == "add" and not any(link.returned_by for link in links):
        # Megatron's layers leave it to the caller to add their bias.
        terms = [term for term in op.inputs if not term.weight]
        links = list(lineage(terms[0])) if len(terms) == 1 else links
    returned = [(call, link) for link in links for call in link.returned_by]
    weighted = [(call, link) for call, link in returned if uses_within(traced, call)]
    return next(iter(weighted or returned), None)


def on_output(traced: ModelTrace, value: Value, **fields: Any) -> Multiplier | None:
    if output := nearest_output(traced, value):
        call, link = output
        folds = output_parts(traced, call, link)
        return Multiplier(module=call.name, site="output", folds=folds, **fields)
    return None


def on_parameters(
    traced: ModelTrace, use: Use, parts: tuple[Part, ...], **fields: Any
) -> Multiplier:
    """The last resort: show the module that holds a parameter a scaled copy while it runs."""
    holder = names.owner(use.parameter)
    call: Call | None = use.op.call
    while call and call.name != holder:
        call = call.parent
    if call is None or len({other.kind for other in traced.uses_of(use.parameter)}) > 1:
        raise MupkitError(
            f"Cannot put the {fields['reason']} multiplier on {use.parameter}: it is used outside "
            "any module of its own. Wrap that use in a module, or give the tensor a role without "
            "a multiplier in roles=."
        )
    return Multiplier(module=holder, site="parameters", folds=parts, **fields)


def on_lookup(traced: ModelTrace, use: Use, **fields: Any) -> Multiplier:
    """A factor on one embedding table or input layer, and on nothing that is added to it."""
    call = use.op.call
    inside = uses_within(traced, call)
    if sum(other.is_layer for other in inside) == 1 and all(u.kind != "gain" for u in inside):
        folds = tuple(part_of(other) for other in inside)
        return Multiplier(module=call.name, site="output", folds=folds, **fields)
    return on_parameters(traced, use, (part_of(use),), **fields)


def on_matmul(traced: ModelTrace, use: Use, **fields: Any) -> Multiplier:
    """A factor on a matmul's input, so that the layer's bias is left alone."""
    assert use.operand
    call, weight = use.op.call, (part_of(use),)
    feeder = on_output(traced, use.operand, **fields)
    # A tied table cannot absorb its readout's factor, but the layer before the readout can.
    tied = bool(traced.uses_of(use.parameter, "lookup"))
    folds = (feeder.folds if feeder else ()) if tied else weight
    alone = sum(other.is_layer for other in uses_within(traced, call)) == 1
    if alone and call.first_input in list(lineage(use.operand)):
        return Multiplier(module=call.name, site="input", folds=folds, **fields)
    if feeder and tied:
        return feeder
    return on_parameters(traced, use, weight, **fields)
