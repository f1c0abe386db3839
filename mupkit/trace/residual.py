"""Find the branches that are added to a residual stream."""

from itertools import permutations

from mupkit.trace.flow import factor_of, lineage, origin, upstream
from mupkit.trace.graph import MATMULS, Op, Value
from mupkit.trace.tape import Tape
from mupkit.trace.uses import Use


def _is_partial_sum(value: Value) -> bool:
    """Whether a value is a sum that only the next addition reads, unlike the stream itself."""
    op = origin(value).producer
    unshared = all(len(link.consumers) == 1 for link in lineage(value))
    return bool(op and op.name == "add" and unshared and all(v.active for v in op.inputs))


def _terms(op: Op) -> list[Value]:
    """Return the terms of `a + b + c`, however it is bracketed."""
    terms: list[Value] = []
    for value in op.inputs:
        inner = origin(value).producer
        terms += _terms(inner) if inner and _is_partial_sum(value) else [value]
    return terms


def _active_terms(op: Op) -> list[Value]:
    """Return the activations that an operator adds up, if it is a sum."""
    return [term for term in _terms(op) if term.active] if op.name == "add" else []


def _carried(value: Value) -> set[Op]:
    """Return the operators by which sums, gains and norms alone bring a value about."""

    def transforms(op: Op) -> bool:
        mixes = op.name == "mul" and sum(v.active for v in op.inputs) > 1
        return op.name in MATMULS or mixes

    return upstream(value, stop=transforms)


def _passes_on(term: Value, stream: Value) -> bool:
    """Whether a term still holds the stream itself, so that it is the stream at a later point."""
    pending, visited = [term], set()
    while pending:
        value = origin(pending.pop())
        op = value.producer
        if value is origin(stream):
            return True
        if op and op not in visited:
            visited.add(op)
            active = [v for v in op.inputs if v.active]
            if op.name == "add" or (op.name == "mul" and len(active) == 1):
                pending += active
    return False


def find_injections(tape: Tape, branches: list[Value]) -> dict[Op, float]:
    """Return the additions that bring something other than a branch into the begun stream.

    Each comes with the constant on its weakest term.
    """
    joins = {op for branch in branches for op in branch.consumers}
    injections = {}
    for op in tape.ops:
        terms = [term for term in _active_terms(op) if term not in branches]
        if len(terms) > 1:
            begun = any(joins & _carried(value) for value in op.inputs)
            if begun and op.outputs[0] not in branches:
                constants = (factor_of(v.producer for v in lineage(term)) for term in terms)
                injections[op] = min(map(abs, constants))
    return injections


def find_branches(tape: Tape, uses: list[Use]) -> list[Value]:
    """Return each term of a sum that was computed, through some layer, from another term."""
    layers = {use.op for use in uses if use.kind == "matmul"}
    branches: dict[Value, None] = {}
    for op in tape.ops:
        for stream, term in permutations(_active_terms(op), 2):
            start = origin(stream).producer
            if start is None or term is stream:
                continue
            path = upstream(term, start.index)
            if start in path and (path - {start}) & layers and not _passes_on(term, stream):
                branches[term] = None
    return list(branches)
