"""Find where in an unedited model a factor can be applied, and which weights can absorb it."""

from collections.abc import Sequence
from typing import Any

from mupkit.errors import MupkitError
from mupkit.scaling.plan.entries import Columns, Multiplier, Part
from mupkit.scaling.plan.model_trace import ModelTrace
from mupkit.trace.flow import lineage, origin, passage
from mupkit.trace.graph import Call, Op, Value
from mupkit.trace.uses import Use
from mupkit.util import names

# Operators through which a factor on a layer's weights reaches a module's output unchanged.
_LINEAR = {"add", "sum", "cat", "stack", "index_add", "index_put", "masked_fill", "where"}


def uses_within(traced: ModelTrace, call: Call) -> list[Use]:
    return [use for use in traced.uses if call.start <= use.op.index < call.end]


def part_of(use: Use, columns: Columns | None = None) -> Part:
    """Return what scales a use: its weight, or a weight-normed layer's magnitude."""
    axis = 1 - use.in_axis if columns and use.in_axis is not None else 0
    return Part(
        parameter=use.magnitude or use.parameter,
        axis=axis,
        columns=columns,
        offset=use.offset or 0.0,
    )


def _linear_path(value: Value, call: Call, weighted: set[Op]) -> set[Op]:
    """Return the operators from a module's last weights to its output, if all are linear."""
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
    """Return the parameters that, scaled together, scale one output of a module; () if none do."""
    inside = uses_within(traced, call)
    path = _linear_path(value, call, {use.op for use in inside if use.kind != "bias"})
    final = [use for use in inside if use.op in path]
    if any(use.kind == "opaque" or (use.offset is None and not use.magnitude) for use in final):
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
    """Return the innermost module with weights that returned a value, or its source."""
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


def on_parameters(use: Use, parts: tuple[Part, ...], **fields: Any) -> Multiplier:
    """Put a factor on a copy of a parameter, which its module sees while it runs."""
    # BERT's readout reads, as its own, a bias that is named after its parent.
    holder, _, key = use.parameter.rpartition(".")
    if getattr(use.op.call.module, key, None) is origin(use.weight).tensor:
        holder = use.op.call.name
    return Multiplier(module=holder, site="parameters", folds=parts, **fields)


def on_lookup(traced: ModelTrace, use: Use, **fields: Any) -> Multiplier:
    """Put a factor on one embedding table or input layer, and on nothing that is added to it."""
    call = use.op.call
    inside = uses_within(traced, call)
    if sum(other.is_layer for other in inside) == 1 and all(u.kind != "gain" for u in inside):
        folds = tuple(part_of(other) for other in inside)
        return Multiplier(module=call.name, site="output", folds=folds, **fields)
    return on_parameters(use, (part_of(use),), **fields)


def _callers(use: Use) -> set[str]:
    """Return the modules that were running at a use."""
    call: Call | None = use.op.call
    running = set()
    while call and call.parent:  # the outermost is no call of the model's
        running.add(call.name)
        call = call.parent
    return running


def _feeder(traced: ModelTrace, use: Use, **fields: Any) -> Multiplier | None:
    """Put a factor on the module whose output a matmul reads, if no other layer reads that."""
    assert use.operand and traced.tape
    if feeder := on_output(traced, use.operand, **fields):
        outputs = (value for op in traced.tape.ops for value in op.outputs)
        returned = [v for v in outputs if any(call.name == feeder.module for call in v.returned_by)]
        readers = {other.parameter for v in returned for other in traced.layers_after(v)}
        return feeder if readers == {use.parameter} else None
    return None


def _is_own_module(traced: ModelTrace, use: Use) -> bool:
    """Whether the matmul is the one layer of a module, and reads that module's input."""
    assert use.operand
    alone = sum(other.is_layer for other in uses_within(traced, use.op.call)) == 1
    return alone and use.op.call.first_input in list(lineage(use.operand))


def on_matmuls(traced: ModelTrace, uses: list[Use], **fields: Any) -> list[Multiplier]:
    """Put a factor on the input of every matmul with one weight, and so not on its bias."""
    name, weight = uses[0].parameter, (part_of(uses[0]),)
    tied = bool(traced.uses_of(name, "lookup"))
    in_modules = all(_is_own_module(traced, use) for use in uses)
    in_holder = all(names.owner(name) in _callers(use) for use in uses)
    needs_feeder = tied or not (in_modules or in_holder)
    feeders = [_feeder(traced, use, **fields) if needs_feeder else None for use in uses]
    multipliers = []
    for use, feeder in zip(uses, feeders, strict=True):
        # A tied table cannot absorb its readout's factor, but the layer before the readout can.
        folds: tuple[Part, ...] = weight
        if tied:
            folds = feeder.folds if feeder else ()
        if in_modules:
            module = use.op.call.name
            multipliers.append(Multiplier(module=module, site="input", folds=folds, **fields))
        elif feeder and all(feeders):  # a fused loss goes round the layer's module, but not this
            multipliers.append(feeder.model_copy(update={"folds": folds}))
        else:
            multipliers.append(on_parameters(use, folds, **fields))
    return multipliers


def _way_round(traced: ModelTrace, multiplier: Multiplier, hooked: set[str]) -> str | None:
    """Return a weight of the multiplier's module that some pass uses without the multiplier."""
    prefix = f"{multiplier.module}." if multiplier.module else ""
    for name in (part.parameter for part in multiplier.folds):
        uses = traced.uses_of(name) if name.startswith(prefix) else []
        inside = {use.kind for use in uses if hooked & _callers(use)}
        outside = {use.kind for use in uses if not hooked & _callers(use)}
        if multiplier.site == "parameters" and (outside or len(inside) > 1):
            return name
        if inside & outside:
            return name
    return multiplier.module if multiplier.site == "parameters" and not multiplier.folds else None


def require_on_every_path(traced: ModelTrace, multipliers: Sequence[Multiplier]) -> None:
    """Refuse a hook that a traced pass goes round."""
    for multiplier in multipliers:
        hooked = {other.module for other in multipliers if other.reason == multiplier.reason}
        if multiplier.site != "attribute" and (name := _way_round(traced, multiplier, hooked)):
            fold = "Leave out fold=False, or wrap" if multiplier.folds else "Wrap"
            raise MupkitError(
                f"Cannot put the {multiplier.reason} multiplier on {name or 'the readout'}: its "
                f"weight is used outside any module of its own. {fold} that use in a module."
            )
